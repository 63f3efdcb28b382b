"""Reads dates and times of day."""

import calendar
import re

from babel.dates import get_month_names

from omnibus_services.text.european.language import FEMININE, Language, bind_classes
from omnibus_services.text.european.numerals import (
    STOP,
    choose,
    ends_with,
    spell,
    starts_with,
    text_after,
    text_before,
)
from omnibus_services.text.european.ordinals import ordinal
from omnibus_services.text.readings import TokenClass
from omnibus_services.text.unit_names import quantity_phrase

_START, _END = r"(?<!\d[.,:/])", r"(?![.,:/]?\d)"
_HOUR, _MINUTE = r"(?P<hour>2[0-4]|[01]?\d)", r"(?P<minute>[0-5]\d)"
_MINUTES = "(?i:min(?:ut[eio][ns]?)?)"
_LEAP_YEAR = 2000


def date_classes(language: Language) -> list[TokenClass]:
    months = "|".join(get_month_names(locale=language.code).values())
    ending = rf"(?:\s?(?P<ending>{language.time_after})(?!\w))?"
    patterns = [
        (r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)(?![-\d])", _date),
        (rf"(?P<day>\d\d?)(?P<mark>\. ?|[/-])(?P<month>\d\d?)(?P=mark)(?P<year>[12]\d{{3}}){_END}", _date),
        (rf"(?P<day>\d\d)(?P<mark>[./])(?P<month>\d\d)(?P=mark)(?P<year>\d\d){_END}", _date),
        (
            rf"(?P<day>\d\d?)(?:/(?=\d\d)|(?<=\d\d)/|\.(?=\d\d?\.))(?P<month>\d\d?){_END}{STOP}?",
            _date_without_year,
        ),
        (rf"(?P<day>\d\d?)(?= (?:de )?(?i:{months})\b)", _day_before_month),
        (
            rf"(?P<large>\d\d?):{_MINUTE} ?(?:(?P<hours>{language.hours_after})|{_MINUTES})(?!\w)",
            _duration,
        ),
        (rf"{_HOUR}:{_MINUTE}(?::(?P<second>[0-5]\d))?{_END}{ending}", _time),
        (rf"{_HOUR} ?h ?{_MINUTE}(?: ?min\b)?{_END}(?! ?%){ending}", _time_in_hours),
        (rf"{_HOUR}\.{_MINUTE}{_END}{ending}", _time_with_a_dot),
    ]
    return bind_classes(language, ((_START + pattern, read, "0") for pattern, read in patterns))


def _day(language: Language, match: re.Match[str]) -> str:
    day = int(match["day"])
    if language.dotted_ordinals:
        return ordinal(language, day, text_before(match), "")
    return language.first_day if day == 1 else spell(language, day)


def _date(language: Language, match: re.Match[str]) -> str | None:
    day, month, year = int(match["day"]), int(match["month"]), match.groupdict().get("year")
    if not (1 <= month <= 12 and 1 <= day <= calendar.monthrange(_LEAP_YEAR, month)[1]):
        return None
    words = [_day(language, match), get_month_names(locale=language.code)[month]]
    if year:
        zero = f"{spell(language, 0)} " * year.startswith("0")
        words.append(zero + spell(language, int(year), language.years))
    return language.date.join(words)


def _date_without_year(language: Language, match: re.Match[str]) -> str | None:
    """Without a word that announces a date, 12/10 may be a mark, and 3.1. a chapter."""
    is_date = match["month"].startswith("0") or ends_with(text_before(match), language.date_before)
    return _date(language, match) if is_date else None


def _day_before_month(language: Language, match: re.Match[str]) -> str | None:
    return _day(language, match) if 1 <= int(match["day"]) <= 31 else None


def _counted(language: Language, count: int, unit: str) -> str:
    phrase = quantity_phrase(str(count), f"duration-{unit}", language.code)
    return phrase.format(spell(language, count, choose(language.cardinals, "", phrase.format("").strip())))


def _time(language: Language, match: re.Match[str]) -> str:
    hour, minute, second = int(match["hour"]), int(match["minute"]), match.groupdict().get("second")
    fields = {
        "hour": spell(language, hour, language.hours),
        "hours": _counted(language, hour, "hour"),
        "minute": spell(language, minute, language.minutes),
    }
    words = (language.time if minute else language.full_hour).format_map(fields)
    if not minute and match["ending"] and language.hours == FEMININE:
        words = fields["hours"]
    if second and int(second):
        words += f" {language.conjunction} {_counted(language, int(second), 'second')}"
    return words


def _duration(language: Language, match: re.Match[str]) -> str:
    large, small = ("hour", "minute") if match["hours"] else ("minute", "second")
    words = [_counted(language, int(match["large"]), large), _counted(language, int(match["minute"]), small)]
    return f" {language.conjunction} ".join(words)


def _time_in_hours(language: Language, match: re.Match[str]) -> str:
    """Read 14h30, which may as well be a duration."""
    minute = int(match["minute"])
    hours = _counted(language, int(match["hour"]), "hour")
    return (
        language.duration.format(hours=hours, minute=spell(language, minute, language.minutes))
        if minute
        else hours
    )


def _time_with_a_dot(language: Language, match: re.Match[str]) -> str | None:
    before_another = rf"(?:[-–]|{language.to}|{language.conjunction}) ?[\d.]+ ?(?:{language.time_after})"
    is_time = (
        match["ending"]
        or starts_with(text_after(match), before_another)
        or (
            ends_with(text_before(match), language.time_before) and not starts_with(text_after(match), "[%€]")
        )
    )
    return _time(language, match) if is_time else None
