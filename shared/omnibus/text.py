"""Splits text into the sentences or clauses that a speech model takes one at a time."""

import re
from collections.abc import Sequence
from typing import Literal

MAX_SENTENCE_CHARACTERS = 400

_SENTENCE_END = re.compile(
    r"""[.!?…។៕။፧।॥؟۔։።]+["'”’»)\]*_`]*\s+(?=\S)"""
    r"|[。！？]+[」』”）]*(?=[^。！？」』”）])"
    r"|\n\s*\n"
    # A line break alone is only wrapping, unless a block of Markdown follows it.
    r"|\n(?=[ \t]*(?:[-*+•]\s|\d{1,3}[.)]\s|#{1,6}\s|\||```|~~~))"
)
# A heading, a table's row and a code fence end with their line.
_LINE_BLOCK = re.compile(r"\s*(?:#{1,6}[ \t]|\||```|~~~).*\n")
# A full stop after one of these, an initial or a list number does not end a sentence.
_ABBREVIATION = re.compile(r"\b(?:Mr|Mrs|Ms|Dr|DR|Prof|Gen|Sen|Rev|St|Mt|vs|e\.g|i\.e|[A-HJ-Z])$")
_LIST_NUMBER = re.compile(r"\s*\d{1,3}")
_BEFORE_A_NUMBER = re.compile(
    r"\b(?:No|[Aa]pprox|Fig|[Vv]ol|pp|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)$"
)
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

    def add(self, text: str) -> None:
        self.text += text

    def take(self) -> str | None:
        """Return the next piece, or None if it is unfinished or the complete text is used up."""
        while self._position < len(self.text) and (end := self._piece_end()) is not None:
            piece, self._position = self.text[self._position : end].strip(), end
            if piece:
                return piece
        return None

    def _piece_end(self) -> int | None:
        text, start, stop = self.text, self._position, self._position + MAX_SENTENCE_CHARACTERS
        if self.granularity != "none":
            end = _sentence_end(text, start, stop)
            if self.granularity == "clause" and (clause := _CLAUSE_END.search(text, start, end or stop)):
                return clause.end()
            if end or len(text) > stop:
                return end or start + find_break(text[start:stop])
        return len(text) if self.complete else None


def _sentence_end(text: str, start: int, stop: int) -> int | None:
    """Return the end of the first sentence in `text[start:stop]`, if the text after it confirms one."""
    line = _LINE_BLOCK.match(text, start, stop)
    for match in _SENTENCE_END.finditer(text, start, line.end() if line else stop):
        continues = (
            match[0][0] == "."
            and match[0].count("\n") < 2
            and (
                text[match.end()].islower()
                or _ABBREVIATION.search(text, start, match.start())
                or _LIST_NUMBER.fullmatch(text, start, match.start())
                or (not text[match.end()].isalpha() and _BEFORE_A_NUMBER.search(text, start, match.start()))
            )
        )
        if not continues:
            return match.end()
    return line.end() if line else None


def find_break(symbols: Sequence[str]) -> int:
    """Return where to cut an overlong run of letters or phonemes: after a clause, or else a word."""
    second_half = range(len(symbols), max(len(symbols) // 2, 1), -1)
    spaces = [end for end in second_half if symbols[end - 1].isspace()]
    clauses = [end for end in spaces if symbols[end - 2] in _CLAUSE_MARKS]
    marks = [end for end in second_half if symbols[end - 1] in _CLAUSE_MARKS]
    return (clauses or spaces or marks or [len(symbols)])[0]
