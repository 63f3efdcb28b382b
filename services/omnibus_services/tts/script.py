"""A request's text, handed to its job a sentence at a time, also while it is still being written."""

import re
import unicodedata
from collections.abc import Generator
from typing import cast

from omnibus.errors import invalid_field
from omnibus.protocol.frames import Input
from omnibus.protocol.requests.speech import MAX_INPUT_CHARACTERS
from omnibus.text import Splitter
from omnibus_services.runtime.jobs import Wait
from omnibus_services.runtime.service import NextInput
from omnibus_services.text.markdown import without_markdown
from omnibus_services.text.normalize_en import read_aloud

SEGMENT_BYTES = 300  # of UTF-8, which is about 20 s of speech in any script
NO_TAGS = "(?!)"
# Phonemizers written in C take these for commands, or for the end of the text. A terminal's colours go too.
_CONTROL_CHARACTERS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f]")


class Script:
    def __init__(
        self, text: str, next_input: NextInput | None = None, language: str | None = None, tags: str = NO_TAGS
    ) -> None:
        """Without a language, the text is left as it is written. So is what matches `tags`."""
        self._language = language
        self._tags = re.compile(rf"(\s*(?:{tags})\s*)")
        self._next_input = next_input
        self._splitter = Splitter()
        self._put_back: str | None = None
        self._append(Input(text=text, last=next_input is None))

    def next_sentence(self) -> Generator[Wait, Input, str | None]:
        """For `yield from` in a job. Skips what has nothing to pronounce; None at the end."""
        while not (sentence := self._ready_sentence()) and self._next_input and not self._splitter.complete:
            self._append((yield Wait(self._next_input)))
        return sentence

    def next_passage(self, size: int) -> Generator[Wait, Input, str | None]:
        """The next sentence, and those after it that are already here and fit `size` bytes with it."""
        passage = yield from self.next_sentence()
        while passage and (sentence := self._ready_sentence()):
            if len((longer := joined(passage, sentence)).encode()) > size:
                self._put_back = sentence
                break
            passage = longer
        return passage

    async def passage(self, size: int) -> str | None:
        """The same outside a job."""
        steps = self.next_passage(size)
        try:
            wait = next(steps)
            while True:
                wait = steps.send(await wait.on())
        except StopIteration as end:
            return cast("str | None", end.value)

    def _ready_sentence(self) -> str | None:
        spoken, self._put_back = self._put_back, None
        while not spoken and (sentence := self._splitter.take()):
            spoken = self._as_spoken(sentence)
            spoken = spoken if any(map(str.isalnum, spoken)) else None
        return spoken

    def _as_spoken(self, sentence: str) -> str:
        pieces = self._tags.split(sentence)
        pieces[::2] = map(self._in_words, pieces[::2])
        return " ".join("".join(pieces).split())

    def _in_words(self, sentence: str) -> str:
        if self._language:
            sentence = without_markdown(sentence.replace("\0", " "))
        sentence = " ".join(_CONTROL_CHARACTERS.sub(" ", sentence).split())
        return read_aloud(sentence) if self._language == "en" else sentence

    def _append(self, more: Input) -> None:
        if more.codes is not None:
            raise invalid_field("codes", "Speech takes its input as `text`.")
        self._splitter.add(more.text or "")
        self._splitter.complete = more.last
        if len(self._splitter.text) > MAX_INPUT_CHARACTERS:
            raise invalid_field(
                "input", f"The text may have at most {MAX_INPUT_CHARACTERS} characters in all."
            )


def joined(first: str, second: str) -> str:
    """Chinese and Japanese have no space between their sentences."""
    spaced = first and unicodedata.east_asian_width(first[-1]) not in ("W", "F")
    return f"{first} {second}" if spaced else first + second
