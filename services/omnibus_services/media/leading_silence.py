"""Moves the silence at the start of a job's speech to its end, so that the first audio is audible.

The speech keeps its length. So a client that sends each sentence as a request still hears the pauses.
"""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from omnibus.playback import first_audible
from omnibus.protocol.frames import Audio, End, Frame, Text
from omnibus.word_times import shift_words
from omnibus_services.runtime.jobs import Job

# This much is kept before the first audible sample, so the speech starts below the level, with no click.
LEAD_IN_SECONDS = 0.005
# Speech that is still inaudible after this long may be a quiet voice, so it is sent as it is.
MAX_SILENCE_SECONDS = 2.0


class _Trimmer:
    """Holds audio back until it is audible. The output does not depend on how the input is chunked."""

    def __init__(self, keeps_silence: Callable[[], bool], min_seconds: float) -> None:
        self._keeps_silence, self._min_seconds = keeps_silence, min_seconds
        self._start: int | None = None  # The speech starts at this sample.
        self._held: list[Audio] = []  # Once the speech has started, this is the silence for its end.
        self._held_samples = 0
        self.has_started = False

    def process(self, audio: Audio) -> Audio | None:
        if self.has_started:
            return audio
        if self._start is None:
            self._start = self._find_start(audio)
        self._held.append(audio)
        self._held_samples += len(audio.samples)
        if self._start is None or self._held_samples - self._start < round(
            self._min_seconds * audio.sample_rate
        ):
            return None
        audio, start = self._join_held(), self._start
        silence = Audio(samples=np.zeros(start, np.float32), sample_rate=audio.sample_rate)
        self.has_started, self._held, self._held_samples, self._start = True, [silence], start, None
        return Audio(samples=audio.samples[start:], sample_rate=audio.sample_rate)

    def finish(self) -> Audio | None:
        """Return the silence that was trimmed, after any audio that is still held."""
        if not self._held_samples:
            return None
        audio, start = self._join_held(), self._start or 0
        return Audio(samples=np.pad(audio.samples[start:], (0, start)), sample_rate=audio.sample_rate)

    def _find_start(self, audio: Audio) -> int | None:
        rate, offset = audio.sample_rate, self._held_samples
        limit = 0 if self._keeps_silence() else round(MAX_SILENCE_SECONDS * rate)
        if (index := first_audible(audio.samples[: max(limit - offset, 0)])) is not None:
            return max(offset + index - round(LEAD_IN_SECONDS * rate), 0)
        return 0 if offset + len(audio.samples) >= limit else None

    def _join_held(self) -> Audio:
        samples = np.concatenate([audio.samples for audio in self._held])
        return Audio(samples=samples, sample_rate=self._held[0].sample_rate)


def trim_leading_silence(
    job: Job, keeps_silence: Callable[[], bool] = lambda: False, min_seconds: float = 0
) -> Job:
    """Wrap a job of mono speech. Until it is audible the scheduler sees no audio, and treats it as new.

    `keeps_silence` is asked once there is audio, since a text that asks for a pause may arrive late. The
    first chunk is held until it has `min_seconds` of audio.
    """
    trimmer, resume = _Trimmer(keeps_silence, min_seconds), job.send
    value: Any = None
    waiting: list[Frame] = []  # A frame about the audio that is held follows it.
    with closing(job):
        while True:
            try:
                item = resume(value)
            except StopIteration:
                return
            resume, value = job.send, None
            if isinstance(item, Audio):
                # Word times count from the end of the audio before them.
                waiting = [shift_words(f, -item.seconds) if isinstance(f, Text) else f for f in waiting]
                if audio := trimmer.process(item):
                    yield from (audio, *waiting)
                    waiting = []
                continue
            if isinstance(item, End):
                yield from filter(None, (trimmer.finish(), *waiting))
            elif isinstance(item, Frame) and not trimmer.has_started:
                waiting.append(item)
                continue
            try:
                value = yield item
            except Exception as error:  # The scheduler raises a call's failure in its job.
                resume, value = job.throw, error
