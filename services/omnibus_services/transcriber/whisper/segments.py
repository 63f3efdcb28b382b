"""Splits a hypothesis into timestamped segments."""

import zlib
from dataclasses import dataclass, field
from typing import Any

from omnibus.encoders import Samples
from omnibus_services.media.vad import FRAME_SAMPLES, has_speech_after, trim_silence
from omnibus_services.transcriber.whisper.decoding import Hypothesis
from omnibus_services.transcriber.whisper.vocabulary import TICK_SECONDS


@dataclass(frozen=True)
class Segment:
    start: int  # Times are in ticks from the start of the window, for words too.
    end: int
    tokens: list[int]
    words: list[tuple[str, int, int]] = field(default_factory=list)


def split_segments(
    hypothesis: Hypothesis, timestamp_begin: int, window: Samples
) -> tuple[list[Segment], int]:
    """Return the segments, and how many of the window's ticks they cover. The rest is decoded again."""
    ticks = -(-len(window) // FRAME_SAMPLES)
    segments, start, text_tokens = [], 0, list[int]()
    last_end = 0
    for token in hypothesis.tokens:
        if token < timestamp_begin:
            text_tokens.append(token)
            continue
        time = min(token - timestamp_begin, ticks)
        if text_tokens:
            segments.append(Segment(*trim_silence(window, start, time), text_tokens))
            last_end = time
        start, text_tokens = time, []
    # When speech remains, the model either opens a segment and leaves it unfinished, or just stops,
    # which it often does at a change of speaker.
    left_open = not hypothesis.finished or min(hypothesis.tokens[-2:], default=0) >= timestamp_begin
    if last_end and (left_open or (not text_tokens and has_speech_after(window, last_end))):
        return segments, last_end
    if text_tokens:
        segments.append(Segment(*trim_silence(window, start, ticks), text_tokens))
    return segments, ticks


def segment_fields(segment: Segment, text: str, hypothesis: Hypothesis, offset: float) -> dict[str, Any]:
    """Return a segment's fields as OpenAI's API names them. `offset` is the window's start in seconds."""
    return {
        "seek": round(offset * 100),
        **time_span(offset, segment.start, segment.end),
        "text": text,
        "tokens": segment.tokens,
        "temperature": hypothesis.sampling.temperature,
        "avg_logprob": hypothesis.mean_logprob,
        "compression_ratio": compression_ratio(text),
    }


def time_span(offset: float, start: int, end: int) -> dict[str, float]:
    return {"start": round(offset + start * TICK_SECONDS, 2), "end": round(offset + end * TICK_SECONDS, 2)}


def compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))
