"""Finds the words of a spoken answer that had been played by a given time."""

from bisect import bisect_right
from typing import Any

import regex

from omnibus.text import SPOKEN_BYTES_PER_SECOND

# These scripts put no space between words, so each character counts as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"\s*+(?:[{_UNSPACED}]\p{{P}}*+|[^\s{_UNSPACED}]++)")


def split_words(text: str) -> list[str]:
    """Return the words, each with the space before it."""
    return list(_WORD.findall(text.rstrip()))


class SpokenText:
    def __init__(self, speed: float) -> None:
        self.text = ""
        self.seconds = 0.0  # This much audio has been sent.
        self.is_complete = False  # That audio holds all of the text.
        self.stopped_at = float("inf")  # Its playback was stopped after this many seconds.
        self._speed = speed
        self._times: list[float] = []  # A word counts as heard from its middle.
        self._ends = [0]  # This much of the text lies within the first 0, 1, 2 and more timed words.

    def add_word_times(self, words: list[dict[str, Any]]) -> None:
        for word in words:
            if (start := self.text.find(word["word"], self._ends[-1])) >= 0:
                self._times.append((word["start"] + word["end"]) / 2)
                self._ends.append(start + len(word["word"]))

    @property
    def heard(self) -> str:
        """Return the text of the audio that was played. Without word times, assume an even pace."""
        if self.is_complete and self.stopped_at >= self.seconds:
            return self.text
        seconds = min(self.stopped_at, self.seconds)
        if self._times:
            return self.text[: self._ends[bisect_right(self._times, seconds)]]
        pace = (
            len(self.text.encode()) / self.seconds
            if self.is_complete
            else SPOKEN_BYTES_PER_SECOND * self._speed
        )
        heard, bytes_left = [], seconds * pace
        for word in split_words(self.text):
            if bytes_left < (size := len(word.encode())) / 2:
                break
            heard.append(word)
            bytes_left -= size
        return "".join(heard)
