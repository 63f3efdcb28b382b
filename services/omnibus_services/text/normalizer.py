"""Turns the items of a phrase into words, by the readings, the lexicon and the marks."""

from dataclasses import dataclass, field

from omnibus.marks import Pronunciation
from omnibus_services.text.lexicon import Lexicon
from omnibus_services.text.phrases import Tag
from omnibus_services.text.readings import Reading, apply_readings
from omnibus_services.text.say_as import say_as
from omnibus_services.text.spellers import Speller
from omnibus_services.text.words import Word, split_words

_CONTEXT_CHARACTERS = 60


@dataclass
class Normalizer:
    spell: Speller
    language: str | None  # Without this there are no readings.
    lexicon: Lexicon = field(default_factory=lambda: Lexicon({}))
    context: str = ""  # This is the end of what the sentence said before a mark or a tag.

    def words(self, item: str | Tag | Pronunciation) -> list[Word]:
        if isinstance(item, Tag):
            return [Word(" " * (item.text != item.text.strip()), item.text)]
        if isinstance(item, str):
            return self._normalize(item)
        texts = {"ipa": item.written, "say": item.value}
        text = " ".join(
            (texts.get(item.kind) or say_as(item.written, item.value, self.language or "und")).split()
        )
        spoken = apply_readings(text, self._readings(text)).strip()
        return [Word(item.written, spoken, item.value if item.kind == "ipa" else None)]

    def _normalize(self, text: str) -> list[Word]:
        """The readings come first, so that a word of the lexicon cannot spoil an amount or an address."""
        core, space = text.strip(), [Word(" ", " ")]
        readings, words, position = self._readings_in_context(core), space * text.startswith(" "), 0
        for start, entry in (*self.lexicon.find(core, readings), (len(core), None)):
            between = _within(readings, position, start)
            words += split_words(core[position:start], between) + (self.words(entry) if entry else [])
            position = start + len(entry.written if entry else "")
        return words + space * text.endswith(" ")

    def _readings_in_context(self, text: str) -> list[Reading]:
        """In `Your PIN is [pause:1s] 1984`, the words before the mark say how to read the number."""
        if not text:
            return []
        context, whole = self.context, self.context + text
        self.context = f"{whole[-_CONTEXT_CHARACTERS:]} "
        readings, start = self._readings(whole), len(context)
        if any(low < start <= high for low, high, _ in readings):
            return self._readings(text)
        return _within(readings, start, len(whole))

    def _readings(self, text: str) -> list[Reading]:
        return self.spell(text, self.language) if self.language and text else []


def _within(readings: list[Reading], start: int, end: int) -> list[Reading]:
    """Return the readings that lie in a part of their text, with their places counted from its start."""
    return [
        Reading(low - start, high - start, spoken)
        for low, high, spoken in readings
        if start <= low and high <= end
    ]
