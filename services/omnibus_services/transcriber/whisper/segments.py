"""Splits a hypothesis into timestamped segments."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from omnibus_services.engine.vad import find_runs
from omnibus_services.transcriber.whisper.decoding import Hypothesis
from omnibus_services.transcriber.window import Window

_WORD_FRAMES, _TAIL_FRAMES = 20, 35


class Word(NamedTuple):
    text: str  # This has no punctuation around it, so it may be empty.
    tokens: list[int]
    start: int
    end: int


@dataclass(frozen=True)
class Segment:
    start: int  # Times are frames of the window, for words too. A timestamp token's step is one frame.
    end: int
    tokens: list[int]
    words: list[Word] = field(default_factory=list)


def split_segments(hypothesis: Hypothesis, timestamp_begin: int, window: Window) -> tuple[list[Segment], int]:
    """Return the segments, and how many of the window's frames they cover. The rest is decoded again."""
    segments, start, text_tokens = [], 0, list[int]()
    last_end = 0
    for token in hypothesis.tokens:
        if token < timestamp_begin:
            text_tokens.append(token)
            continue
        time = min(token - timestamp_begin, len(window))
        if text_tokens:
            segments.append(Segment(*window.trim(start, time), text_tokens))
            last_end = time
        start, text_tokens = time, []
    # When speech remains, the model either opens a segment and leaves it unfinished, or just stops,
    # which it often does at a change of speaker.
    left_open = not hypothesis.finished or min(hypothesis.tokens[-2:], default=0) >= timestamp_begin
    if last_end and (left_open or (not text_tokens and _has_speech_after(window, last_end))):
        return segments, last_end
    if text_tokens:
        segments.append(Segment(*window.trim(start, len(window)), text_tokens))
    return segments, len(window)


def _has_speech_after(window: Window, frame: int) -> bool:
    """Return whether at least a word follows. A timestamp can come early, and VAD lags a word's end."""
    runs = find_runs(window.speech[frame:])
    return sum(stop - (start or min(stop, _TAIL_FRAMES)) for start, stop in runs) >= _WORD_FRAMES


def split_at_pauses(segments: list[Segment], window: Window) -> Iterator[Segment]:
    """Divide segments with timed words wherever a long pause was cut from the window."""
    end = 0
    for part in (part for segment in segments for part in _split_at_pauses(segment, window)):
        # The words' times may disagree a little with the timestamp tokens of the adjacent segment.
        start, end = max(end, part.start), max(end, part.end)
        yield replace(part, start=start, end=end)


def _split_at_pauses(segment: Segment, window: Window) -> list[Segment]:
    if not (segment.words and window.has_cut(segment.start, segment.end)):
        return [segment]
    groups = [segment.words[:1]]
    for word in segment.words[1:]:
        if word.text and window.has_cut(groups[-1][0].start, word.start + 1):
            groups.append([])
        groups[-1].append(word)
    spoken = [[word for word in words if word.text] or words for words in groups]
    return [
        Segment(timed[0].start, timed[-1].end, [token for word in words for token in word.tokens], words)
        for timed, words in zip(spoken, groups, strict=True)
    ]


def segment_fields(segment: Segment, text: str, hypothesis: Hypothesis, window: Window) -> dict[str, Any]:
    """Return a segment's fields as OpenAI's API names them."""
    return {
        "seek": round(window.time_span(0, 0)["start"] * 100),
        **window.time_span(segment.start, segment.end),
        "text": text,
        "tokens": segment.tokens,
        "temperature": hypothesis.sampling.temperature,
        "avg_logprob": hypothesis.mean_logprob,
        "compression_ratio": compression_ratio(text),
    }


def compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))
