"""Finds the words of a text that a stack's lexicon pronounces."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Protocol, runtime_checkable

from omnibus.marks import Pronunciation

# Chinese and Japanese have no spaces, so there a word may start and end at any character.
_LETTER = r"[^\W_\u3040-\u30ff\u3400-\u9fff]"
_TOKEN = re.compile(rf"{_LETTER}+|\S")
_INSIDE_A_WORD = re.compile(rf"(?<={_LETTER}){_LETTER}")


class Lexicon:
    """An entry is a respelling, or IPA between slashes. One with no capitals matches in any case."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.entries = [_entry(" ".join(word.split()), value.strip()) for word, value in entries.items()]
        self._by_first_token: dict[str, list[Pronunciation]] = defaultdict(list)
        for entry in sorted(self.entries, key=lambda entry: (-len(entry.written), entry.written.islower())):
            self._by_first_token[_TOKEN.findall(entry.written)[0].lower()].append(entry)

    def split(self, text: str) -> Iterator[str | Pronunciation]:
        """Yield the text's entries, the longest first where several start together, and the text between."""
        position = 0
        for token in _TOKEN.finditer(text) if self.entries else ():
            if token.start() >= position and (found := self._entry_at(text, token)):
                yield from (text[position : token.start()], found)
                position = token.start() + len(found.written)
        yield text[position:]

    def _entry_at(self, text: str, token: re.Match[str]) -> Pronunciation | None:
        for entry in self._by_first_token.get(token[0].lower(), ()):
            end = token.start() + len(entry.written)
            written = text[token.start() : end]
            if entry.written in (written, written.lower()) and not _INSIDE_A_WORD.match(text, end):
                return Pronunciation(written, entry.kind, entry.value)
        return None


@runtime_checkable
class ReadsText(Protocol):
    """A service that speaks text is given the stack's lexicon before it serves."""

    def use_lexicon(self, lexicon: Lexicon) -> None: ...


def _entry(word: str, value: str) -> Pronunciation:
    ipa = re.fullmatch("/(.+)/", value)
    return Pronunciation(word, "ipa", ipa[1]) if ipa else Pronunciation(word, "say", value)
