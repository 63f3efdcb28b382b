"""Reads dates, decades, and the short names of months and weekdays."""

import calendar
import re
from re import Match

from omnibus_services.text.english.numbers import (
    COUNTED_NOUN,
    MONTHS,
    ORDINAL_SUFFIX,
    cardinal,
    ordinal,
    plural,
    year,
)
from omnibus_services.text.english.units import UNIT_FOLLOWS
from omnibus_services.text.readings import TokenClass, after, before

_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
_SHORT_MONTH = r"(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)"
_SHORT_WEEKDAY = r"(?:Mon|Tues?|Wed|Thu(?:rs?)?|Fri|Sat|Sun)"
_LONG_MONTH = "|".join([*MONTHS, *map(str.upper, MONTHS)])
MONTH = rf"(?:(?:{_LONG_MONTH})\b|{_SHORT_MONTH}\b\.?)"
WEEKDAY = rf"(?:(?:{'|'.join(_WEEKDAYS)})\b|{_SHORT_WEEKDAY}\b\.?)"
_DAY = r"(?:[12]\d|3[01]|0?[1-9])"
_THROUGH = rf"{ORDINAL_SUFFIX}?(?: ?[-–] ?| (?:to|and|or|through) )"

_MONTH_BEFORE = re.compile(rf"(?<!\b\d )(?<!\b\d\d )\b{MONTH} (?P<first>{_DAY}{_THROUGH})?$")
_MONTH_AFTER = re.compile(rf"(?P<last>{_THROUGH}{_DAY}{ORDINAL_SUFFIX}?)? (?P<of>of )?{MONTH}")
_ARTICLE_BEFORE = re.compile(r"\b[Tt]he $")
_DATE_BEFORE = re.compile(rf"(?:\d{ORDINAL_SUFFIX}?(?: of)? |\b(?:{MONTH}|{WEEKDAY})(?: ?[-–] ?| to ))$")
_DATE_AFTER = re.compile(rf",? ['’]?\d|,? {MONTH}|(?: ?[-–] ?| to )(?:{MONTH}|{WEEKDAY})")
_BEFORE_A_SHORT_DATE = re.compile(rf"\b(?:(?i:on|due|until|since|dated)|{WEEKDAY},?) $")
# After these, a pair is a date only if it is no usual fraction: "by 12/25", but "by 1/2".
_BEFORE_A_LIKELY_DATE = re.compile(
    r"\b(?i:by|before|after|through|ships?|shipped|arriv\w+|deliver\w+|starts?|begins?|ends?|opens?|closes?"
    r"|closed|deadline|date)(?: is|:)? $"
)
_USUAL_FRACTION = re.compile(r"1/[2-8]|2/3|3/4|[357]/8|\d+/16")
_BEFORE_AN_EXPIRY = re.compile(r"\b(?i:expires|expiry|exp)[.:]? $")
_NO_DATE_AFTER = re.compile(r" (?:of|cups?|inch)\b")
_BEFORE_A_VERSION = re.compile(r"(?:\bv|(?i:version) )$")
_AFTER_A_DECADE = re.compile(r" ?[-–/] ?['’]?\d0s| music")
_BEFORE_A_DECADE = re.compile(
    r"(?:\b(?i:the|his|her|my|your|our|their|mid|late|early|low|high|upper|over|under)[ -]"
    r"|0['’]?s(?:,? and | or | to |, | ?[-–/] ?))$"
)


def _in_full(short: str) -> str:
    return next(name for name in (*MONTHS, *_WEEKDAYS) if name.startswith(short[:3]))


def _date(written_year: str | None, month: int, day: int) -> str | None:
    if not (1 <= month <= 12 and 1 <= day <= calendar.monthrange(2000, month)[1]):
        return None
    spoken = f"{MONTHS[month - 1]} {ordinal(day)}"
    if not written_year:
        return spoken
    return f"{spoken}, {'oh ' * (written_year[0] == '0' and len(written_year) == 2)}{year(int(written_year))}"


def _numeric_date(match: Match[str]) -> str | None:
    """The month comes first with slashes or hyphens, and the day with dots, unless that is impossible."""
    if before(match, _BEFORE_A_VERSION):
        return None
    month, day = (int(match[3]), int(match[1])) if match[2] == "." else (int(match[1]), int(match[3]))
    written_year = match[4] or match[5]
    return _date(written_year, month, day) or _date(written_year, day, month)


def _short_date(match: Match[str]) -> str | None:
    if before(match, _BEFORE_AN_EXPIRY) and 1 <= int(match[1]) <= 12:
        return f"{MONTHS[int(match[1]) - 1]} {cardinal(int(match[2]))}"
    is_likely = before(match, _BEFORE_A_LIKELY_DATE) and not _USUAL_FRACTION.fullmatch(match[0])
    if (
        not (is_likely or before(match, _BEFORE_A_SHORT_DATE))
        or after(match, _NO_DATE_AFTER)
        or match[0] == "9/11"
    ):
        return None
    return _date(None, int(match[1]), int(match[2])) or _date(None, int(match[2]), int(match[1]))


def _day(match: Match[str]) -> str | None:
    if month := before(match, _MONTH_BEFORE):
        is_count = after(match, UNIT_FOLLOWS) or (month["first"] and after(match, COUNTED_NOUN))
        if not is_count and not (month["first"] and after(match, _MONTH_AFTER)):
            return ordinal(int(match[1]))
    if month := after(match, _MONTH_AFTER):
        article = "" if before(match, _ARTICLE_BEFORE) else "the "
        return f"{article}{ordinal(int(match[1]))}{'' if month['last'] or month['of'] else ' of'}"
    return None


def _short_name(match: Match[str]) -> str | None:
    """Jan, Sun and their like are also names and words, so they must stand beside a date or each other."""
    if match[0].startswith("Sun") and before(match, _ARTICLE_BEFORE):
        return None
    is_sure = match[0].startswith(("Feb", "Sept", "Oct", "Nov", "Tue", "Thu", "Fri"))
    return _in_full(match[0]) if is_sure or after(match, _DATE_AFTER) or before(match, _DATE_BEFORE) else None


def _decade(match: Match[str]) -> str | None:
    number = int(match[2])
    if number in (100, 1000):
        return plural(cardinal(number).removeprefix("one "))
    if number > 1000 or match["short"] or before(match, _BEFORE_A_DECADE) or after(match, _AFTER_A_DECADE):
        return plural(year(number or 2000))
    return None


CLASSES = (
    TokenClass(
        re.compile(r"([12]\d{3})([-/.])(\d\d)\2(\d\d)(?!\d|[-/.]\d)"),
        lambda match: _date(match[1], int(match[3]), int(match[4])),
        "0",
    ),
    TokenClass(
        re.compile(r"(?<!\d[./])(\d\d?)([-/.])(\d\d?)\2(?:([12]\d{3})|(?<=/)(\d\d))(?!\d|\2\d)"),
        _numeric_date,
        "0",
    ),
    TokenClass(re.compile(r"(\d\d?)/(\d\d?)(?![\d/])"), _short_date, "0"),
    TokenClass(
        re.compile(rf"({_DAY})-({_SHORT_MONTH}|May)-(\d{{4}})\b"),
        lambda match: f"the {ordinal(int(match[1]))} of {_in_full(match[2])} {year(int(match[3]))}",
        "0",
    ),
    TokenClass(
        re.compile(rf"(?<![A-Za-z])({_DAY}){ORDINAL_SUFFIX}?(?!\w|[.,:/]\d| ?[AaPp]\.?[Mm]\b)"), _day, "0"
    ),
    TokenClass(re.compile(rf"(?:{_SHORT_MONTH}|{_SHORT_WEEKDAY})\b\.?"), _short_name, "A"),
    TokenClass(re.compile(r"(?P<short>(?<!\w)['’])?((?:1\d|20)\d0|100|\d0)['’]?[sS]\b"), _decade, "0'’"),
)
