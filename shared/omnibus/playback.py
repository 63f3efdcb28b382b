"""Simulates the playback of streamed audio, for the scheduler, the metrics and the benchmarks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

START_DELAY_SECONDS = 0.1  # Playback starts this long after the first audio arrives.
# This is -54 dBFS. The silence of Piper and Kokoro is under about -60, and an "f" or an "h" is over -45.
AUDIBLE_LEVEL = 0.002


def first_audible(samples: NDArray[Any]) -> int | None:
    """Return the index of the first audible sample in float or int16 audio, `[n]` or `[channels, n]`."""
    level = AUDIBLE_LEVEL * (2**15 if samples.dtype == np.int16 else 1)
    is_audible = np.atleast_2d((samples >= level) | (samples <= -level)).any(0)
    return int(is_audible.argmax()) if is_audible.any() else None


class PlaybackClock:
    """Tracks when a player's buffer runs empty. All times must come from the same clock."""

    def __init__(self) -> None:
        self.underrun_at: float | None = None  # This is None until the first audio arrives.

    def buffered_at(self, now: float) -> float:
        """Return the seconds of audio that are left to play."""
        return 0.0 if self.underrun_at is None else max(self.underrun_at - now, 0.0)

    def extend(self, seconds: float, now: float) -> None:
        """Append audio to the buffer. After an underrun, playback resumes at `now`."""
        self.underrun_at = now + self.buffered_at(now) + seconds


class Playback:
    """Measures a stream's time to its first audible sample, its length, and its gaps (buffer underruns)."""

    def __init__(self, requested_at: float) -> None:
        self.requested_at = requested_at
        self.first_audio: float | None = None  # This is in seconds since the request, once it is audible.
        self.seconds = 0.0
        self.gaps = 0
        self._clock = PlaybackClock()
        self._silence_clock = PlaybackClock()  # Even a player that starts at once must play the silence.

    @property
    def underrun_at(self) -> float | None:
        return self._clock.underrun_at

    def add_audio(self, samples: NDArray[Any], sample_rate: int, now: float) -> None:
        """Record that these samples have arrived."""
        seconds = samples.shape[-1] / sample_rate
        if self.first_audio is None:
            if (index := first_audible(samples)) is not None:
                silence_left = self._silence_clock.buffered_at(now) + index / sample_rate
                self.first_audio = now + silence_left - self.requested_at
            self._silence_clock.extend(seconds, now)
        if self._clock.underrun_at is None:
            self._clock.extend(START_DELAY_SECONDS, now)
        elif now > self._clock.underrun_at:
            self.gaps += 1
        self._clock.extend(seconds, now)
        self.seconds += seconds

    def discount_backpressure(self, seconds: float, now: float) -> None:
        """Record that the caller accepted the last `seconds` of audio only at `now`.

        That audio cannot have played earlier, so a slow reader's delay does not count as a gap.
        """
        if self._clock.underrun_at is not None:
            self._clock.underrun_at = max(self._clock.underrun_at, now + seconds)
