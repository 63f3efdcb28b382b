"""Writes a whole number in words, by the rules that Unicode's CLDR has for a language."""

from functools import cache, lru_cache

from unicode_rbnf import RbnfEngine

MAX_DIGITS = 18  # The rules end here.


@lru_cache(4096)
def number_words(number: int, language: str, ruleset: str = "spellout-numbering") -> str:
    """`ruleset` chooses the form, such as `spellout-ordinal` or `spellout-cardinal-feminine`."""
    return _engine(language).format_number(number, ruleset_names=[ruleset]).text.replace(",", "")


@cache
def _engine(language: str) -> RbnfEngine:
    return RbnfEngine.for_language(language)
