"""Splits text into the sentences or clauses that a speech model takes one at a time."""

import re
from collections.abc import Sequence
from typing import Literal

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
# A full stop after one of these, an initial or a list number does not end a sentence.
_ABBREVIATION = re.compile(r"\b(?:Mr|Mrs|Ms|Dr|DR|Prof|Gen|Sen|Rev|St|Mt|vs|e\.g|i\.e|[A-HJ-Z])$")
# Nor does one between the syllables of a pronunciation, as in `<going|G OW1 . IH0 NG>`.
_IN_PRONUNCIATION = re.compile(r"<[^<>|]++\|[^<>|]*+(?<= )$")
_LIST_NUMBER = re.compile(r"\s*\d{1,3}")
_BEFORE_A_NUMBER = re.compile(
    r"\b(?:No|[Aa]pprox|Fig|[Vv]ol|pp|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)$"
)
_LONGEST_ABBREVIATION = len("approx")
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
            if not _continues(self.text, self._position, match):
                return match.end()
            self._scanned = match.end()
        return line.end() if line else None


def _continues(text: str, start: int, end: re.Match[str]) -> bool:
    """Return whether the sentence that begins at `start` goes on after what looks like its `end`."""
    if end[0][0] != "." or end[0].count("\n") >= 2:
        return False
    following, last_word = text[end.end()], max(start, end.start() - _LONGEST_ABBREVIATION)
    return bool(
        following.islower()
        or _ABBREVIATION.search(text, last_word, end.start())
        or _IN_PRONUNCIATION.search(text, start, end.start())
        or _LIST_NUMBER.fullmatch(text, start, end.start())
        or (not following.isalpha() and _BEFORE_A_NUMBER.search(text, last_word, end.start()))
    )


def find_break(symbols: Sequence[str]) -> int:
    """Return where to cut an overlong run of letters or phonemes: after a clause, or else a word."""
    second_half = range(len(symbols), max(len(symbols) // 2, 1), -1)
    spaces = [end for end in second_half if symbols[end - 1].isspace()]
    clauses = [end for end in spaces if symbols[end - 2] in _CLAUSE_MARKS]
    marks = [end for end in second_half if symbols[end - 1] in _CLAUSE_MARKS]
    return (clauses or spaces or marks or [len(symbols)])[0]
