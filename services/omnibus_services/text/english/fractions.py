"""Reads fractions, and the other pairs of numbers that a slash joins."""

import re
import unicodedata
from re import Match

from omnibus_services.text.english.numbers import amount, ordinal
from omnibus_services.text.english.units import UNIT, UNITS
from omnibus_services.text.readings import TokenClass, after, before, word_class

FRACTION_SIGNS = "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
_WHOLE = r"(?<![\d/.,])\d{1,3}"
PROPER_FRACTION_BEFORE = re.compile(
    rf"(?:(?<![\d/])(?<!\d[ -])|(?<=/\d-))(?:[1-9][/⁄](?:[2-9]|10|12|16|32|64)|[{FRACTION_SIGNS}])[ -]?$"
)

_DENOMINATORS = (*range(2, 11), 12, 16, 32, 64, 100, 1000)
_WHOLE_BEFORE = re.compile(rf"{_WHOLE}[ -]?$")
_ARTICLE_BEFORE = re.compile(r"\b[Aa]n? $")
_MEASURE = re.compile(
    rf" ?(?:(?P<symbol>(?!in |A\b){UNIT}|[\"″])(?![A-Za-z])"
    r"|(?P<word>cup|teaspoon|tablespoon|pound|ounce|inch|mile|hour|pint|gallon|liter|litre|acre|stick)\b)"
)
_BEFORE_A_SCORE = re.compile(
    r"\b(?i:rat(?:e|ed|ing)|scored?|scores|got|gave|give|solid|step|page)\b[\w :]{0,14}$"
)
_AFTER_A_SCORE = re.compile(r" (?:stars?|points|rating)\b")
_IDIOMS = {
    "24/7": "twenty-four seven",
    "9/11": "nine eleven",
    "50/50": "fifty-fifty",
    "20/20": "twenty-twenty",
}


def fraction(numerator: int, denominator: int) -> str:
    name = {2: "half", 4: "quarter"}.get(denominator) or ordinal(denominator).removeprefix("one ")
    return f"{amount(str(numerator))} {name}{'s' * (numerator != 1)}"


def _article(word: str) -> str:
    return "an" if word.startswith(("a", "e", "i", "ou", "hour", '"', "″")) else "a"


def _in_context(match: Match[str], numerator: int, denominator: int) -> str:
    """One says "one and a half cups", "half a cup" and "three quarters of a cup"."""
    words = fraction(numerator, denominator)
    name = words.removeprefix("one ")
    indefinite = f"{_article(name)} {name}" if numerator == 1 else words
    if before(match, _WHOLE_BEFORE):
        return f"and {indefinite}"
    if before(match, _ARTICLE_BEFORE):
        return name
    if measure := after(match, _MEASURE):
        unit = measure["word"] or UNITS.get(measure["symbol"], measure["symbol"])
        return f"{'half' if name == 'half' else f'{indefinite} of'} {_article(unit)}"
    return words


def _slashed(match: Match[str]) -> str | None:
    if match[0] in _IDIOMS:
        return _IDIOMS[match[0]]
    top, bottom = match[1], int(match[2])
    is_proper = top.isdigit() and 0 < int(top) < bottom and bottom in _DENOMINATORS
    is_scored = before(match, _BEFORE_A_SCORE) or after(match, _AFTER_A_SCORE)
    if float(top) <= bottom and (is_scored or (bottom in (5, 10, 100) and (len(top) > 1 or not is_proper))):
        return f"{amount(top)} out of {amount(match[2])}"
    if is_proper:
        return _in_context(match, int(top), bottom)
    return f"{amount(top)} over {amount(match[2])}"


def _sign(match: Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", match[0]).split("⁄")
    return _in_context(match, int(numerator), int(denominator))


CLASSES = (
    TokenClass(
        re.compile(r"(?<![/\w])(\d{1,3}(?:\.\d)?)[/⁄]([1-9]\d{0,3})(?:(?:th|rd|nd)s?\b)?(?![/\d]|[.,]\d)"),
        _slashed,
        "0",
    ),
    TokenClass(re.compile(f"[{FRACTION_SIGNS}]"), _sign, FRACTION_SIGNS),
    # The hyphen in 1-1/2 is neither a range nor a minus.
    word_class(r"(?<=\d)(?<!/\d)-(?=[1-9]/(?:[2-8]|16)\b(?!/))", " ", "-"),
)
