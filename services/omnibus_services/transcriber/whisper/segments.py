"""A draft's tokens as timed segments."""

import zlib
from dataclasses import dataclass, field
from typing import Any

from omnibus.encoders import Samples
from omnibus_services.media.vad import FRAME, speech_follows, without_silence
from omnibus_services.transcriber.whisper.decoding import Hypothesis
from omnibus_services.transcriber.whisper.vocabulary import TICK_SECONDS


@dataclass(frozen=True)
class Segment:
    start: int  # in ticks of its window, as the words' times are
    end: int
    tokens: list[int]
    words: list[tuple[str, int, int]] = field(default_factory=list)


def segments_of(draft: Hypothesis, time_zero: int, window: Samples) -> tuple[list[Segment], int]:
    """The segments, and how many of the window's ticks they settle. The rest is to be heard again."""
    ticks = -(-len(window) // FRAME)
    segments, start, words = [], 0, list[int]()
    written_to = 0
    for token in draft.tokens:
        if token < time_zero:
            words.append(token)
            continue
        time = min(token - time_zero, ticks)
        if words:
            segments.append(Segment(*without_silence(window, start, time), words))
            written_to = time
        start, words = time, []
    # With more speech than it has written, the model opens a segment and leaves it; or, often at a change
    # of speaker, it just stops.
    left_open = not draft.finished or min(draft.tokens[-2:], default=0) >= time_zero
    if written_to and (left_open or (not words and speech_follows(window, written_to))):
        return segments, written_to
    return [*segments, *([Segment(*without_silence(window, start, ticks), words)] if words else [])], ticks


def described(segment: Segment, text: str, draft: Hypothesis, offset: float) -> dict[str, Any]:
    """As OpenAI's API has it. `offset` is where the window begins, in seconds."""
    return {
        "seek": round(offset * 100),
        **span(offset, segment.start, segment.end),
        "text": text,
        "tokens": segment.tokens,
        "temperature": draft.sampling.temperature,
        "avg_logprob": draft.mean_logprob,
        "compression_ratio": compression_ratio(text),
    }


def span(offset: float, start: int, end: int) -> dict[str, float]:
    return {"start": round(offset + start * TICK_SECONDS, 2), "end": round(offset + end * TICK_SECONDS, 2)}


def compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))
