"""Reads street addresses, and tells Street and Drive from Saint and Doctor."""

import re
from re import Match

from omnibus_services.text.english.dates import MONTH, WEEKDAY
from omnibus_services.text.english.numbers import in_pairs
from omnibus_services.text.readings import TokenClass, after, before

_ROADS = {
    "Ave": "Avenue",
    "Blvd": "Boulevard",
    "Ct": "Court",
    "Hwy": "Highway",
    "Ln": "Lane",
    "Pkwy": "Parkway",
    "Pl": "Place",
    "Rd": "Road",
    "Sq": "Square",
}
_DIRECTIONS = {"N": "North", "S": "South", "E": "East", "W": "West"}
_ORDINAL = r"\d+(?:st|nd|rd|th)"
_NAME = rf"(?:[A-Z][a-z'’]+|{_ORDINAL})"
_ROAD = rf"(?:{'|'.join([*_ROADS, *_ROADS.values()])}|St|Street|Dr|Drive|Way|Terrace)\b"
_STREET = rf"(?:[NSEW][EW]?\.? )?(?:{_NAME} ){{1,3}}"
_NO_STREET = rf"(?!{MONTH}|{WEEKDAY}|(?:Port|Mount|Fort|Rue) $)"
_HOUSE_BEFORE = re.compile(rf"(?<![\d:])(?<![Ii]n )(?<![Bb]y )\d+[A-Z]? {_NO_STREET}{_STREET}$")
# Between two names, St. is Saint unless something shows a street: Yves St. Laurent, but Wall St. Journal.
_STREET_BEFORE = re.compile(
    r"\b(?:Main|High|Wall|Market|Church|Broad|Elm|Oak|Baker|Oxford|Fleet|Downing"
    rf"|(?i:on|onto|down|along|off) (?!Lake|Mont){_NO_STREET}{_NAME}) $"
)
_PLACE_AFTER = re.compile(r" (?:Station|Bridge|Market|North|South|East|West)\b")
_NAME_BEFORE = re.compile(rf"\b(?!{MONTH}|{WEEKDAY}){_NAME} $")
_INNER_NAME_BEFORE = re.compile(rf" (?!{MONTH}|{WEEKDAY}){_NAME} $")
_ORDINAL_BEFORE = re.compile(rf"{_ORDINAL} $")
_ROAD_BEFORE = re.compile(rf"\b{_ROAD}\.?,? $")
_OPENER = r"(?:Then|The|There|This|That|It|I|We|You|He|She|They|Turn|And|But|Please|If|Our|My)\b"
_NEW_SENTENCE = re.compile(f" {_OPENER}")
_NAME_AFTER = re.compile(rf" ?(?!{_OPENER}|[NS][EW]?\b|Apt|Suite|Ste\b|Unit)[A-ZÀ-Þ]")
_SAINT_AFTER = re.compile(
    r" ?(?:Louis|Paul|Peter|Patrick|John|James|Mary|George|Andrew|Helen|Lucia|Lawrence|Thomas|Francis|Joseph"
    r"|Augustine|Nicholas|Michael|Mark|Luke|Jude|Anne|Vincent|Moritz|Pancras|Albans|Kitts|Bernard|Valentine)"
)


def _ending(match: Match[str], word: str) -> str:
    """The abbreviation's full stop may end a sentence too."""
    ends = after(match, _NEW_SENTENCE) or (before(match, _HOUSE_BEFORE) and after(match, _NAME_AFTER))
    return f"{word}." if ends and match[0].endswith(".") else word


def _saint_or_street(match: Match[str]) -> str:
    is_street = (
        before(match, _HOUSE_BEFORE)
        or before(match, _ORDINAL_BEFORE)
        or not after(match, _NAME_AFTER)
        or after(match, _PLACE_AFTER)
        or (before(match, _STREET_BEFORE) and not after(match, _SAINT_AFTER))
    )
    return _ending(match, "Street") if is_street else "Saint"


def _doctor_or_drive(match: Match[str]) -> str:
    is_drive = before(match, _HOUSE_BEFORE) or (
        before(match, _INNER_NAME_BEFORE) and not after(match, _NAME_AFTER)
    )
    return _ending(match, "Drive") if is_drive else "Doctor"


def _road(match: Match[str]) -> str | None:
    return _ending(match, _ROADS[match[1]]) if match[2] or before(match, _NAME_BEFORE) else None


def _direction(match: Match[str]) -> str:
    first, *second = (_DIRECTIONS[letter] for letter in match[1])
    return first + "".join(second).lower()


CLASSES = (
    TokenClass(re.compile(r"St\b\.?|ST\.(?= [A-Z])"), _saint_or_street, "A"),
    TokenClass(re.compile(r"Dr\b\.?|DR\.(?= [A-Z])"), _doctor_or_drive, "A"),
    TokenClass(re.compile(rf"({'|'.join(_ROADS)})\b(\.)?"), _road, "A"),
    TokenClass(re.compile(rf"(?<=\d )([NS][EW]|[NSEW])\.?(?= {_STREET}{_ROAD})"), _direction, "A"),
    TokenClass(
        re.compile(r"([NS][EW])\b"),
        lambda match: _direction(match) if before(match, _ROAD_BEFORE) else None,
        "A",
    ),
    TokenClass(
        re.compile(rf"[1-9]\d{{2,3}}(?=[A-Z]? {_STREET}{_ROAD})"), lambda match: in_pairs(int(match[0])), "0"
    ),
)
