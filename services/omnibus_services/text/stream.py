"""Splits and normalises a request's text into sentences, also while the text is still being written."""

import asyncio
import re
import unicodedata
from collections import deque
from collections.abc import Iterator

from omnibus.errors import invalid_field
from omnibus.protocol.frames import Input
from omnibus.protocol.requests.speech import MAX_INPUT_CHARACTERS
from omnibus.text import TextSplitter, find_break
from omnibus_services.runtime.service import NextInput
from omnibus_services.text.markdown import strip_markdown
from omnibus_services.text.readings import apply_readings
from omnibus_services.text.spellers import Speller, spell_by_language

SEGMENT_BYTES = 300  # This much UTF-8 is about 20 s of speech in any script.
NO_TAGS = "(?!)"
_MAX_SKIPPED_AT_ONCE = 32
# Phonemizers written in C read these as commands, or as the end of the text. ANSI colour codes match too.
_CONTROL_CHARACTERS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f]")


class TextStream:
    def __init__(
        self,
        text: str,
        next_input: NextInput | None = None,
        language: str | None = None,
        tags: str = NO_TAGS,
        spell: Speller = spell_by_language,
        max_sentence_bytes: int | None = None,
    ) -> None:
        """Text is normalised only if a language is given, and matches of `tags` are never changed."""
        self._language, self._spell = language, spell
        self._tags = re.compile(rf"(\s*+(?:{tags})\s*)")
        self._next_input = next_input
        self._splitter = TextSplitter()
        self._max_sentence_bytes = max_sentence_bytes
        self._ready: deque[str] = deque()
        self._append(Input(text=text, last=next_input is None))

    async def read_segment(self, size: int) -> str | None:
        """Wait for a sentence, and add those after it that fit in `size` bytes. None marks the end."""
        while not (sentence := self._ready_sentence()):
            if sentence is not None:
                await asyncio.sleep(0)
            elif self._next_input:
                self._append(await self._next_input())
            else:
                break
        return self._extend_to_segment(sentence, size)

    def _extend_to_segment(self, segment: str | None, size: int) -> str | None:
        while segment and (sentence := self._ready_sentence()):
            if len((longer := join_sentences(segment, sentence)).encode()) > size:
                self._ready.appendleft(sentence)
                break
            segment = longer
        return segment

    def _ready_sentence(self) -> str | None:
        """Take the next complete sentence that has something to pronounce, or None if there is none yet.

        After many with nothing to pronounce this returns "", so that the caller can let other work run.
        """
        for _ in range(_MAX_SKIPPED_AT_ONCE):
            if self._ready:
                return self._ready.popleft()
            if not (sentence := self._splitter.take()):
                return None
            if _has_words(sentence):
                self._ready.extend(filter(_has_words, self._cut(self._normalize_around_tags(sentence))))
        return ""

    def _cut(self, sentence: str) -> Iterator[str]:
        """Cut a sentence that is too long for the model after a clause, or else after a word."""
        while self._max_sentence_bytes and len(encoded := sentence.encode()) > self._max_sentence_bytes:
            cut = find_break(encoded[: self._max_sentence_bytes].decode(errors="ignore"))
            yield sentence[:cut].strip()
            sentence = sentence[cut:].strip()
        yield sentence

    def _normalize_around_tags(self, sentence: str) -> str:
        pieces = self._tags.split(sentence)
        pieces[::2] = map(self._normalize, pieces[::2])
        return " ".join("".join(pieces).split())

    def _normalize(self, sentence: str) -> str:
        if self._language:
            sentence = strip_markdown(sentence.replace("\0", " "))
        sentence = " ".join(_CONTROL_CHARACTERS.sub(" ", sentence).split())
        return apply_readings(sentence, self._spell(sentence, self._language) if self._language else [])

    def _append(self, more: Input) -> None:
        if more.codes is not None:
            raise invalid_field("codes", "Speech takes its input as `text`.")
        self._splitter.add(more.text or "")
        self._splitter.complete = more.last
        if more.last:
            self._next_input = None
        if len(self._splitter.text) > MAX_INPUT_CHARACTERS:
            raise invalid_field(
                "input", f"The text may have at most {MAX_INPUT_CHARACTERS} characters in all."
            )


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def join_sentences(first: str, second: str) -> str:
    """Chinese and Japanese have no space between their sentences."""
    spaced = first and unicodedata.east_asian_width(first[-1]) not in ("W", "F")
    return f"{first} {second}" if spaced else first + second
