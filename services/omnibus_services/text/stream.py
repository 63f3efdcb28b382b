"""Splits and normalises a request's text into sentences, also while the text is still being written."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator

from omnibus.errors import invalid_field
from omnibus.marks import MARK, Pause, Style, check_total_pause
from omnibus.protocol.frames import Input
from omnibus.protocol.requests.speech import MAX_INPUT_CHARACTERS
from omnibus.text import MAX_SENTENCE_CHARACTERS, TextSplitter
from omnibus_services.runtime.service import NextInput, check_input_kind
from omnibus_services.text.normalizer import Normalizer
from omnibus_services.text.phrases import NO_TAGS, Phrase, PhraseParser
from omnibus_services.text.spellers import Speller, spell_by_language
from omnibus_services.text.words import Word, as_sentence, cut_words, spoken_text

SEGMENT_BYTES = 300  # This much UTF-8 is about 20 s of speech in any script.
_MAX_SKIPPED_AT_ONCE = 32


class TextStream:
    def __init__(
        self,
        text: str,
        next_input: NextInput | None = None,
        language: str | None = None,
        tags: str = NO_TAGS,
        spell: Speller = spell_by_language,
        max_sentence_bytes: int | None = None,
        *,
        marks: bool = True,
        voice_marks: bool = False,
        ssml: bool = False,
    ) -> None:
        """Text is normalised only if a language is given, and matches of `tags` are never changed."""
        self.normalizer = Normalizer(spell, language)
        self.style = Style()  # This is the style of the sentence that comes next.
        self._parser = PhraseParser(tags, bool(language), marks, Style() if voice_marks else None)
        self._next_input = next_input
        self._splitter = TextSplitter(ssml=ssml)
        self._max_sentence_bytes = max_sentence_bytes
        self._characters = 0
        # A phrase is normalised only when it is next, since a mark before it may change the language.
        self._parts: deque[Phrase | Pause | Style] = deque()
        self._ready: deque[list[Word]] = deque()
        self._paused: float | None = None  # These are the seconds since the last sentence, if there was one.
        self._total_paused = 0.0
        is_short = next_input is None and len(text) < 2 * MAX_SENTENCE_CHARACTERS
        self._is_only_a_break = is_short and not any(map(str.isalnum, MARK.sub("", text)))
        self._append(Input(text=text, last=next_input is None))

    @property
    def marked_text(self) -> str:
        """Return the text that has arrived, with any SSML turned into marks."""
        return self._splitter.text

    async def parts(self, size: int) -> AsyncIterator[tuple[Style, list[Word] | Pause]]:
        """Yield each pause, and each sentence with the later ones that are there and fit in `size` bytes."""
        while await self.wait_for_part():
            style = self.style
            if part := self._take_part(size):
                yield style, part
            await asyncio.sleep(0)

    async def wait_for_part(self) -> bool:
        """Wait until a pause or a phrase is next, and `style` is its style. Return False at the end."""
        while not (found := self._find_part()):
            if found is not None:
                await asyncio.sleep(0)
            elif self._next_input:
                self._append(await self._next_input())
            else:
                return False
        return True

    def _find_part(self) -> bool | None:
        """Parse until a pause or a phrase is next. Return None if the text that has arrived has none.

        After many sentences with neither this returns False, so that the caller can let other work run.
        """
        for _ in range(_MAX_SKIPPED_AT_ONCE):
            while not self._ready and self._parts and isinstance(style := self._parts[0], Style):
                self.style = style
                self._parts.popleft()
            if self._ready or self._parts:
                return True
            if not (sentence := self._splitter.take()):
                return None
            self.normalizer.context = ""
            self._parts.extend(self._parser.parse(sentence))
        return False

    @property
    def _is_pause_next(self) -> bool:
        return not self._ready and isinstance(self._parts[0], Pause)

    def _take_part(self, size: int) -> list[Word] | Pause | None:
        """Take the part that has been found. One with nothing to pronounce, or no length, gives None."""
        if not self._ready and isinstance(pause := self._parts[0], Pause):
            self._parts.popleft()
            return self._count_pause(pause)
        segment: list[Word] = []
        style, length = self.style, 0
        for _ in range(size + 1):  # Each round takes a sentence, or a phrase with nothing to pronounce.
            if not self._ready:
                if not self._find_part() or self.style != style or self._is_pause_next:
                    break
                self._ready.extend(self._sentences(self._parts.popleft()))  # type: ignore[arg-type]
            if self._ready:
                if segment and length + len(spoken_text(self._ready[0]).encode()) > size:
                    break
                length += sum(len(word.spoken.encode()) for word in self._ready[0])
                segment += self._ready.popleft()
                self._paused = 0
            elif not segment:
                break
        return segment or None

    def _count_pause(self, pause: Pause) -> Pause | None:
        seconds = pause.seconds
        if not pause.is_exact:
            # A text does not open with a break. But a caller that splits a text may send one on its own.
            if self._paused is None and not self._is_only_a_break:
                return None
            seconds = max(seconds - (self._paused or 0), 0)
        else:
            self._total_paused += seconds
            check_total_pause(self._total_paused)
        self._paused = (self._paused or 0) + seconds
        return Pause(seconds, pause.is_exact) if seconds else None

    def _sentences(self, phrase: Phrase) -> Iterator[list[Word]]:
        """Normalise a phrase. One that is too long for the model is cut after a clause, or else a word."""
        words = as_sentence([word for item in phrase for word in self.normalizer.words(item)])
        for sentence in cut_words(words, self._max_sentence_bytes) if self._max_sentence_bytes else [words]:
            if any(word.ipa or any(map(str.isalnum, word.spoken)) for word in sentence):
                yield sentence

    def _append(self, more: Input) -> None:
        check_input_kind(more, "text")
        self._characters += len(more.text or "")
        if self._characters > MAX_INPUT_CHARACTERS:
            raise invalid_field(
                "input", f"The text may have at most {MAX_INPUT_CHARACTERS} characters in all."
            )
        self._splitter.complete = more.last
        self._splitter.add(more.text or "")
        if more.last:
            self._next_input = None
