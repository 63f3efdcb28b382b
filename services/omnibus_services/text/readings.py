"""Normalises a sentence by classifying each token, and then verbalising it.

Every class sees the sentence as it was written, so none can spoil another's input.
"""

import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple


class Reading(NamedTuple):
    """Says how the text from `start` to `end` is spoken. A sentence's readings are in order, and disjoint."""

    start: int
    end: int
    spoken: str


class TokenClass(NamedTuple):
    """One kind of token, such as money or a date. `verbalize` returns None if the match is not one."""

    pattern: re.Pattern[str]
    verbalize: Callable[[re.Match[str]], str | None]


# A token starts at a run of letters, a run of digits, or any other visible character.
_TOKEN = re.compile(r"[^\W\d_]+|\d+|\S")


def classify(text: str, classes: Sequence[TokenClass]) -> list[Reading]:
    """Give each token to the first class that takes it. A class may take the tokens after it too."""
    readings, position = [], 0
    while token := _TOKEN.search(text, position):
        position = token.end()
        for pattern, verbalize in classes:
            if (match := pattern.match(text, token.start())) and (spoken := verbalize(match)) is not None:
                readings.append(Reading(*match.span(), spoken))
                position = match.end()
                break
    return readings


def apply_readings(text: str, readings: Sequence[Reading]) -> str:
    parts, position = [], 0
    for start, end, spoken in readings:
        parts += [text[position:start], spoken]
        position = end
    return "".join(parts) + text[position:]


def readings_between(written: str, spoken: str) -> list[Reading]:
    """Find the readings of a normaliser that returns only its result."""
    before, after = _pieces(written), _pieces(spoken)
    starts = [0]
    for piece in before:
        starts.append(starts[-1] + len(piece))
    return [
        Reading(starts[start], starts[end], "".join(after[low:high]))
        for kind, start, end, low, high in SequenceMatcher(None, before, after, False).get_opcodes()
        if kind != "equal"
    ]


def _pieces(text: str) -> list[str]:
    return re.findall(r"(?s)[A-Za-z]+|\d+|.", text)
