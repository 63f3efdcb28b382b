"""Normalises English text: spells out money, dates, times, units, numbers and abbreviations."""

import calendar
import re
from collections.abc import Callable
from functools import lru_cache
from re import Match

from num2words import num2words

from omnibus_services.text.lexicon_en import ABBREVIATIONS, CURRENCIES, MONTHS, SCALES, UNITS

# An amount is tried only from its first digit, or a long one would take quadratic time.
_AMOUNT = r"(?<!\d)(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_MONTH = "|".join([*MONTHS, *(rf"{month[:3]}\.?" for month in MONTHS if month != "May"), r"Sept\.?"])
_DAY = r"(?:[12]\d|3[01]|0?[1-9])"


@lru_cache(1024)
def _words(number: int, kind: str = "cardinal") -> str:
    return str(num2words(number, to=kind)).replace(",", "")


def _digits(digits: str) -> str:
    return " ".join(_words(int(digit)) for digit in digits)


def _number(written: str) -> str:
    whole, _, fraction = written.replace(",", "").partition(".")
    is_code = len(whole) > (21 if "," in written else 9) or (len(whole) > 1 and whole.startswith("0"))
    words = _digits(whole) if is_code or not whole else _words(int(whole))
    return f"{words} point {_digits(fraction)}".strip() if fraction else words


def _quantity(written: str, singular: str, plural: str) -> str:
    return f"{_number(written)} {singular if written == '1' else plural}"


def _describes_a_noun(match: Match[str]) -> bool:
    """Return whether the match follows "a" or "an", which makes it singular: a ten minute walk."""
    return bool(_AFTER_AN_ARTICLE.match(match.string, match.start()))


def _money(match: Match[str]) -> str:
    singular, plural, subunit, subunits = CURRENCIES[match["sign"]]
    plural = singular if _describes_a_noun(match) else plural
    amount, scale = match["amount"], (match.groupdict().get("scale") or "").strip().lower()
    whole, _, fraction = amount.partition(".")
    if scale:
        return f"{_number(amount)} {SCALES.get(scale, scale)} {plural}"
    if len(fraction) != 2:
        return _quantity(amount, singular, plural)
    parts = [_quantity(whole or "0", singular, plural)] if whole.strip("0") or not int(fraction) else []
    if int(fraction):
        parts.append(_quantity(str(int(fraction)), subunit, subunits))
    return " and ".join(parts)


def _date(year: str, month: str, day: str, written: str) -> str:
    if not (1 <= int(month) <= 12 and 1 <= int(day) <= calendar.monthrange(2000, int(month))[1]):
        return written
    return f"{MONTHS[int(month) - 1]} {_words(int(day), 'ordinal')}, {_words(int(year), 'year')}"


def _slashed_date(match: Match[str]) -> str:
    """Read the month first, unless the first number is too large to be one."""
    month, day = (match[2], match[1]) if int(match[1]) > 12 else (match[1], match[2])
    return _date(match[3], month, day, match[0])


def _month(written: str) -> str:
    return next(month for month in MONTHS if month.startswith(written[:3]))


def _time(match: Match[str]) -> str:
    hour, minute, half = int(match["hour"]), int(match["minute"] or 0), match["half"]
    minutes = f"oh {_words(minute)}" if 0 < minute < 10 else _words(minute) if minute else ""
    ending = f"{half.upper()}.M." if half else "" if minute else "o'clock" if 0 < hour <= 12 else "hundred"
    return " ".join(filter(None, [_words(hour), minutes, ending]))


def _unit(match: Match[str]) -> str:
    unit = UNITS[match[2]]
    singular = unit.replace("~", "").replace("feet", "foot")
    return _quantity(match[1], singular, singular if _describes_a_noun(match) else unit.replace("~", "s"))


def _fraction(match: Match[str]) -> str:
    numerator, denominator = int(match[2]), int(match[3])
    if not 0 < numerator < denominator:
        return match[0]
    part = {2: "half", 4: "quarter"}.get(denominator) or _words(denominator, "ordinal")
    return (f"{_number(match[1])} and " if match[1] else "") + _quantity(match[2], part, f"{part}s")


def _decade(match: Match[str]) -> str:
    return re.sub("y$", "ie", _words(int(match[1]), "year")) + "s"


def _plain_number(match: Match[str]) -> str:
    """Spell out a number, with spaces to separate it from the letters in A4 or 3D."""
    before, after = match.string[: match.start()][-1:], match.string[match.end() :][:1]
    return " " * before.isalpha() + _number(match[0]) + " " * after.isalpha()


def _title_or_street(match: Match[str]) -> str:
    before, after = match.string[: match.start()], match.string[match.end() :].lstrip()
    before_a_name = after[:1].isupper() and not _NO_NAME.match(after)
    if match[1].lower() == "st":
        word = "Saint" if before_a_name and not re.search(r"\d(?:st|nd|rd|th) $", before) else "Street"
    else:
        word = "Drive" if not before_a_name and re.search(r" [A-Z]\w+ $", before) else "Doctor"
    return word + " " * match.string[match.end() :][:1].isalpha()


def _money_range(match: Match[str]) -> str:
    """In $5-10 million, the sign and the scale belong to both ends."""
    sign, low, low_scale, high, scale = match.groups(default="")
    return f"{sign if low_scale or not scale else ''}{low}{low_scale} to {sign}{high}{scale}"


def _month_and_days(match: Match[str]) -> str:
    days = [_words(int(day), "ordinal") for day in match.groups()[1:] if day]
    return f"{_month(match[1])} {' to '.join(days)}"


def _time_with_seconds(match: Match[str]) -> str:
    """Rewrite h:mm:ss as a time of day, or as a duration if the hour is zero."""
    hours, minutes, seconds = (str(int(part)) for part in match.groups())
    parts = [f"{match[1]}:{match[2]}"] if hours != "0" else []
    parts += [_quantity(minutes, "minute", "minutes")] if hours == "0" and minutes != "0" else []
    parts += [_quantity(seconds, "second", "seconds")] if seconds != "0" or not parts else []
    return " and ".join(parts)


_AFTER_AN_ARTICLE = re.compile(r"(?<=\b[Aa] )|(?<=\b[Aa]n )")
_NO_NAME = re.compile(r"(?:Then|The|It|I|We|You|He|She|They|Turn|And|But|[NS][EW]?)\b")
_SIGN, _UNIT = f"[{''.join(CURRENCIES)}]", "|".join(map(re.escape, UNITS))
_SCALE = r"(?:(?i: (?:thousand|[mb]illion|trillion)| ?[bt]n|[kmbt])| [KMB])\b"
_HALF = r"\s?(?P<half>[AaPp])(?:\.[Mm]\.|\.?[Mm]\b)"
_PHONE = r"(?<!\d)(?:\(\d{3}\) ?|\d{3}[-.]|(?=\d\d[1-9]-(?!\d\d00)))\d{3}[-.]\d{4}\b"
_RANGE = r"(?<![\d-])(\d+(?:[.,:]\d+)*(?:[A-Za-z%°]{1,3}| [ap]m)?)[-–](?=\d+(?![\d-]))"
_BEFORE_A_DECADE = r"(?<=['’])|(?<=\b(?:the|and|his|her|mid)[ -])|(?<=\bmy )|(?<=\blate )|(?<=\bearly )"
# The rules run in order, so each sees only the digits that the earlier ones have left.
_RULES: list[tuple[str, str | Callable[[Match[str]], str]]] = [
    (r"\b(Dr|DR|St)\.", _title_or_street),
    *((rf"\b{pattern}", words) for pattern, words in ABBREVIATIONS.items()),
    (r"(?<=-\d\d)T(\d\d:[\d:]+)(?:\.\d+)?(Z?)", lambda m: f" at {m[1]}{' UTC' * len(m[2])}"),
    (r"\b(\d{4})-(\d\d)-(\d\d)\b", lambda m: _date(m[1], m[2], m[3], m[0])),
    (r"\b(\d\d?)/(\d\d?)/(\d{4})\b", _slashed_date),
    (_PHONE, lambda m: ", ".join(map(_digits, re.findall(r"\d+", m[0])))),
    (r"(?<=\d)-(?=\d/\d)", " "),
    (r"(?<=\d) ?[-−] ?(?=[\d. ]+=)", " minus "),
    (rf"({_SIGN})({_AMOUNT})({_SCALE})?[-–]{_SIGN}?({_AMOUNT})({_SCALE})?", _money_range),
    (_RANGE, r"\1 to "),
    (rf"(?<![^\s(\[=:])[-−](?={_SIGN}?\.?\d)", "minus "),
    (r"#(?=\d)", "number "),
    (rf"~(?={_SIGN}?\d)", "about "),
    (r"(?<=\d) ?(?:\*\*|\^) ?(?=\d)", " to the power of "),
    (r"(?<=\d) ?[*×] ?(?=\d)", " times "),
    (rf"(?<=[A-Za-z])(?={_SIGN})", " "),
    (rf"(?P<sign>{_SIGN}) ?(?P<amount>{_AMOUNT})(?P<scale>{_SCALE})?", _money),
    (rf"(?P<amount>{_AMOUNT}) ?(?P<sign>[€£])", _money),
    (
        rf"\b({_MONTH}) ({_DAY})(?:st|nd|rd|th)?(?: to ({_DAY})(?:st|nd|rd|th)?)?\b(?![.,:]\d)",
        _month_and_days,
    ),
    (
        rf"\b(?:[Tt]he )?({_DAY})(?:st|nd|rd|th)? (?:of )?({_MONTH})(?!\w)",
        lambda m: f"the {_words(int(m[1]), 'ordinal')} of {_month(m[2])}",
    ),
    (r"\b(\d\d?):([0-5]\d):([0-5]\d)\b", _time_with_seconds),
    (rf"\b(?P<hour>2[0-4]|[01]?\d):(?P<minute>[0-5]\d)(?:{_HALF}|\b)", _time),
    (rf"(?<![\d.])(?P<hour>1[0-2]|[1-9])(?:\.(?P<minute>[0-5]\d))?{_HALF}", _time),
    (r"\b\d+(?:\.\d+){2,}\b", lambda m: " point ".join(map(_number, m[0].split(".")))),
    # A scale's letter counts only before a plural: 5m users, but 5m high and seat 12B.
    (rf"\b({_AMOUNT})([kmMB]|bn)(?= (?:[a-z]{{3,}}s|people)\b)", lambda m: f"{m[1]} {SCALES[m[2].lower()]}"),
    (rf"({_AMOUNT}) ?({_UNIT})(?![\w'’])", _unit),
    (
        r"\b(\d{1,3}(?:,\d{3}){1,3}|\d{1,9})(?:st|nd|rd|th)\b",
        lambda m: _words(int(m[1].replace(",", "")), "ordinal"),
    ),
    (r"\b((?:1[5-9]|20)\d0)'?s\b", _decade),
    (
        rf"(?:{_BEFORE_A_DECADE})([2-9]0)'?s\b",
        _decade,
    ),
    (r"\b(\d+\.\d+|\d\d+)s\b", r"\1 seconds"),
    (r"(?<![\d/])(?:(\d+) )?(\d)/(\d|10)\b(?!/)", _fraction),
    (r"(?<![\w.,])(?:1[5-9]|20)\d\d\b(?![.,]\d)", lambda m: _words(int(m[0]), "year")),
    (_AMOUNT, _plain_number),
    (r" & ", " and "),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]


def normalize_english(sentence: str) -> str:
    spoken = sentence
    for pattern, replacement in _COMPILED:
        spoken = pattern.sub(replacement, spoken)
    # An abbreviation's full stop may have been the sentence's too.
    return spoken + "." if sentence.endswith(".") and not spoken.endswith(".") else spoken
