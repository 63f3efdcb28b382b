"""What a listener would hear of a stream: the one meaning of a gap, for metrics and benchmarks alike."""

from dataclasses import dataclass

DELAY_SECONDS = 0.1  # between the first audio and the start of playback


@dataclass
class Playback:
    """Times are those of any one clock."""

    asked_at: float
    first_audio: float | None = None  # seconds after asking
    seconds: float = 0.0  # of audio
    gaps: int = 0
    _dry_at: float = 0.0

    def hear(self, seconds: float, now: float) -> None:
        if self.first_audio is None:
            self.first_audio, self._dry_at = now - self.asked_at, now + DELAY_SECONDS
        self.gaps += now > self._dry_at
        self._dry_at = max(self._dry_at, now) + seconds
        self.seconds += seconds

    def excuse(self, seconds: float, now: float) -> None:
        """The listener has only now taken that much audio, so running dry before was its own doing."""
        self._dry_at = max(self._dry_at, now + seconds)
