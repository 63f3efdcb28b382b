"""Gives a job its request's text. The job yields a `Wait` while more text is on its way."""

from collections.abc import Generator, Sequence

from omnibus.protocol.frames import Input
from omnibus_services.runtime.jobs import YIELD_SLOT, Wait
from omnibus_services.text.stream import TextStream
from omnibus_services.text.words import Word, split_words


class Script(TextStream):
    first_sentence = ""  # This is set when the job takes it.
    words: Sequence[Word] = ()  # These are the words of the latest sentence or segment.

    def next_sentence(self) -> Generator[Wait, Input, str | None]:
        """Return the next sentence, or None at the end. Use it with `yield from` in a job."""
        while not (sentence := self._ready_sentence()):
            if sentence is not None:
                yield YIELD_SLOT
            elif self._next_input:
                self._append((yield Wait(self._next_input)))
            else:
                break
        self.words = split_words(sentence or "")
        self.first_sentence = self.first_sentence or sentence or ""
        return sentence

    def next_segment(self, size: int) -> Generator[Wait, Input, str | None]:
        """Return the next sentence, with those after it that have arrived and fit in `size` bytes."""
        return self._extend_to_segment((yield from self.next_sentence()), size)
