"""Reads numbers that count nothing: phone numbers, codes and versions."""

import re

from omnibus_services.text.european.language import Language, bind_classes
from omnibus_services.text.european.numerals import digits, ends_with, number, text_before
from omnibus_services.text.readings import TokenClass

_GROUPS = r"\(?\d++\)?(?:(?:[ ./-]| / |(?<=\)))\(?\d++(?![,:]\d)\)?){0,8}"
_SHORTEST_PHONE_NUMBER = 7


def code_classes(language: Language) -> list[TokenClass]:
    patterns = [
        (r"[A-Z]{2}\d\d(?: ?\d{4}){3,7}(?: ?\d{1,3})?\b", _iban, "A"),
        (
            rf"(?:\+|(?=\(?0\d)|(?=[6-9]\d(?:\d \d\d| \d{{3}})(?: \d\d){{2}}\b)){_GROUPS}",
            _phone_number,
            "0+(",
        ),
        (_GROUPS, _announced, "0("),
        (r"\d++(?:-\d++){3,8}|\d{10,}+(?![,.]\d)", _code, "0"),
        (
            r"(?:(?<=\d, )|(?<=\d[a-z], ))\d{5}(?= [A-ZÀ-Ý])|(?<=\b[A-Z]-)\d{4,5}\b",
            _code,
            "0",
        ),  # These are postcodes.
        (r"(?![1-9]\d{0,2}(?:\.\d{3}){2,4}(?!\.?\d))\d++(?:\.\d++){2,8}", _version, "0"),
    ]
    return bind_classes(language, patterns)


def _code(language: Language, match: re.Match[str]) -> str:
    return ", ".join(digits(language, group) for group in re.findall(r"\d+", match[0]))


def _iban(language: Language, match: re.Match[str]) -> str:
    return f"{match[0][0]} {match[0][1]} {_code(language, match)}"


def _phone(language: Language, match: re.Match[str]) -> str:
    groups = re.findall(r"\d+", match[0])
    if language.phone_pairs and len(groups) == 1 and len(groups[0]) == 10:
        groups = re.findall("..", groups[0])
    words = [
        (number if language.phone_pairs and len(group) <= 3 else digits)(language, group) for group in groups
    ]
    unclosed = ")" * (match[0].count(")") > match[0].count("("))
    return f"{language.signs['+']} " * match[0].startswith("+") + ", ".join(words) + unclosed


def _phone_number(language: Language, match: re.Match[str]) -> str | None:
    is_amount = re.fullmatch(r"\+\d{1,3}(?:[ .]\d{3})*[ .]000|0\d\.\d\d-.*", match[0])
    long_enough = len(re.sub(r"\D", "", match[0])) >= _SHORTEST_PHONE_NUMBER
    return _phone(language, match) if long_enough and not is_amount else None


def _announced(language: Language, match: re.Match[str]) -> str | None:
    """Read the number after a word such as "PIN" or "Tel."."""
    if len(match[0]) < 3:
        return None
    before = text_before(match)
    if ends_with(before, language.phone_before):
        return _phone(language, match)
    return _code(language, match) if ends_with(before, language.code_before) else None


def _version(language: Language, match: re.Match[str]) -> str:
    return f" {language.point} ".join(number(language, part) for part in match[0].split("."))
