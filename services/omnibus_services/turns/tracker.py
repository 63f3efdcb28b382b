"""Turns one stream's speech probabilities into its turn events. This works on numbers, never on audio."""

from omnibus.protocol.frames import Turn
from omnibus.protocol.requests.turns import MAX_TURN_SECONDS, TurnDetectionFields

FRAME_MS = 32
_CONFIRM_MS = 96  # A shorter sound neither starts a turn nor resumes one.
_PAUSE_MS = 96
_REPORT_MS = 2000
_HYSTERESIS = 0.15  # Speech ends this far below the threshold, as in Silero's own code.


class TurnTracker:
    def __init__(self, settings: TurnDetectionFields) -> None:
        self.silence_ms = settings.silence_duration_ms
        self._onset = settings.threshold
        self._offset = max(settings.threshold - _HYSTERESIS, settings.threshold / 2)
        self._padding_ms = settings.prefix_padding_ms
        self._now = 0
        self._earliest_start = 0
        self._reported_at = 0
        self._turn_start: int | None = None
        self._is_paused = False
        self._sound_start: int | None = None  # This sound is not yet confirmed as speech.
        self._speech_end = 0

    def step(self, probability: float) -> list[Turn]:
        """Take the next frame, and return the events that it brings."""
        self._now += FRAME_MS
        if self._turn_start is None:
            return self._await_turn(probability)
        if self._now - self._turn_start >= MAX_TURN_SECONDS * 1000:
            return self.finish(self._now)
        events = []
        if not self._is_paused:
            if probability >= self._offset:
                self._speech_end = self._now
                return []
            if self._now - self._speech_end >= _PAUSE_MS:
                self._is_paused = True
                events.append(Turn(event="pause", audio_ms=self._now))
        elif (onset := self._confirm_speech(probability)) is not None:
            self._is_paused = False
            return [Turn(event="resume", audio_ms=onset)]
        if self._sound_start is None and self._now - self._speech_end >= self.silence_ms:
            events += self.finish(self._now)
        return events

    def finish(self, position: int) -> list[Turn]:
        """End the open turn, if there is one."""
        if self._turn_start is None:
            return []
        events = [] if self._is_paused else [Turn(event="pause", audio_ms=position)]
        self._turn_start, self._is_paused = None, False
        self._earliest_start = self._reported_at = position
        return [*events, Turn(event="end", audio_ms=position)]

    def _await_turn(self, probability: float) -> list[Turn]:
        if (onset := self._confirm_speech(probability)) is not None:
            self._turn_start = max(onset - self._padding_ms, self._earliest_start)
            return [Turn(event="start", audio_ms=self._turn_start)]
        if self._now - self._reported_at < _REPORT_MS:
            return []
        self._reported_at = self._now
        onset = self._now if self._sound_start is None else self._sound_start
        return [Turn(event="silence", audio_ms=max(onset - self._padding_ms, self._earliest_start))]

    def _confirm_speech(self, probability: float) -> int | None:
        """Return where the speech began, at the frame that confirms it."""
        if probability < self._onset:
            self._sound_start = None
            return None
        onset = self._now - FRAME_MS if self._sound_start is None else self._sound_start
        if self._now - onset < _CONFIRM_MS:
            self._sound_start = onset
            return None
        self._sound_start, self._speech_end = None, self._now
        return onset
