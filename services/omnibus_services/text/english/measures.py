"""Reads units, rates, feet and inches, and coordinates. The number before a unit is a token of its own."""

import re
from re import Match

from omnibus_services.text.english.fractions import FRACTION_SIGNS, PROPER_FRACTION_BEFORE
from omnibus_services.text.english.numbers import AMOUNT, LABEL, PACKS, count
from omnibus_services.text.english.units import CURRENCY_SIGNS, UNIT, UNITS, inflect
from omnibus_services.text.readings import Reading, TokenClass, after, before, parts

_DIGIT = rf"[\d{FRACTION_SIGNS}⁰¹²³⁴-⁹]"
_AFTER_A_NUMBER = rf"(?:(?<={_DIGIT})|(?<={_DIGIT}[ -])|(?<=illion )|(?<=\dk ))"
_POWER = r"(?P<power>[²³]|\^[23]\b|(?<=m)[23]\b)?"
_END = r"(?![A-Za-z'’&]|\.[A-Za-z]\.|-shirt|(?<= [A-Z])-\d)"
_STOP = r"(?:(?<=[a-z]{2})\.(?= [a-z\d(]|,))?"  # This is an abbreviation's, since the sentence goes on.
_KINDS = {
    "sq": "square ",
    "cu": "cubic ",
    "fl": "fluid ",
    "2": "square ",
    "3": "cubic ",
    "²": "square ",
    "³": "cubic ",
}
_MEASURE = re.compile(
    rf"{_AFTER_A_NUMBER}(?:(?P<kind>sq|cu|fl)\.? ?)?(?P<unit>{UNIT}|° [CF]){_POWER}{_END}"
    rf"{_STOP}"
)
# One of a unit is singular, and so is any number that describes a noun: a ten minute walk.
_SINGULAR = re.compile(r"(?:(?<![\d.,/⁄^])(?<!\d )(?<!\d[-–])(?<!\de[-−])1 ?|\b[Aa]n? [\d.,/x×–-]+ ?|\d-)$")
_COUNTED_SIZE = re.compile(r"\d \d{3} ?$")
_IN_A_NAME = re.compile(rf"(?:{LABEL} |\b(?!x\d)[A-Za-z]+-?)\d+ ?$")
_HEAT = re.compile(
    r"(?i)temperature|oven|cook|bak(?:e|ing)|heat|roast|fever|boil|freez|melt|degrees|cool|\bhighs?\b|\blows?\b"
)
# These symbols are more often letters or words, so the sentence must be on their subject.
_SUBJECTS = {
    "A": re.compile(r"\d ?[VW]\b|(?i:volt|current|fuse|charg|circuit|draws?\b|breaker|amp\b|socket|outlet)"),
    "N": re.compile(r"(?i)force|thrust|weigh|load|tension|friction"),
    "K": re.compile(r"(?i)temperature|kelvin|boil|freez|melt|cool|absolute zero"),
    "C": _HEAT,
    "F": _HEAT,
}
_NEARBY = 120
_INCHES = re.compile(
    r"(?<=\din)|\.(?= [a-z\d(]|,)|(?= (?:[x×]|by|wide|long|tall|thick|deep|of rain|of snow)\b)"
)
_DIMENSION = re.compile(r"(?:\d ?[x×] ?[\d.]+|ft \d+) $")

_PERIODS = "second|minute|hour|day|night|week|month|year|person|user|seat|share|unit|gallon|liter|litre|mile"
_RATE = re.compile(rf"/ ?(?:(?P<unit>{UNIT}){_POWER}{_END}{_STOP}|(?=[a-z]{{3}}|(?<=[^\d ]/)100 ?km))")
_PER_PERIOD = re.compile(rf"(?:{_PERIODS})\b|100")
_BEFORE_A_RATE = re.compile(
    rf"(?:{_DIGIT}[ -]?[A-Za-zµμ°%²³]*(?: [a-z]+)?|\b(?:km|mg|m|[KMG]B))(?:/[a-z]+)? ?$"
)
_PRICE = re.compile(rf"[{CURRENCY_SIGNS}][\d.,]+[kKM]?(?:/[a-z]+)? ?$")
_COMPASS = {"N": "north", "S": "south", "E": "east", "W": "west"}
_DEGREES_BEFORE = re.compile(r"°[\d.′' ]*$")
_ANGLE_BEFORE = re.compile(r"\d[°′″\"'] ?$")
_ONE_BEFORE = re.compile(r"\b(?:per|an?|one|each|every) $")
_OPEN_QUOTES = {
    '"': re.compile(r'(?<!\w)"[^"]*$'),
    "”": re.compile("“[^”]*$"),
    "'": re.compile(r"(?<!\w)'[^']*$"),
    "’": re.compile("‘[^’]*$"),
}


def _name(match: Match[str], singular: bool) -> str:
    name = inflect(UNITS[match["unit"].replace(" ", "")], singular)
    power = (match["power"] or "")[-1:]
    if power and "second" in name:
        return f"{name} {'squared' if power in '2²' else 'cubed'}"
    return _KINDS.get(match.groupdict().get("kind") or power, "") + name


def _measure(match: Match[str]) -> str | None:
    unit, text, start = match["unit"], match.string, match.start()
    if len(unit) == 1 and unit.isascii() and unit != "%":
        if (text[start - 1] == "-" and unit.isupper()) or before(match, _IN_A_NAME):
            return None
        if unit in _SUBJECTS and not _SUBJECTS[unit].search(text, max(start - _NEARBY, 0), start + _NEARBY):
            return None
    if unit == "in" and not (
        match["kind"] or _INCHES.match(text, match.end("unit")) or before(match, _DIMENSION)
    ):
        return None
    is_singular = before(match, _SINGULAR) or before(match, PROPER_FRACTION_BEFORE)
    return _name(match, bool(is_singular or (PACKS.match(text, start) and before(match, _COUNTED_SIZE))))


def _rate(match: Match[str]) -> str | None:
    is_price = before(match, _PRICE)
    if not is_price and not (before(match, _BEFORE_A_RATE) and (match["unit"] or after(match, _PER_PERIOD))):
        return None
    if match["unit"] == "m" and is_price and not match["power"]:
        return "per month"
    return f"per {_name(match, True)}" if match["unit"] else "per"


def _prime_names(match: Match[str]) -> tuple[str, str]:
    return ("minute~", "second~") if before(match, _DEGREES_BEFORE) else ("foot~", "inch~")


def _height(match: Match[str]) -> list[Reading]:
    large, small = _prime_names(match)
    return parts(match, feet=count(match[2], large), inches=count(match[4], small))


def _prime(match: Match[str]) -> str | None:
    """A quotation mark after a number is a unit, unless it closes a quotation."""
    mark, start = match[0], match.start()
    if mark in _OPEN_QUOTES and _OPEN_QUOTES[mark].search(match.string, max(start - 400, 0), start):
        return None
    large, small = _prime_names(match)
    name = large if mark in "'’′" else small
    return inflect(name, bool(before(match, _SINGULAR) or before(match, PROPER_FRACTION_BEFORE)))


def _duration(match: Match[str]) -> str:
    names = {"d": "day~", "h": "hour~", "m": "minute~", "s": "second~"}
    counts = re.findall(r"(\d+)([dhms])", match[0])
    return " ".join(count(str(int(number)), names[unit]) for number, unit in counts)


CLASSES = (
    TokenClass(
        re.compile(r"(?:\d{1,3}(?:[dhms]|min) ?){1,3}\d{1,3}(?:[hms]|min)\b(?<!\dm \d\dm)"), _duration, "0"
    ),
    TokenClass(
        re.compile(
            rf"(?<![A-Za-z])(?P<feet>(\d\d?)['’′]) ?(?P<inches>({AMOUNT})(?:[\"”″]|''|(?<!\d\d\d)(?![\w%])))"
        ),
        _height,
        "0",
    ),
    TokenClass(re.compile(rf"(?<={_DIGIT})(?:''|[\"”″'’′])(?![a-wyz\d])"), _prime, "'’′\"”″"),
    TokenClass(
        re.compile(r"(?:(?<=[°′″\"'])|(?<=[°′″] ))[NSEW]\b"),
        lambda match: _COMPASS[match[0]] if before(match, _ANGLE_BEFORE) else None,
        "A",
    ),
    TokenClass(_MEASURE, _measure, "aA%‰°℃℉"),
    TokenClass(_RATE, _rate, "/"),
    # These mean the same with no number before them.
    TokenClass(
        re.compile(
            rf"(?<!\w)(?P<unit>°[CF]?|℃|℉|km|kg|cm|lbs|mph|kWh|[kMG]Hz|tsp|tbsp|hrs|mins){_POWER}{_END}"
        ),
        lambda match: _name(match, bool(before(match, _ONE_BEFORE))),
        "aA°℃℉",
    ),
)
