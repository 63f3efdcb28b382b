"""Pairs each word of a sentence as it is written with how it is spoken, and reports when it is spoken."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from omnibus.protocol.frames import Text
from omnibus.text import find_break
from omnibus_services.text.readings import Reading, apply_readings

Span = tuple[float, float]  # These are a start and an end, in seconds.

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD_START = re.compile(rf"(?<=[\s{_UNSPACED}])\S|[{_UNSPACED}]")
_JOINED = re.compile(rf"[^\s{_UNSPACED}]{{2}}")


class Word(NamedTuple):
    """Both forms include their punctuation and the space after them, so joining them gives the sentence."""

    written: str  # This is blank for a tag that steers the model.
    spoken: str
    ipa: str | None = None  # A word that has this has no punctuation or space: those are words of their own.


def split_words(text: str, readings: Sequence[Reading] = ()) -> list[Word]:
    """Split a sentence at its spaces. The words of a reading that covers several are shared among them."""
    spoken = apply_readings(text, readings)
    starts = [match.start() for match in _WORD_START.finditer(text, 1)][::-1]
    cuts, shift = [(0, 0)], 0  # Each cut has a place in the text and one in its spoken form.
    for reading in (*readings, Reading(len(text), len(text), "")):
        while starts and starts[-1] <= reading.start:
            cuts.append((starts[-1], starts.pop() + shift))
        inside = []
        while starts and starts[-1] < reading.end:
            inside.append(starts.pop())
        places = [0, *(match.start() for match in _WORD_START.finditer(reading.spoken, 1))]
        if len(places) > len(inside):
            for index, start in enumerate(inside, 1):
                cuts.append((start, reading.start + shift + places[index * len(places) // (len(inside) + 1)]))
        shift += len(reading.spoken) - (reading.end - reading.start)
    cuts.append((len(text), len(spoken)))
    return [Word(text[a:b], spoken[c:d]) for (a, c), (b, d) in pairwise(cuts) if a < b or c < d]


def as_sentence(words: Sequence[Word]) -> list[Word]:
    """Leave one space between words, and the space that parts the sentence from the next one."""
    tidy: list[Word] = []
    for written, spoken, ipa in words:
        spoken = re.sub(r"\s+", " ", spoken)
        if not tidy or tidy[-1].spoken.endswith(" "):
            spoken = spoken.lstrip()
        if tidy and not (ipa or tidy[-1].ipa or spoken.strip()):
            tidy[-1] = Word(tidy[-1].written + written, tidy[-1].spoken + spoken)
        elif spoken or ipa:
            tidy.append(Word(written, spoken, ipa))
    if tidy and (space := _space_after(tidy[-1].spoken)):
        last = Word("", "") if tidy[-1].ipa else tidy.pop()
        tidy.append(Word(last.written.rstrip() + space, last.spoken.rstrip() + space))
    return tidy


def _space_after(sentence: str) -> str:
    """Chinese and Japanese have no space between their sentences."""
    return " " if sentence and unicodedata.east_asian_width(sentence[-1]) not in ("W", "F") else ""


def join_sentences(first: str, second: str) -> str:
    return first + _space_after(first) + second


def cut_words(words: list[Word], max_bytes: int) -> Iterator[list[Word]]:
    """Cut a sentence into parts of at most `max_bytes`: after a clause, or else after a word."""
    while len(encoded := spoken_text(words).encode()) > max_bytes:
        left, count = find_break(encoded[:max_bytes].decode(errors="ignore")), 0
        while left >= len(words[count].spoken):
            left, count = left - len(words[count].spoken), count + 1
        written, spoken, _ = words[count]
        if left:  # A long reading is cut too, and its first part is the one that is timed.
            yield as_sentence([*words[:count], Word(written, spoken[:left])])
            words = as_sentence([Word("", spoken[left:]), *words[count + 1 :]])
        else:
            yield as_sentence(words[:count])
            words = as_sentence(words[count:])
    yield words


def spoken_text(words: Sequence[Word]) -> str:
    return " ".join("".join(word.spoken for word in words).split())


def timed_words(words: Sequence[Word], spans: Sequence[Span | None], elapsed: float = 0) -> Text:
    """Build the frame that times some words. One without a span, such as a dash, joins its neighbour.

    A job gives times from the end of the audio that it has yielded, which lies `elapsed` into the spans.
    """
    entries: list[dict[str, Any]] = []
    opening = ""  # This is what stands before the next word, such as a quotation mark.
    for index, (word, span) in enumerate(zip(words, spans, strict=True)):
        if not word.written:
            continue
        span = span if word.written.strip() else None
        is_joined = entries and not opening and _JOINED.fullmatch(entries[-1]["word"][-1] + word.written[0])
        if span and not is_joined:
            start, end = span[0] - elapsed, span[1] - elapsed
            entries.append({"word": opening + word.written, "start": start, "end": end})
            opening = ""
        elif is_joined or (entries and not opening and not _opens(word, any(spans[index:]))):
            entries[-1]["word"] += word.written
            entries[-1]["end"] = span[1] - elapsed if span else entries[-1]["end"]
        else:
            opening += word.written
    text = "".join(word.written for word in words)
    return Text(text=text, words=[entry | {"word": entry["word"].strip()} for entry in entries])


def _opens(word: Word, has_more: bool) -> bool:
    """Return whether a sign that follows a space belongs to the word after it."""
    is_opening = all(unicodedata.category(sign) in ("Ps", "Pi") for sign in word.written.strip() or " ")
    return has_more and (is_opening or (word.written.isascii() and not word.written[-1].isspace()))
