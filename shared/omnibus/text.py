"""Splits text into the sentences or clauses that a speech model takes one at a time."""

import re
from collections.abc import Sequence
from typing import Literal

from omnibus.abbreviations import continues_sentence

MAX_SENTENCE_CHARACTERS = 400

_STOPS = "[.!?…។៕။፧।॥؟۔։።]"
# A run of stops is tried only from its start, or a long one would take quadratic time.
_SENTENCE_END = re.compile(
    rf"""{_STOPS}(?<!{_STOPS}{{2}}){_STOPS}*+["'”’»)\]*_`]*+\s++(?=\S)"""
    r"|[。！？](?<![。！？]{2})[。！？]*+[」』”）]*+(?=[^。！？」』”）])"
    r"|\n\s*\n"
    # A line break alone is only wrapping, unless a block of Markdown follows it.
    r"|\n(?=[ \t]*(?:[-*+•]\s|\d{1,3}[.)]\s|#{1,6}\s|\||```|~~~))"
)
# A heading, a table's row and a code fence end with their line.
_LINE_BLOCK = re.compile(r"\s*+(?:#{1,6}[ \t]|\||```|~~~).*+\n")
# A full stop between the syllables of a pronunciation, as in `<going|G OW1 . IH0 NG>`, ends no sentence.
_IN_PRONUNCIATION = re.compile(r"<[^<>|]++\|[^<>|]*+(?<= )$")
_CLAUSE_END = re.compile(r"(?:(?<!\d)[,،]|[;:؛])\s|(?<=\d)[,،]\s(?=\D)|[，、；：]")
_CLAUSE_MARKS = frozenset(
    ",;:—，、；：،؛។။።।"
)  # The last four marks end a sentence only when a space follows.


class TextSplitter:
    """Splits streamed text. A piece is returned once the text after it confirms where it ends."""

    def __init__(self, granularity: Literal["none", "sentence", "clause"] = "sentence") -> None:
        self.text = ""
        self.complete = False  # The caller sets this when no more text will be added.
        self.granularity = granularity
        self._position = 0
        self._scanned = 0  # No sentence ends between the position and here.

    def add(self, text: str) -> None:
        self.text += text

    def take(self) -> str | None:
        """Return the next piece, or None if it is unfinished or the complete text is used up."""
        while self._position < len(self.text) and (end := self._piece_end()) is not None:
            piece, self._position = self.text[self._position : end].strip(), end
            self._scanned = end
            if piece:
                return piece
        return None

    def _piece_end(self) -> int | None:
        text, start, stop = self.text, self._position, self._position + MAX_SENTENCE_CHARACTERS
        if self.granularity != "none":
            end = self._sentence_end(stop)
            if self.granularity == "clause" and (clause := _CLAUSE_END.search(text, start, end or stop)):
                return clause.end()
            if end or len(text) > stop:
                return end or start + find_break(text[start:stop])
        return len(text) if self.complete else None

    def _sentence_end(self, stop: int) -> int | None:
        """Return the end of the next sentence, if it lies before `stop` and the text after it confirms it."""
        line = _LINE_BLOCK.match(self.text, self._position, stop)
        for match in _SENTENCE_END.finditer(self.text, self._scanned, line.end() if line else stop):
            if (continues := self._continues(match, stop)) is None:
                return None
            if not continues:
                return match.end()
            self._scanned = match.end()
        return line.end() if line else None

    def _continues(self, end: re.Match[str], stop: int) -> bool | None:
        """Return whether the sentence goes on after what looks like its `end`, or None if not yet known."""
        if end[0][0] != "." or end[0].count("\n") >= 2:
            return False
        text, start = self.text, self._position
        if _IN_PRONUNCIATION.search(text, start, end.start()):
            return True
        complete = self.complete or len(text) > stop
        return continues_sentence(text, start, end.start(), text[end.end() : stop], complete)


def find_break(symbols: Sequence[str]) -> int:
    """Return where to cut an overlong run of letters or phonemes: after a clause, or else a word."""
    second_half = range(len(symbols), max(len(symbols) // 2, 1), -1)
    spaces = [end for end in second_half if symbols[end - 1].isspace()]
    clauses = [end for end in spaces if symbols[end - 2] in _CLAUSE_MARKS]
    marks = [end for end in second_half if symbols[end - 1] in _CLAUSE_MARKS]
    return (clauses or spaces or marks or [len(symbols)])[0]
