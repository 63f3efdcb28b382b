"""Pairs each word of a sentence as it is written with how it is spoken, and reports when it is spoken."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from omnibus.protocol.frames import Text
from omnibus_services.text.readings import Reading, apply_readings

Span = tuple[float, float]  # These are a start and an end, in seconds.

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD_START = re.compile(rf"(?<=[\s{_UNSPACED}])\S|[{_UNSPACED}]")
_JOINED = re.compile(rf"[^\s{_UNSPACED}]{{2}}")


class Word(NamedTuple):
    """Both forms include their punctuation and the space after them, so joining them gives the sentence."""

    written: str  # This is empty for a tag that steers the model.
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


def spoken_text(words: Sequence[Word]) -> str:
    return " ".join("".join(word.spoken for word in words).split())


def timed_words(words: Sequence[Word], spans: Sequence[Span | None], elapsed: float = 0) -> Text:
    """Build the frame that times some words. One without a span, such as a dash, joins its neighbour.

    A job gives times from the end of the audio that it has yielded, which lies `elapsed` into the spans.
    """
    entries: list[dict[str, Any]] = []
    opening = ""
    for word, span in zip(words, spans, strict=True):
        if not word.written:
            continue
        if entries and (span is None or _JOINED.fullmatch(entries[-1]["word"][-1] + word.written[0])):
            entries[-1]["word"] += word.written
            entries[-1]["end"] = span[1] - elapsed if span else entries[-1]["end"]
        elif span:
            entries.append(
                {"word": opening + word.written, "start": span[0] - elapsed, "end": span[1] - elapsed}
            )
            opening = ""
        else:
            opening += word.written
    text = "".join(word.written for word in words)
    return Text(text=text, words=[entry | {"word": entry["word"].strip()} for entry in entries])
