"""Tells whether a dash is a minus sign, a subtraction, a range, or only punctuation."""

import re
from re import Match

from omnibus_services.text.english.dates import MONTH, WEEKDAY
from omnibus_services.text.english.fractions import FRACTION_SIGNS
from omnibus_services.text.english.numbers import LABEL, ORDINAL_SUFFIX, PLURAL_NOUN
from omnibus_services.text.english.times import HALF_OF_DAY
from omnibus_services.text.english.units import CURRENCY_SIGNS, UNIT
from omnibus_services.text.readings import TokenClass, after, before, word_class

_NUMBER_START = rf"(?:[{CURRENCY_SIGNS}]?\.?[\d{FRACTION_SIGNS}]|[∞π√])"
_NUMBER = rf"[\d{FRACTION_SIGNS}]+(?:[.,:/]\d+)*"
_LEFT = re.compile(
    rf"(?P<name>(?<![\w.-])[A-Za-z]+-?|{LABEL} )?(?<![\d.,:/])(?P<chain>\d+-)?(?P<number>{_NUMBER})"
    rf"(?P<suffix>{ORDINAL_SUFFIX}|['’]?s|[kKMB+\"″]"
    rf"| ?(?:{HALF_OF_DAY}|(?!in\b|(?<= )[A-Z]$){UNIT}|BCE?|AD))?(?P<space> )?$"
)
_RIGHT = re.compile(rf"(?P<space> )?['’{CURRENCY_SIGNS}−-]?(?P<number>\.?{_NUMBER})(?P<chain>-\d)?")
_PLAIN_NUMBER = re.compile(r"[\d,]*\d(?:\.\d+)?")
_YEAR, _CLAUSE_AFTER = re.compile(r"(?:1[5-9]|20)\d\d"), re.compile(rf" \d+ {PLURAL_NOUN}")
_OPERATOR = r"[=+*×÷^<>≤≥≈≠]"
_IN_A_SUM_BEFORE = re.compile(
    r"(?:\w ?[+*×÷^] ?\(?|\b(?i:what is|what's|calculate|compute|solve|evaluate) \(?)[\d.]+ ?$"
)
_IN_A_SUM_AFTER = re.compile(rf" ?[\d.,]+[a-z]?(?:\)? ?{_OPERATOR}[ (]?[-\w]| [-−] \d| (?:equals|is \d))")
_SCORE = re.compile(
    r"(?i)\b(?:won|wins?|beat|beats|lost|lead|leads|led|score|scored|drew|defeated|voted?|ended)\b"
)
# Two numbers among words are hours or a score, unless the word beside them belongs to a sum.
_PROSE_BEFORE = re.compile(
    r"\b(?!(?i:is|as|of|so|if|and|that|then|but|because|gets?|take|try|do|have|equals|result|answer"
    r"|sum|expression|simplify|find|out|write)\b)[A-Za-z]+:? \d{1,3} $"
)
_RESULT_AFTER = re.compile(r" \d+ (?:is|leaves|gives|makes)\b")
_HOURS_AFTER = re.compile(rf" \d\d?,? (?:(?:on )?(?:{WEEKDAY}|weekdays)|daily|job)")
_AIRCRAFT = re.compile(r"7\d7-(?:[1-9]00|[89]|10)")
_VERB_BEFORE = re.compile(r"\b(?:is|was|be|['’]s|to|at|of|about|around|reach(?:es|ed)?|hits?|below) $")
_TERM = r"(?:\d*[a-z]|[\d.]+)"
_TERM_BEFORE = re.compile(
    r"(?:(?<![\w'’.-])\d*[a-z](?<!\d[smhgkl])|[²³]|\^\d|\d\)|(?<!\w)[a-z]\))(?P<space> )?$"
)
_TERM_AFTER = re.compile(rf" ?\(?{_TERM}(?![A-Za-z'’-])(?<!\ba(?= [a-z]{{2}}))")
_DAY_BEFORE = re.compile(
    rf"\b(?:{MONTH}(?: \d+{ORDINAL_SUFFIX}?)?(?:,? \d{{4}})?|{WEEKDAY}|\d{{4}}|noon|\d ?{HALF_OF_DAY}) ?$"
)
_SERIES_BEFORE, _SERIES_AFTER = re.compile(r"\b([A-Z]{1,2})\d+$"), re.compile(r"([A-Z]{1,2})\d+\b")
_DAY_AFTER = re.compile(rf" ?(?:{MONTH}|{WEEKDAY}|\d\d? {MONTH}|(?i:present|noon|midnight)\b)")


def _value(written: str) -> float | None:
    return float(written.replace(",", "")) if _PLAIN_NUMBER.fullmatch(written) else None


def _between_numbers(match: Match[str], left: Match[str], right: Match[str]) -> str | None:
    if before(match, _IN_A_SUM_BEFORE) or after(match, _IN_A_SUM_AFTER):
        return "minus"
    if left["name"] and not left["name"].endswith(" "):
        return "to" if match[0] == "–" or left["name"] in ("T", "v") else None
    if not left["space"]:
        # A hyphen stays in 4-4-2 and 50-50.
        stays = left["chain"] or right["chain"] or left["number"] == right["number"]
        stays = stays or _AIRCRAFT.fullmatch(f"{left['number']}-{right['number']}")
        return None if stays and match[0] == "-" and ":" not in left["number"] else "to"
    low, high = _value(left["number"]), _value(right["number"])
    if low is None or high is None or left["suffix"] or (low < high and not left["name"]):
        return "to"
    is_year = _YEAR.fullmatch(left["number"])
    if is_year and low % 100 < high < 100:
        return "to"
    if left["name"] or (is_year and after(match, _CLAUSE_AFTER)):  # As in "In 2020 - 5 people died".
        return None
    is_score = _SCORE.search(match.string, max(match.start() - 60, 0), match.start())
    if is_score or after(match, _HOURS_AFTER):
        return "to"
    if before(match, _PROSE_BEFORE) and not after(match, _RESULT_AFTER):
        return None if after(match, _CLAUSE_AFTER) else "to"
    return "minus"


def _dash(match: Match[str]) -> str | None:
    if (right := after(match, _RIGHT)) and (left := before(match, _LEFT)):
        is_negative = left["space"] and not right["space"] and ":" not in left["number"]
        if not is_negative and (spoken := _between_numbers(match, left, right)):
            return spoken
    if (series := after(match, _SERIES_AFTER)) and (first := before(match, _SERIES_BEFORE)):
        return "to" if series[1] == first[1] else None
    if after(match, _DAY_AFTER) and before(match, _DAY_BEFORE):
        return "to"
    if after(match, _TERM_AFTER) and (term := before(match, _TERM_BEFORE)):
        # Without spaces, only the usual variables count: n-1, but not k-12 or i-95.
        return "minus" if term["space"] or re.search(r"[nxyz²³\d)]$|\d[a-z]$", term[0]) else None
    return None


CLASSES = (
    word_class("−", "minus", "−"),
    TokenClass(re.compile(r"(?<![-–])[-–](?![-–]\D|>)"), _dash, "-–"),
    word_class(
        rf"(?:(?<![^\s(\[{{=:;,/*×÷^+<>≤≥≈≠~|→\"“'‘—])|(?<=\d[-–])|(?<=\dx)|(?<=UTC|GMT))"
        rf"[-–](?={_NUMBER_START}|[a-z](?= ?[)=+²^]))"
        r"|(?<==)[-–](?=[a-z]\b)|(?<== )[-–](?= ?\d|[a-z]\b)",
        "minus",
        "-–",
    ),
    # With a space after it, a dash is a sign only where a temperature completes the clause.
    TokenClass(
        re.compile(r"[-–](?= [\d.]+ ?(?:[°℃℉]|degrees?\b|[CF]\b))"),
        lambda match: "minus" if before(match, _VERB_BEFORE) else None,
        "-–",
    ),
    # These are a grade or a blood type.
    word_class(r"(?<=\b[A-DO])[-–](?=[ ,.;!?)]|$)(?! (?:and|or|to) [A-Z]-\w)", "minus", "-–"),
)
