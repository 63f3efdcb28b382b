"""Keeps minus signs and units from vanishing in a language that has no table. The digits stay as they are.

espeak-ng drops both in many languages, and Unicode's CLDR has the words for them.
"""

import re
from contextlib import suppress
from functools import lru_cache, partial

from babel import localedata
from unicode_rbnf import RbnfEngine
from unicode_rbnf.engine import NoRuleForNumberError

from omnibus_services.text.languages import EVERY_LANGUAGE
from omnibus_services.text.number_words import number_words
from omnibus_services.text.readings import TokenClass, any_of
from omnibus_services.text.unit_names import UNIVERSAL_UNITS, quantity_phrase

# Japanese has no space before a number.
_MINUS = re.compile(r"(?:−|(?<![^\s(\[=:\u3040-\u30ff])(?<!\d\s)[-–])(?=[€$£]?\d)")
_UNITS = any_of(UNIVERSAL_UNITS)
_QUANTITY = re.compile(
    rf"(?<!\d[.,])(?P<number>\d{{1,15}}(?:[.,]\d{{1,6}}){{0,4}})\s?(?P<unit>{_UNITS})(?![A-Za-zÀ-ɏ\d'’:/])"
)


@lru_cache(len(EVERY_LANGUAGE))
def sign_and_unit_classes(language: str) -> list[TokenClass]:
    language = "no" if language == "nb" else language  # Piper's voices name Norwegian so.
    classes = []
    if language in EVERY_LANGUAGE and language in RbnfEngine.get_supported_languages():
        with suppress(NoRuleForNumberError):  # Zulu's rules have no negative numbers.
            minus = number_words(-7, language).replace(number_words(7, language), "").strip(" \u200b")
            classes.append(TokenClass(_MINUS, lambda _: minus, "-–−"))
    if language in EVERY_LANGUAGE and localedata.exists(language):
        classes.append(TokenClass(_QUANTITY, partial(_quantity, language), "0"))
    return classes


def _quantity(language: str, match: re.Match[str]) -> str | None:
    written, unit = match["number"], UNIVERSAL_UNITS[match["unit"]]
    # Three digits after a mark are a group of thousands.
    amount = re.sub(r"[.,](?=\d{3}(?!\d))|[.,](?=.*[.,])", "", written).replace(",", ".")
    phrase = quantity_phrase(amount, unit, language)
    # Where CLDR has no name, it gives the unit's symbol or its identifier.
    return None if unit in phrase or match["unit"] in phrase else phrase.replace("{}", written)
