"""English as it is read aloud: money, dates, times, units, numbers and abbreviations."""

import calendar
import re
from collections.abc import Callable
from re import Match

from num2words import num2words

_AMOUNT = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_MONTH = "|".join([*_MONTHS, *(rf"{month[:3]}\.?" for month in _MONTHS if month != "May"), r"Sept\.?"])
_DAY = r"(?:[12]\d|3[01]|0?[1-9])"
_SCALES = {
    "k": "thousand",
    "m": "million",
    "b": "billion",
    "bn": "billion",
    "t": "trillion",
    "tn": "trillion",
}
_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "¥": ("yen", "yen", "sen", "sen"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
}
# A tilde marks where the plural's s goes.
_UNITS = {
    "%": "percent",
    "°C": "degree~ Celsius",
    "℃": "degree~ Celsius",
    "℉": "degree~ Fahrenheit",
    "µm": "micrometer~",
    "°F": "degree~ Fahrenheit",
    "°": "degree~",
    "km/h": "kilometer~ per hour",
    "m/s": "meter~ per second",
    "mph": "mile~ per hour",
    "km": "kilometer~",
    "cm": "centimeter~",
    "mm": "millimeter~",
    "m": "meter~",
    "mi": "mile~",
    "kg": "kilogram~",
    "mg": "milligram~",
    "g": "gram~",
    "lb": "pound~",
    "lbs": "pound~",
    "oz": "ounce~",
    "ml": "milliliter~",
    "mL": "milliliter~",
    "L": "liter~",
    "ms": "millisecond~",
    "sec": "second~",
    "min": "minute~",
    "hr": "hour~",
    "hrs": "hour~",
    "kB": "kilobyte~",
    "KB": "kilobyte~",
    "MB": "megabyte~",
    "GB": "gigabyte~",
    "TB": "terabyte~",
    "Hz": "hertz",
    "kHz": "kilohertz",
    "MHz": "megahertz",
    "GHz": "gigahertz",
    "kW": "kilowatt~",
    "kWh": "kilowatt hour~",
    "ft": "feet",
}
_ABBREVIATIONS = {
    r"Mr\.": "Mister",
    r"Mrs\.": "Missus",
    r"Ms\.": "Miz",
    r"Prof\.": "Professor",
    r"Dr\.(?= [A-Z])": "Doctor",
    r"St\.(?= [A-Z])": "Saint",
    r"Mt\.": "Mount",
    r"Dr\.": "Drive",
    r"St\.": "Street",
    r"Ave\.": "Avenue",
    r"Jr\.": "Junior",
    r"Sr\.": "Senior",
    r"No\.(?= ?\d)": "number",
    r"[Ee]\.g\.": "for example",
    r"[Ii]\.e\.": "that is",
    r"etc\.": "et cetera",
    r"vs\b\.?": "versus",
    r"[Aa]pprox\.": "approximately",
}


def _words(number: int, kind: str = "cardinal") -> str:
    return str(num2words(number, to=kind)).replace(",", "")


def _digits(digits: str) -> str:
    return " ".join(_words(int(digit)) for digit in digits)


def _number(written: str) -> str:
    whole, _, fraction = written.replace(",", "").partition(".")
    is_code = len(whole) > (21 if "," in written else 9) or (len(whole) > 1 and whole.startswith("0"))
    words = _digits(whole) if is_code or not whole else _words(int(whole))
    return f"{words} point {_digits(fraction)}".strip() if fraction else words


def _counted(written: str, one: str, many: str) -> str:
    return f"{_number(written)} {one if written == '1' else many}"


def _money(match: Match[str]) -> str:
    one, many, small, smalls = _CURRENCIES[match["sign"]]
    amount, scale = match["amount"], (match.groupdict().get("scale") or "").strip().lower()
    whole, _, fraction = amount.partition(".")
    if scale:
        return f"{_number(amount)} {_SCALES.get(scale, scale)} {many}"
    if len(fraction) != 2:
        return _counted(amount, one, many)
    parts = [_counted(whole or "0", one, many)] if whole.strip("0") or not int(fraction) else []
    if int(fraction):
        parts.append(_counted(str(int(fraction)), small, smalls))
    return " and ".join(parts)


def _date(year: str, month: str, day: str, written: str) -> str:
    if not (1 <= int(month) <= 12 and 1 <= int(day) <= calendar.monthrange(2000, int(month))[1]):
        return written
    return f"{_MONTHS[int(month) - 1]} {_words(int(day), 'ordinal')}, {_words(int(year), 'year')}"


def _slashed_date(match: Match[str]) -> str:
    """Month first, unless the first number cannot be one."""
    month, day = (match[2], match[1]) if int(match[1]) > 12 else (match[1], match[2])
    return _date(match[3], month, day, match[0])


def _month(written: str) -> str:
    return next(month for month in _MONTHS if month.startswith(written[:3]))


def _time(match: Match[str]) -> str:
    hour, minute, half = int(match["hour"]), int(match["minute"] or 0), match["half"]
    minutes = f"oh {_words(minute)}" if 0 < minute < 10 else _words(minute) if minute else ""
    ending = f"{half.upper()}.M." if half else "" if minute else "o'clock" if 0 < hour <= 12 else "hundred"
    return " ".join(filter(None, [_words(hour), minutes, ending]))


def _unit(match: Match[str]) -> str:
    unit = _UNITS[match[2]]
    return _counted(match[1], unit.replace("~", "").replace("feet", "foot"), unit.replace("~", "s"))


def _fraction(match: Match[str]) -> str:
    top, bottom = int(match[2]), int(match[3])
    if not 0 < top < bottom:
        return match[0]
    part = {2: "half", 4: "quarter"}.get(bottom) or _words(bottom, "ordinal")
    return (f"{_number(match[1])} and " if match[1] else "") + _counted(match[2], part, f"{part}s")


def _decade(match: Match[str]) -> str:
    return re.sub("y$", "ie", _words(int(match[1]), "year")) + "s"


def _plain(match: Match[str]) -> str:
    """Spaces keep the words apart from the letters in A4 or 3D."""
    before, after = match.string[: match.start()][-1:], match.string[match.end() :][:1]
    return " " * before.isalpha() + _number(match[0]) + " " * after.isalpha()


_SIGN, _UNIT = f"[{''.join(_CURRENCIES)}]", "|".join(map(re.escape, _UNITS))
_SCALE = r"(?i: (?:thousand|[mb]illion|trillion)|[bt]n|[kmbt])\b"
_HALF = r"\s?(?P<half>[AaPp])(?:\.[Mm]\.|\.?[Mm]\b)"
# In order: each rule sees what the ones above it have left in digits.
_RULES: list[tuple[str, str | Callable[[Match[str]], str]]] = [
    *((rf"\b{pattern}", words) for pattern, words in _ABBREVIATIONS.items()),
    (r"\b(\d{4})-(\d\d)-(\d\d)\b", lambda m: _date(m[1], m[2], m[3], m[0])),
    (r"\b(\d\d?)/(\d\d?)/(\d{4})\b", _slashed_date),
    (
        r"(?<!\d)(?:\(\d{3}\) ?|\d{3}[-.]|(?=\d{3}-(?!\d\d00)))\d{3}[-.]\d{4}\b",
        lambda m: ", ".join(map(_digits, re.findall(r"\d+", m[0]))),
    ),
    (rf"(?<![\d-])(\d{{1,4}}(?:[.,:]\d+)?)[-–](?={_SIGN}?\d{{1,4}}(?![\d-]))", r"\1 to "),
    (rf"(?<![\w)])[-−](?={_SIGN}?\.?\d)", "minus "),
    (r"#(?=\d)", "number "),
    (rf"~(?={_SIGN}?\d)", "about "),
    (r"(?<=\d) ?[*×] ?(?=\d)", " times "),
    (
        rf"(?P<sign>{_SIGN}) ?(?P<amount>{_AMOUNT})(?P<scale>{_SCALE})?",
        _money,
    ),
    (rf"(?P<amount>{_AMOUNT}) ?(?P<sign>[€£])", _money),
    (
        rf"\b({_MONTH}) ({_DAY})(?:st|nd|rd|th)?\b(?![.,:]\d)",
        lambda m: f"{_month(m[1])} {_words(int(m[2]), 'ordinal')}",
    ),
    (
        rf"\b(?:[Tt]he )?({_DAY})(?:st|nd|rd|th)? (?:of )?({_MONTH})(?!\w)",
        lambda m: f"the {_words(int(m[1]), 'ordinal')} of {_month(m[2])}",
    ),
    (
        r"\b(\d\d?):([0-5]\d):([0-5]\d)\b",
        lambda m: f"{m[1]}:{m[2]} and {_counted(str(int(m[3])), 'second', 'seconds')}",
    ),
    (rf"\b(?P<hour>2[0-4]|[01]?\d):(?P<minute>[0-5]\d)(?:{_HALF}|\b)", _time),
    (rf"(?<![\d.])(?P<hour>1[0-2]|[1-9])(?:\.(?P<minute>[0-5]\d))?{_HALF}", _time),
    (r"\b\d+(?:\.\d+){2,}\b", lambda m: " point ".join(map(_number, m[0].split(".")))),
    (rf"({_AMOUNT}) ?({_UNIT})(?![\w'’])", _unit),
    (r"\b(\d{1,9})(?:st|nd|rd|th)\b", lambda m: _words(int(m[1]), "ordinal")),
    (r"\b((?:1[5-9]|20)?[1-9]0|1[5-9]00|2000)'?s\b", _decade),
    (r"(?<![\d/])(?:(\d+) )?(\d)/(\d|10)\b(?!/)", _fraction),
    (r"(?<![\w.,])(?:1[5-9]|20)\d\d\b(?![.,]\d)", lambda m: _words(int(m[0]), "year")),
    (_AMOUNT, _plain),
    (r" & ", " and "),
]
_COMPILED = [(re.compile(pattern), reading) for pattern, reading in _RULES]


def read_aloud(sentence: str) -> str:
    spoken = sentence
    for pattern, reading in _COMPILED:
        spoken = pattern.sub(reading, spoken)
    # An abbreviation's full stop may have been the sentence's too.
    return spoken + "." if sentence.endswith(".") and not spoken.endswith(".") else spoken
