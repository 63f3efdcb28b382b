"""Finds the words of a text that a stack's lexicon pronounces."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

from omnibus.marks import Pronunciation
from omnibus_services.text.readings import Reading

# Chinese and Japanese have no spaces, so there a word may start and end at any character.
_LETTER = r"[^\W_\u3040-\u30ff\u3400-\u9fff]"
_TOKEN = re.compile(rf"{_LETTER}+|\S")
_INSIDE_A_WORD = re.compile(rf"(?<={_LETTER})(?:{_LETTER}|(?<=n)['’]t\b)")


class Lexicon:
    """An entry is a respelling, or IPA between slashes. One with no capitals matches in any case."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.entries = [_entry(" ".join(word.split()), value.strip()) for word, value in entries.items()]
        self._by_first_token: dict[str, list[Pronunciation]] = defaultdict(list)
        for entry in sorted(self.entries, key=lambda entry: (-len(entry.written), entry.written.islower())):
            self._by_first_token[_TOKEN.findall(entry.written)[0].lower()].append(entry)

    def find(self, text: str, readings: Sequence[Reading]) -> Iterator[tuple[int, Pronunciation]]:
        """Yield each entry with its place: the longest where several start together."""
        position = 0
        for token in _TOKEN.finditer(text) if self.entries else ():
            found = self._entry_at(text, token) if (start := token.start()) >= position else None
            if found and not any(_spoils(reading, start, found.written) for reading in readings):
                yield start, found
                position = start + len(found.written)

    def _entry_at(self, text: str, token: re.Match[str]) -> Pronunciation | None:
        for entry in self._by_first_token.get(token[0].lower(), ()):
            end = token.start() + len(entry.written)
            written = text[token.start() : end]
            if entry.written in (written, written.lower()) and not _INSIDE_A_WORD.match(text, end):
                return Pronunciation(written, entry.kind, entry.value)
        return None


def _spoils(reading: Reading, start: int, written: str) -> bool:
    """An entry may replace a reading, but not cut one, nor lose what one adds: `million dollars`."""
    end = start + len(written)
    if (reading.start, reading.end) == (start, end):
        return f"{written} " in reading.spoken.strip()
    return reading.start < start < reading.end or reading.start < end < reading.end


@runtime_checkable
class ReadsText(Protocol):
    """A service that speaks text is given the stack's lexicon before it serves."""

    def use_lexicon(self, lexicon: Lexicon) -> None: ...


def _entry(word: str, value: str) -> Pronunciation:
    ipa = re.fullmatch("/(.+)/", value)
    return Pronunciation(word, "ipa", ipa[1]) if ipa else Pronunciation(word, "say", value)
