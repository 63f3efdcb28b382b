"""Normalises a sentence by classifying each token, and then verbalising it.

Every class sees the sentence as it was written, so none can spoil another's input.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from difflib import SequenceMatcher
from itertools import repeat, zip_longest
from operator import call, itemgetter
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


def any_of(symbols: Iterable[str]) -> str:
    """Return a group that matches the longest of the symbols, and never matches if there are none."""
    return f"(?:{'|'.join(map(re.escape, sorted(symbols, key=len, reverse=True))) or '(?!)'})"


def word_class(pattern: str, spoken: str, starts: str) -> TokenClass:
    """Make a class whose every match is read in the same way."""
    return TokenClass(re.compile(pattern), lambda _: spoken, starts)


# A token starts at a run of letters, a run of digits, or any other visible character, such as ² or ½.
_TOKEN = re.compile(r"(?P<a>[^\W\d_¹²³¼-¾⁰-₉⅐-⅞]+)|(?P<digits>\d+)|\S")
_LOOK_BACK = 48
_HAS_MATCHED = itemgetter(1)


def classify(text: str, classes: Sequence[TokenClass]) -> list[Reading]:
    """Give each token to the first class that takes it. A class may take the tokens after it too."""
    readings: list[Reading] = []
    candidates: dict[str, tuple[list[TokenClass], list[Callable[[str, int], re.Match[str] | None]]]] = {}
    position = 0
    while token := _TOKEN.search(text, position):
        start, position = token.span()
        first = text[start]
        kind = "0" if token["digits"] else first if not token["a"] else "A" if first.isupper() else "a"
        if kind not in candidates:
            possible = [each for each in classes if not each.starts or kind in each.starts]
            candidates[kind] = possible, [each.pattern.match for each in possible]
        possible, matchers = candidates[kind]
        # Most patterns fail at once, so they are tried without a round of this loop for each.
        matches = zip(possible, map(call, matchers, repeat(text), repeat(start)), strict=True)
        for token_class, match in filter(_HAS_MATCHED, matches):
            if match and (spoken := token_class.verbalize(match)) is not None:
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
    for reading, following in zip_longest(readings, readings[1:]):
        start, end, spoken = reading
        last = text[start - 1] if start > position else last
        if spoken[:1].isalnum() and (last.isalnum() or last == ")" or (last == "." and start == position)):
            spoken = f" {spoken}"
        next_character = "" if following and following.start == end else text[end : end + 1]
        if (next_character.isalnum() or next_character == "(") and spoken[-1:].isalnum():
            spoken = f"{spoken} "
        padded.append(reading if spoken == reading.spoken else Reading(start, end, spoken))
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
