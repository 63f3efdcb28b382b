"""Normalises a sentence by classifying each token, and then verbalising it.

Every class sees the sentence as it was written, so none can spoil another's input.
"""

import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import NamedTuple


class Reading(NamedTuple):
    """Says how the text from `start` to `end` is spoken. A sentence's readings are in order, and disjoint."""

    start: int
    end: int
    spoken: str


class TokenClass(NamedTuple):
    """One kind of token, such as money or a date.

    `verbalize` returns the words for the whole match, readings of its parts, or None if it is not one.
    """

    pattern: re.Pattern[str]
    verbalize: Callable[[re.Match[str]], str | list[Reading] | None]
    # A match begins with one of these, if any are given. 0 is any digit, A any capital, a any other letter.
    starts: str = ""


# A token starts at a run of letters, a run of digits, or any other visible character.
_TOKEN = re.compile(r"(?P<a>[^\W\d_]+)|(?P<digits>\d+)|\S")
_LOOK_BACK = 48


def classify(text: str, classes: Sequence[TokenClass]) -> list[Reading]:
    """Give each token to the first class that takes it. A class may take the tokens after it too."""
    readings: list[Reading] = []
    candidates: dict[str, list[TokenClass]] = {}
    position = 0
    while token := _TOKEN.search(text, position):
        start, position = token.span()
        first = text[start]
        kind = "0" if token["digits"] else first if not token["a"] else "A" if first.isupper() else "a"
        if kind not in candidates:
            candidates[kind] = [each for each in classes if not each.starts or kind in each.starts]
        for pattern, verbalize, _ in candidates[kind]:
            if (match := pattern.match(text, start)) and (spoken := verbalize(match)) is not None:
                position = match.end()
                readings += [Reading(start, position, spoken)] if isinstance(spoken, str) else spoken
                break
    return readings


def parts(match: re.Match[str], **spoken: str | None) -> list[Reading]:
    """Give each named group of the match its own reading. One that is absent, or has None, gets none."""
    found = ((match.span(name), words) for name, words in spoken.items() if words is not None)
    return sorted(Reading(*span, words) for span, words in found if span[0] >= 0)


def before(match: re.Match[str], pattern: re.Pattern[str]) -> re.Match[str] | None:
    """Search the few words before the match. A pattern that ends in `$` must reach the match."""
    start = match.start()
    return pattern.search(match.string, max(start - _LOOK_BACK, 0), start)


def after(match: re.Match[str], pattern: re.Pattern[str]) -> re.Match[str] | None:
    return pattern.match(match.string, match.end())


def pad_readings(text: str, readings: Sequence[Reading]) -> list[Reading]:
    """Put a space wherever a reading's words would run into the next ones, as in `5kg` or `A4`."""
    padded, position, last = [], 0, ""
    for (start, end, spoken), following in zip_longest(readings, readings[1:]):
        last = text[start - 1] if start > position else last
        if spoken[:1].isalnum() and last.isalnum():
            spoken = f" {spoken}"
        if spoken[-1:].isalnum() and text[end : following.start if following else end + 1][:1].isalnum():
            spoken = f"{spoken} "
        padded.append(Reading(start, end, spoken))
        position, last = end, spoken[-1:] or last
    return padded


def apply_readings(text: str, readings: Sequence[Reading]) -> str:
    pieces, position = [], 0
    for start, end, spoken in readings:
        pieces += [text[position:start], spoken]
        position = end
    return "".join(pieces) + text[position:]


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
