"""Gives an English sentence its readings."""

import re

from omnibus_services.text.characters import read_sentence
from omnibus_services.text.english import (
    abbreviations,
    addresses,
    codes,
    dashes,
    dates,
    fractions,
    latex,
    letters,
    links,
    maths,
    measures,
    money,
    numbers,
    roman,
    signs,
    times,
)
from omnibus_services.text.readings import Reading, apply_readings

# The first class that takes a token has it, so the more particular kinds come first.
_KINDS = (
    latex,
    links,
    dates,
    times,
    money,
    codes,
    addresses,
    measures,
    fractions,
    abbreviations,
    roman,
    letters,
    signs,
    dashes,
    maths,
    numbers,
)
CLASSES = tuple(token_class for kind in _KINDS for token_class in kind.CLASSES)

_LAST_STOP = re.compile(r"\.[\"”’')]*$")
_INITIALISM = re.compile(r"\b([A-Z]{2,})(['’]?s)?\b")
_LETTER_A = re.compile(r"\bA\b(?![-.])")
_DOTTED = re.compile(r"\b([A-Z])\.([A-Z])\.?$")


def spell_english(text: str) -> list[Reading]:
    readings = read_sentence(text, CLASSES)
    for index, (start, end, spoken) in enumerate(readings):
        if spoken[-1:] == text[end : end + 1] == ".":
            readings[index] = Reading(start, end, spoken[:-1])
    # An abbreviation's full stop may have been the sentence's too.
    if readings and _LAST_STOP.match(text, readings[-1].end - 1) and not readings[-1].spoken.endswith("."):
        readings[-1] = readings[-1]._replace(spoken=f"{readings[-1].spoken}.")
    return readings


def normalize_english(text: str) -> str:
    return apply_readings(text, spell_english(text))


def _apart(initialism: re.Match[str]) -> str:
    return "-".join(initialism[1]) + "'s" if initialism[2] else ".".join(initialism[1])


def for_espeak(text: str, reading: Reading) -> Reading:
    """Mark the letters that a reading spells, or espeak-ng would say "plan uh" and take ETA for a word."""
    spoken = reading.spoken
    if not _LAST_STOP.match(text, reading.end - 1):
        spoken = _DOTTED.sub(r"\1\2", spoken)  # It would end the sentence at "P.M." before a capital.
    spoken = _INITIALISM.sub(_apart, _LETTER_A.sub("A-", spoken))
    return reading._replace(spoken=spoken)
