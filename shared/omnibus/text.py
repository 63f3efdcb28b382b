"""Splits text into the sentences or clauses that a speech model takes one at a time."""

import re
from collections.abc import Sequence
from typing import Literal

from omnibus.abbreviations import continues_sentence
from omnibus.marks import END_OF_SENTENCE, open_mark
from omnibus.ssml import SsmlReader

MAX_SENTENCE_CHARACTERS = 400
SPOKEN_BYTES_PER_SECOND = 15  # Speech covers about this much UTF-8 in any script.

_STOPS = "[.!?…។៕။፧।॥؟۔։።]"
# A run of stops is tried only from its start, or a long one would take quadratic time.
_SENTENCE_END = re.compile(
    rf"""{_STOPS}(?<!{_STOPS}{{2}}){_STOPS}*+["'”’»)\]*_`]*+\s++(?=[^\s=])"""
    r"|[。！？](?<![。！？]{2})[。！？]*+[」』”）]*+\s*+(?=\S)"
    rf"|\n\s*\n|{END_OF_SENTENCE}"
    # A line break alone is only wrapping, unless a block of Markdown follows it.
    r"|\n(?=[ \t]*(?:[-*+•]\s|\d{1,3}[.)]\s|#{1,6}\s|\||```|~~~))"
)
# A table's row and a code fence end with their line. So does a heading, which is never split before that.
_LINE_BLOCK = re.compile(
    rf"\s*+(?:(?:\||```|~~~).*+\n|(?P<heading>#{{1,6}}[ \t])[^\n{END_OF_SENTENCE}]*+(?P<end>(?s:.))?)"
)
# A full stop between the syllables of a pronunciation, as in `<going|G OW1 . IH0 NG>`, ends no sentence.
_IN_PRONUNCIATION = re.compile(r"<[^<>|]++\|[^<>|]*+(?<= )$")
_CLAUSE_END = re.compile(r"(?:(?<!\d)[,،]|[;:؛])\s|(?<=\d)[,،]\s(?=\D)|[，、；：]")
_CLAUSE_MARKS = frozenset(
    ",;:—，、；：،؛។။።।"
)  # The last four marks end a sentence only when a space follows.


class TextSplitter:
    """Splits streamed text. A piece is returned once the text after it confirms where it ends."""

    def __init__(
        self, granularity: Literal["none", "sentence", "clause"] = "sentence", ssml: bool = False
    ) -> None:
        self.text = ""
        self.complete = False  # The caller sets this when no more text will be added.
        self.granularity = granularity
        self._ssml = SsmlReader() if ssml else None
        self._position = 0
        self._scanned = 0  # No sentence ends between the position and here.
        self._clauses_scanned = 0

    def add(self, text: str) -> None:
        """Add text. SSML is turned into marks, and is refused here or in `take` if it is not valid."""
        if reader := self._ssml:
            self._ssml = None if self.complete else reader
            text = reader.translate(text, self.complete)
        self.text += text

    def take(self) -> str | None:
        """Return the next piece, or None if it is unfinished or the complete text is used up.

        A piece has no space around it, but for a blank line after one that ends a paragraph or is a heading.
        """
        if self._ssml and self.complete:
            self.add("")
        while self._position < len(self.text) and (end := self._piece_end()) is not None:
            written, self._position = self.text[self._position : end], end
            self._scanned = self._clauses_scanned = end
            if piece := written.strip():
                line_breaks = written.rpartition(piece[-1])[2].count("\n")
                return piece + "\n\n" * (line_breaks > 1 or (line_breaks == 1 and piece[0] == "#"))
        return None

    def _piece_end(self) -> int | None:
        text, start, stop = self.text, self._position, self._position + MAX_SENTENCE_CHARACTERS
        if self.granularity != "none":
            if (line := _LINE_BLOCK.match(text, start, stop)) and line["heading"]:
                end = line.end() if line["end"] else None
            else:
                end = self._sentence_end(line.end() if line else stop) or (line and line.end())
                while self.granularity == "clause" and (
                    clause := _CLAUSE_END.search(text, self._clauses_scanned, end or stop)
                ):
                    self._clauses_scanned = clause.end()
                    if open_mark(text, start, clause.end()) is None:
                        return clause.end()
            if end:
                return end
            if len(text) > stop:
                end = start + find_break(text[start:stop])
                return mark if (mark := open_mark(text, start, end)) and mark > start else end
        return len(text) if self.complete else None

    def _sentence_end(self, stop: int) -> int | None:
        """Return the end of the next sentence, if it lies before `stop` and the text after it confirms it."""
        for match in _SENTENCE_END.finditer(self.text, self._scanned, stop):
            if (continues := self._continues(match, stop)) is None:
                return None
            if not continues:
                return match.end()
            self._scanned = match.end()
        return None

    def _continues(self, end: re.Match[str], stop: int) -> bool | None:
        """Return whether the sentence goes on after what looks like its `end`, or None if not yet known."""
        text, start = self.text, self._position
        if END_OF_SENTENCE in end[0] or end[0].count("\n") >= 2:
            return False
        continues: bool | None = False
        if end[0][0] == ".":
            complete = self.complete or len(text) > stop
            continues = bool(_IN_PRONUNCIATION.search(text, start, end.start())) or continues_sentence(
                text, start, end.start(), text[end.end() : stop], complete
            )
        return open_mark(text, start, end.end()) is not None if continues is False else continues


def find_break(symbols: Sequence[str]) -> int:
    """Return where to cut an overlong run of letters or phonemes: after a clause, or else a word."""
    second_half = range(len(symbols), max(len(symbols) // 2, 1), -1)
    spaces = [end for end in second_half if symbols[end - 1].isspace()]
    clauses = [end for end in spaces if symbols[end - 2] in _CLAUSE_MARKS]
    marks = [end for end in second_half if symbols[end - 1] in _CLAUSE_MARKS]
    return (clauses or spaces or marks or [len(symbols)])[0]
