"""Writes numbers in a language's words, in the gender and case that their neighbours ask for."""

import re
from collections.abc import Sequence
from functools import cache

from omnibus_services.text.european.language import ALONE, Form, Language
from omnibus_services.text.number_words import number_words

_LOOK_BACK = 48
_MAX_DIGITS = 15
_SPACE = "[ \u00a0\u2009\u202f]"
_GROUPED = "|".join(rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}}){{1,4}}(?!\d)" for mark in (r"\.", _SPACE, "['’]"))
# Mexico writes numbers as English does. One comma alone is a decimal comma, except after a dollar sign.
_ENGLISH = r"[1-9]\d{0,2}(?:(?:,\d{3}){2,4}(?:\.\d+)?|,\d{3}\.\d+)(?!\d)"
NUMBER = rf"(?:{_ENGLISH}|(?:{_GROUPED})(?:[,.]\d+)?|(?<!\d,)\d++(?:,\d++(?!,\d)|\.\d+)?|\d+)"
_DECIMALS = re.compile(rf"({_ENGLISH}|{_GROUPED}|\d+)(?:([,.])(\d+))?")
# An abbreviation leaves its full stop alone if that ends the sentence too.
_SENTENCE_END = r"""["'»«”“)\]]*$"""
STOP = rf"(?:\.(?!{_SENTENCE_END})|(?=\.{_SENTENCE_END}))"


@cache
def _ending(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?i:(?<!\w)(?:{words}))\s?$" if words else "")


@cache
def _beginning(words: str) -> re.Pattern[str]:
    return re.compile(rf"\s?(?:{words})(?!\w)" if words else "")


def text_before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - _LOOK_BACK, 0) : match.start()]


def text_after(match: re.Match[str]) -> str:
    return match.string[match.end() : match.end() + _LOOK_BACK]


def ends_with(text: str, words: str) -> bool:
    return bool(_ending(words).search(text))


def starts_with(text: str, words: str) -> bool:
    return bool(_beginning(words).match(text))


def choose(forms: Sequence[Form], before: str, noun: str) -> str:
    fitting = (form for form in forms if starts_with(noun, form.noun) and ends_with(before, form.before))
    return next(fitting, Form(ALONE)).ruleset


def spell(language: Language, number: int, ruleset: str = ALONE) -> str:
    words = number_words(number, language.code, f"spellout-{ruleset}").replace("\u00ad", "")
    correction = number > 100 and (language.corrections.get(ruleset) or language.corrections.get(""))
    return re.sub(*correction, words) if correction else words


def digits(language: Language, written: str) -> str:
    return " ".join([spell(language, int(digit)) for digit in written if digit.isdecimal()])


def split_number(written: str) -> tuple[str, str, str]:
    """Return the whole part without its grouping, the decimal mark, and the decimals."""
    if re.fullmatch(_ENGLISH, written):
        written = written.replace(",", "")
        whole, mark, decimals = written.partition(".")
        return whole, mark, decimals
    match = _DECIMALS.fullmatch(written)
    assert match
    return re.sub(r"\D", "", match[1]), match[2] or "", match[3] or ""


def number(language: Language, written: str, ruleset: str = ALONE) -> str:
    """Read a match of `NUMBER`. Only a whole number agrees with its noun."""
    whole, mark, decimals = split_number(written)
    if len(whole) > _MAX_DIGITS or (len(whole) > 1 and whole[0] == "0"):
        words = digits(language, whole)
    else:
        words = spell(language, int(whole), ALONE if mark else ruleset)
    if not mark:
        return words
    rest = decimals.lstrip("0")
    if rest and len(decimals) <= language.decimals_as_number:
        after_mark = f"{digits(language, decimals.removesuffix(rest))} {spell(language, int(rest))}".lstrip()
    else:
        after_mark = digits(language, decimals)
    return f"{words} {language.comma if mark == ',' else language.point} {after_mark}"
