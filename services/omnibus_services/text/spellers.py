"""Gives a sentence its readings. A family chooses the speller that suits how its model was trained.

Each function takes the code of the request's language, which is `und` if the request names none.
"""

import re
from collections.abc import Callable
from functools import cache

from omnibus_services.text.characters import read_sentence
from omnibus_services.text.english.speller import for_espeak, spell_english
from omnibus_services.text.european.espeak import respell_for_espeak
from omnibus_services.text.european.speller import LANGUAGES, european_classes
from omnibus_services.text.other_languages import sign_and_unit_classes
from omnibus_services.text.readings import Reading, apply_readings, readings_between

Speller = Callable[[str, str], list[Reading]]

_HAN, _KANA = re.compile("[\u4e00-\u9fff。！？]"), re.compile("[\u3040-\u30ff]")


def guess_language(text: str) -> str:
    """Tell Chinese and English from the letters. Any other letter leaves the language undetermined."""
    if _HAN.search(text) and not _KANA.search(text):
        return "zh"
    letters = (letter for letter in apply_readings(text, read_sentence(text)) if letter.isalpha())
    return "en" if all(letter.isascii() for letter in letters) else "und"


def chinese_or_english(text: str) -> str:
    return "zh" if _HAN.search(text) else "en"


def spell_by_language(text: str, language: str) -> list[Reading]:
    """A language without a table keeps its digits, for espeak-ng or the model to read."""
    if language == "en":
        return spell_english(text)
    classes = european_classes if language in LANGUAGES else sign_and_unit_classes
    return read_sentence(text, classes(language))


def spell_for_espeak(text: str, language: str) -> list[Reading]:
    """This is for a model that gets its phonemes from espeak-ng."""
    readings = spell_by_language(text, language)
    if language == "en":
        return [for_espeak(text, reading) for reading in readings]
    return respell_for_espeak(text, readings, language)


def spell_multilingual(text: str, language: str) -> list[Reading]:
    """This is for a model that reads digits badly, but may be given a language that has no speller here."""
    language = guess_language(text) if language == "und" else language
    if language != "zh":
        return spell_by_language(text, language)
    cleaned = apply_readings(text, read_sentence(text))
    # wetext leaves its own escapes in the result, so it gets neither of the characters that it escapes.
    pieces = re.split(r'(["\\])', cleaned)
    pieces[::2] = map(_chinese_normalizer(), pieces[::2])
    return readings_between(text, "".join(pieces))


def spell_chinese_or_english(text: str, language: str) -> list[Reading]:
    """This is for a model to which all text is in one of those two, unless the request says otherwise."""
    return spell_multilingual(text, chinese_or_english(text) if language == "und" else language)


@cache
def _chinese_normalizer() -> Callable[[str], str]:
    from wetext import Normalizer  # Only the `torch` extra has it.

    normalize: Callable[[str], str] = Normalizer(lang="zh", operator="tn").normalize
    return normalize
