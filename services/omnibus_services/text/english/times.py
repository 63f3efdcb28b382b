"""Reads times of day, durations with colons, and ratios."""

import re
from re import Match

from omnibus_services.text.english.numbers import amount, cardinal, count
from omnibus_services.text.readings import Reading, TokenClass, after, before, parts, word_class

HALF_OF_DAY = r"[AaPp](?:\.[Mm]\.|\.?[Mm]\b)"
_HALF = rf"(?: ?(?P<half>{HALF_OF_DAY}))"
_BEFORE_A_DURATION = re.compile(r"\b(?i:in|took|lasted|lasts|ran|time of|record of|duration:?|runtime:?) $")
_BEFORE_A_RATIO = re.compile(r"\b(?i:ratio|scale|odds|dilut\w+)(?: of| is| are|:)? $")
_AFTER_A_RATIO = re.compile(r" (?:ratio|scale|odds|dilution|aspect)\b")
_CHAPTER_BEFORE = re.compile(
    r"\b(?:Genesis|Exodus|Leviticus|Numbers|Deuteronomy|Joshua|Judges|Ruth|Samuel|Kings|Chronicles|Job|Psalms?"
    r"|Proverbs|Ecclesiastes|Isaiah|Jeremiah|Ezekiel|Daniel|Micah|Matthew|Mark|Luke|John|Acts|Romans|Corinthians"
    r"|Galatians|Ephesians|Philippians|Colossians|Thessalonians|Timothy|Hebrews|James|Peter|Revelation"
    r"|Quran|Surah) \d{1,3}$"
)


def _minutes(minute: int) -> str:
    return f"oh {cardinal(minute)}" if minute < 10 else cardinal(minute)


def _clock(hour: int, minute: int, has_half: bool) -> str:
    if minute:
        return f"{cardinal(hour)} {_minutes(minute)}"
    if has_half:
        return cardinal(hour)
    return "midnight" if hour in (0, 24) else f"{cardinal(hour)} " + ("o'clock" if hour <= 12 else "hundred")


def _count(written: str, name: str) -> str:
    return count(re.sub(r"^0+(?=\d)", "", written), name)


def _time(match: Match[str]) -> list[Reading]:
    half, seconds = match["half"], match.groupdict().get("seconds")
    clock = _clock(int(match["hour"]), int(match["minute"] or 0), bool(half))
    if seconds and float(seconds):
        clock += f" and {_count(seconds, 'second~')}"
    return parts(match, clock=clock, half=half and f"{half[0].upper()}.M.")


def _duration(match: Match[str]) -> str | None:
    hours, minutes, seconds = (part or "0" for part in match.groups())
    if 0 < int(hours) < 24 and not before(match, _BEFORE_A_DURATION):
        return None
    counts = zip((hours, minutes, seconds), ("hour~", "minute~", "second~"), strict=True)
    *larger, last = [_count(number, name) for number, name in counts if float(number)] or ["zero seconds"]
    return f"{' '.join(larger)} and {last}" if larger else last


def _ratio(match: Match[str]) -> str | None:
    if not (before(match, _BEFORE_A_RATIO) or after(match, _AFTER_A_RATIO)):
        return None
    return " to ".join(map(amount, match[0].split(":")))


def _offset(match: Match[str]) -> str:
    hours = f"{'plus' if match[1] == '+' else 'minus'} {cardinal(int(match[2]))}"
    return f"UTC {hours} {_minutes(int(match[3]))}" if int(match[3]) else f"UTC {hours}"


_SECONDS = r"[0-5]\d(?:\.\d{1,9})?"
CLASSES = (
    TokenClass(re.compile(r"\d{1,6}(?::\d{1,6}){1,3}(?![.,]?\d)"), _ratio, "0"),
    TokenClass(
        re.compile(rf"(?<!T)(\d{{1,3}}):([0-5]\d):({_SECONDS})(?![\d:]| ?{HALF_OF_DAY})"), _duration, "0"
    ),
    TokenClass(re.compile(r"()(\d\d?):([0-5]\d\.\d{1,3})(?!\d)"), _duration, "0"),
    TokenClass(
        re.compile(
            rf"(?P<clock>(?P<hour>2[0-4]|[01]?\d):(?P<minute>[0-5]\d)(?::(?P<seconds>{_SECONDS}))?)(?:{_HALF}|(?!\d))"
        ),
        _time,
        "0",
    ),
    TokenClass(
        re.compile(rf"(?P<clock>(?P<hour>1[0-2]|0?[1-9])(?:\.(?P<minute>[0-5]\d))?){_HALF}"), _time, "0"
    ),
    TokenClass(
        re.compile(rf"(1[0-2]|[1-9])\.([0-5]\d)(?= ?[-–] ?\d\d?(?:\.\d\d)? ?{HALF_OF_DAY})"),
        lambda match: _clock(int(match[1]), int(match[2]), True),
        "0",
    ),
    # A verse or a game's clock, such as 27:46, is read as two numbers.
    word_class(r"(?<=\d):(?=[0-5]\d(?![\d,]))", " ", ":"),
    TokenClass(
        re.compile(r"(?<=\d):(?=\d)"), lambda match: ", " if before(match, _CHAPTER_BEFORE) else "to", ":"
    ),
    # These are the parts of a timestamp such as 2024-01-15T10:30:00Z.
    word_class(r"(?<=-\d\d)T(?=\d\d:\d\d)", "at", "A"),
    word_class(r"(?:(?<=:\d\d)|(?<=:\d\d\.\d{3}))Z\b", "UTC", "A"),
    TokenClass(re.compile(r"(?<=T\d\d:\d\d:\d\d)([-+])(\d\d):(\d\d)\b"), _offset, "+-"),
)
