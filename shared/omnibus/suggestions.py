"""Finds the name that a user may have meant."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from rapidfuzz.distance import OSA

_MIN_LETTERS = 4  # Shorter words, such as the `de` and `en` of two languages, are all alike.


def closest_name(name: str, names: Iterable[str], cutoff: float = 0.75) -> str | None:
    """Return the most similar of `names`, or else the first that starts so. Case and owner do not count."""
    by_key: dict[str, str] = {}
    for each in names:
        by_key.setdefault(_without_owner(each), each)
    key = _without_owner(name)
    matches = get_close_matches(key, by_key, n=1, cutoff=cutoff)
    matches += [each for each in by_key if len(key) >= _MIN_LETTERS and each.startswith(key)]
    return by_key[matches[0]] if matches else None


def did_you_mean(name: str | None) -> str:
    """Return a sentence to append to an error, or nothing."""
    return f" Did you mean {name!r}?" if name else ""


def is_typo(name: str, meant: str) -> bool:
    """Return whether one letter of a word is wrong, missing, extra or swapped.

    Another number, a further word or another short word more likely names a sibling, as in `reader-2`.
    """
    words, meant_words = (re.findall(r"[^\W\d_]+|\d+", text.lower()) for text in (name, meant))
    if len(words) != len(meant_words):
        return False
    match [pair for pair in zip(words, meant_words, strict=True) if pair[0] != pair[1]]:
        case [(word, meant_word)]:
            return word.isalpha() and len(meant_word) >= _MIN_LETTERS and OSA.distance(word, meant_word) == 1
    return False


def _without_owner(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()
