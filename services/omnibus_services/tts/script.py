"""A request's text, handed to its job a sentence at a time, also while it is still being written."""

import re
from collections.abc import Generator

from omnibus.errors import OmnibusError
from omnibus.frames import Input
from omnibus.requests import MAX_INPUT_CHARACTERS
from omnibus.text import best_break, sentence_end
from omnibus_services.runtime.jobs import Wait
from omnibus_services.runtime.service import NextInput

MAX_SENTENCE_CHARACTERS = 400

# Phonemizers written in C take these for commands, or for the end of the text.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Script:
    def __init__(self, text: str, next_input: NextInput | None = None) -> None:
        self._text = text
        self._position = 0
        self._next_input = next_input  # None once the text is complete

    def next_sentence(self) -> Generator[Wait, Input, str | None]:
        """For `yield from` in a job. Skips what has nothing to pronounce; None at the end."""
        while self._next_input or self._position < len(self._text):
            if (end := self._sentence_end()) is not None:
                sentence, self._position = self._text[self._position : end], end
                if any(map(str.isalnum, sentence)):
                    return " ".join(_CONTROL_CHARACTERS.sub(" ", sentence).split())
            elif self._next_input:
                self._append((yield Wait(self._next_input)))
        return None

    def _sentence_end(self) -> int | None:
        start, stop = self._position, self._position + MAX_SENTENCE_CHARACTERS
        if (end := sentence_end(self._text, start, stop)) is not None:
            return end
        if len(self._text) > stop:
            return start + best_break(self._text[start:stop])
        return None if self._next_input else len(self._text)

    def _append(self, more: Input) -> None:
        if more.codes is not None:
            raise OmnibusError("invalid_request", "codes: Speech takes its input as `text`.", "codes")
        self._text += more.text or ""
        if len(self._text) > MAX_INPUT_CHARACTERS:
            message = f"input: The text may have at most {MAX_INPUT_CHARACTERS} characters in all."
            raise OmnibusError("invalid_request", message, "input")
        if more.last:
            self._next_input = None
