"""Simulates the playback of streamed audio, for the scheduler, the metrics and the benchmarks."""

START_DELAY_SECONDS = 0.1  # Playback starts this long after the first audio arrives.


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
    """Measures a stream's time to first audio, its length, and its gaps (buffer underruns)."""

    def __init__(self, requested_at: float) -> None:
        self.requested_at = requested_at
        self.first_audio: float | None = None  # This is in seconds since the request.
        self.seconds = 0.0
        self.gaps = 0
        self._clock = PlaybackClock()

    @property
    def underrun_at(self) -> float | None:
        return self._clock.underrun_at

    def add_audio(self, seconds: float, now: float) -> None:
        """Record that `seconds` of audio have arrived."""
        if self._clock.underrun_at is None:
            self.first_audio = now - self.requested_at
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
