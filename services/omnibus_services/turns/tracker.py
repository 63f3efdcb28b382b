"""Finds one stream's turn events in its frames and their probabilities of speech."""

from collections import deque

import numpy as np

from omnibus.encoders import Samples
from omnibus.protocol.frames import Turn, TurnEvent
from omnibus.protocol.requests.turns import MAX_TURN_SECONDS, TurnDetectionFields
from omnibus_services.engine.vad import SAMPLE_RATE, VAD_FRAME_SAMPLES
from omnibus_services.turns.onset import HISTORY_FRAMES, is_speech
from omnibus_services.turns.smart_turn import WINDOW_SAMPLES

FRAME_MS = 1000 * VAD_FRAME_SAMPLES // SAMPLE_RATE
_PAUSE_MS = 96
_MAX_SOUND_FRAMES = 2 * HISTORY_FRAMES
_SPEECH_REPORT_MS, _SILENCE_REPORT_MS = 250, 2000
_HYSTERESIS = 0.15  # Speech ends this far below the threshold, as in Silero's own code.
# `semantic_vad` judges a turn this far into a silence. Most pauses are over by then, and cost nothing.
_JUDGE_MS = 256
_JUDGED_SILENCE_MS = 192  # The model's makers show it about this much of the silence.
_FINISHED_MS = 448


class TurnTracker:
    def __init__(self, settings: TurnDetectionFields) -> None:
        self._settings = settings
        self._is_semantic = settings.type == "semantic_vad"
        self._offset = max(settings.threshold - _HYSTERESIS, settings.threshold / 2)
        self._frames: deque[Samples] = deque(maxlen=HISTORY_FRAMES)
        self._probabilities: deque[float] = deque(maxlen=HISTORY_FRAMES)
        self._turn_frames: deque[Samples] = deque(maxlen=WINDOW_SAMPLES // VAD_FRAME_SAMPLES)
        self._now = self._earliest_start = self._reported_at = self._speech_end = 0
        self._turn_start: int | None = None
        self._is_paused = self._is_judged = False
        self._silence_ms = settings.longest_silence_ms
        self._sound_frames = 0  # So many of the latest frames may be speech, which is not yet confirmed.

    def step(self, frame: Samples, probability: float) -> list[Turn]:
        """Take the next frame, and return the events that it brings."""
        self._now += FRAME_MS
        self._frames.append(frame)
        self._probabilities.append(probability)
        if self._turn_start is None:
            return self._await_turn(probability)
        if self._is_semantic:
            self._turn_frames.append(frame)
        if self._now + FRAME_MS - self._turn_start > MAX_TURN_SECONDS * 1000:
            return self.finish(self._now)
        events = []
        if self._is_paused:
            if (onset := self._confirm_speech(probability)) is not None:
                return [self._report("resume", onset)]
        elif probability >= self._offset:
            self._speech_end = self._now
            is_due = self._now - self._reported_at >= _SPEECH_REPORT_MS
            return [self._report("speech", self._now)] if is_due else []
        elif self._now - self._speech_end >= _PAUSE_MS:
            self._is_paused = True
            events.append(self._report("pause", self._now))
        return events + (self.finish(self._now) if self._is_silent_for(self._silence_ms) else [])

    def audio_to_judge(self) -> Samples | None:
        """Return the turn's latest audio if `semantic_vad` needs a verdict on it before the next step."""
        if self._is_semantic and self._is_paused and not self._is_judged and self._is_silent_for(_JUDGE_MS):
            surplus = (self._now - self._speech_end - _JUDGED_SILENCE_MS) // FRAME_MS
            return np.stack(self._turn_frames)[:-surplus, -VAD_FRAME_SAMPLES:].ravel()
        return None

    def judge(self, is_finished: bool | None) -> None:
        """Set the silence that ends this pause's turn. With no verdict, it is that of `server_vad`."""
        self._is_judged = True
        if is_finished is None:
            self._silence_ms = self._settings.silence_duration_ms
        else:
            self._silence_ms = _FINISHED_MS if is_finished else self._settings.longest_silence_ms

    def finish(self, position: int) -> list[Turn]:
        """End the open turn, if there is one."""
        if self._turn_start is None:
            return []
        events = [] if self._is_paused else [self._report("pause", position)]
        self._turn_start, self._is_paused, self._earliest_start, self._sound_frames = None, False, position, 0
        self._turn_frames.clear()
        return [*events, self._report("end", position)]

    def _await_turn(self, probability: float) -> list[Turn]:
        if (onset := self._confirm_speech(probability)) is not None:
            self._turn_start = self._padded(onset)
            if self._is_semantic:
                self._turn_frames.extend(list(self._frames)[(self._turn_start - self._now) // FRAME_MS :])
            return [self._report("start", self._turn_start)]
        if self._now - self._reported_at >= _SILENCE_REPORT_MS:
            return [self._report("silence", self._padded(self._now - self._sound_frames * FRAME_MS))]
        return []

    def _confirm_speech(self, probability: float) -> int | None:
        """Return where the speech began, at the frame that confirms it."""
        # A sound that is never confirmed may not hold up a turn's end, or the report of a silence, for ever.
        self._sound_frames = (
            (self._sound_frames + 1) % _MAX_SOUND_FRAMES if probability >= self._offset else 0
        )
        if probability < self._settings.threshold:
            return None
        if not is_speech(self._frames, list(self._probabilities), self._sound_frames):
            return None
        onset = self._now - self._sound_frames * FRAME_MS
        self._sound_frames, self._speech_end, self._is_paused, self._is_judged = 0, self._now, False, False
        self._silence_ms = self._settings.longest_silence_ms
        return onset

    def _is_silent_for(self, milliseconds: int) -> bool:
        return not self._sound_frames and self._now - self._speech_end >= milliseconds

    def _padded(self, onset: int) -> int:
        return max(onset - self._settings.prefix_padding_ms, self._earliest_start)

    def _report(self, event: TurnEvent, position: int) -> Turn:
        self._reported_at = self._now
        return Turn(event=event, audio_ms=position)
