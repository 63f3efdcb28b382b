"""Defines a window: audio from which long pauses were cut, and which knows each frame's place in the file."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_opening, grey_closing, uniform_filter1d

from omnibus.encoders import Samples
from omnibus_services.engine.vad import SAMPLE_RATE, find_runs, speech_mask

FRAME_RATE = 50
FRAME_SAMPLES = SAMPLE_RATE // FRAME_RATE
WINDOW_FRAMES = 30 * FRAME_RATE
MIN_UTTERANCE_SECONDS = 1.2  # Less speech than this does not show its language.

_MAX_UTTERANCE_FRAMES = 6 * FRAME_RATE
_MIN_PAUSE_FRAMES = 15  # A shorter gap lies within a sentence, whose halves may sound like two languages.
# VAD is this sure of a good part of most words, for at least this long, and seldom of music.
_SURE, _SURE_FRACTION, _SURE_FRAMES = 0.9, 0.35, 10
# It is less sure of one short word, but unlike a note in music, that stands 25 dB above what is around it.
_LIKELY, _LIKELY_FRAMES, _WORD_FRAMES, _WORD_RATIO = 0.6, 8, FRAME_RATE, 10**2.5
_PAUSE_RATIO = 1e-3  # A frame with this much of the power of a span's loudest is a pause.
_VAD_LAG_FRAMES = 5  # VAD notices a word's start this late.
_FRAGMENT_FRAMES = 15  # A span can overlap the speech beyond a pause by this much.
# Speech is raised until its peaks are 12 dB below the window's loudest, and at least at -30 dBFS.
_QUIET_RATIO, _MIN_POWER = 10**-1.2, 1e-3
_MAX_GAIN = 300
_PHRASE_FRAMES = 75  # A dip in the level that is shorter than this is no change of speaker.


@dataclass(frozen=True)
class Window:
    frames: Samples  # The shape is [frames, FRAME_SAMPLES].
    positions: NDArray[np.int64]  # Each frame has this index in the recording.
    probabilities: NDArray[np.float32]  # Each frame is speech with this probability.

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: slice | NDArray[np.bool_]) -> Self:
        return type(self)(self.frames[index], self.positions[index], self.probabilities[index])

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.concatenate([self.frames, other.frames]),
            np.concatenate([self.positions, other.positions]),
            np.concatenate([self.probabilities, other.probabilities]),
        )

    @cached_property
    def speech(self) -> NDArray[np.bool_]:
        return speech_mask(self.probabilities)

    @cached_property
    def powers(self) -> NDArray[np.float64]:
        return np.asarray(self.frames.var(1, np.float64))

    @property
    def speech_seconds(self) -> float:
        return int(self.speech.sum()) / FRAME_RATE

    @property
    def has_clear_speech(self) -> bool:
        sure, likely = self.probabilities > _SURE, self.probabilities > _LIKELY
        return any(
            sure[start:stop].sum() >= max(_SURE_FRAMES, _SURE_FRACTION * (stop - start))
            or (likely[start:stop].sum() >= _LIKELY_FRAMES and self._is_lone_word(start, stop))
            for start, stop in find_runs(self.speech)
        )

    @property
    def _may_be_music(self) -> bool:
        return not (self.has_clear_speech or any(self._is_lone_word(*run) for run in find_runs(self.speech)))

    def _is_lone_word(self, start: int, stop: int) -> bool:
        around = self.powers[max(0, start - _WORD_FRAMES // 2) : stop + _WORD_FRAMES // 2]
        stands_out = self.powers[start:stop].mean() > _WORD_RATIO * np.quantile(around, 0.1)
        return bool(stands_out) and stop - start <= _WORD_FRAMES

    def split_utterances(self, start: int, end: int) -> list[tuple[int, int]]:
        """Divide a span at its pauses, longest first, into parts that each have enough speech."""
        heard = np.cumsum(self.speech[start:end]) / FRAME_RATE
        allowed = start + np.flatnonzero(np.minimum(heard, heard[-1] - heard) >= MIN_UTTERANCE_SECONDS)
        if end - start <= _MAX_UTTERANCE_FRAMES:
            allowed = allowed[binary_opening(~self.speech, np.ones(_MIN_PAUSE_FRAMES))[allowed]]
        if not len(allowed):
            return [(start, end)]
        cut = int(allowed[np.argmin(uniform_filter1d(self.probabilities, FRAME_RATE // 2)[allowed])])
        return self.split_utterances(start, cut) + self.split_utterances(cut, end)

    def time_span(self, start: int, end: int) -> dict[str, float]:
        """Return the times in the recording of a span of frames."""
        first = self.positions[start] if start < len(self) else self.positions[-1] + 1
        after = self.positions[end - 1] + 1 if end > start else first
        return {"start": int(first) / FRAME_RATE, "end": int(after) / FRAME_RATE}

    def split_at_cuts(self, start: int, end: int) -> list[tuple[int, int]]:
        """Divide a span wherever a pause was cut from it."""
        cuts = start + 1 + np.flatnonzero(np.diff(self.positions[start:end]) > 1)
        return list(pairwise([start, *cuts.tolist(), end]))

    def has_cut(self, start: int, end: int) -> bool:
        return len(self.split_at_cuts(start, end)) > 1

    def main_part(self, start: int, end: int) -> tuple[int, int]:
        """Return the part of a span that has the most speech without a cut."""
        return self.trim(
            *max(self.split_at_cuts(start, end), key=lambda part: self.speech[slice(*part)].sum())
        )

    def isolate_doubtful(self) -> Self:
        """End the window so that what may be music is judged apart from clear speech.

        Even a moment of it would draw the first word of the next sentence to itself.
        """
        parts = self.split_at_cuts(0, len(self))
        doubts = [self[start:end]._may_be_music for start, end in parts]
        return self[: parts[doubts.index(not doubts[0])][0]] if len(set(doubts)) > 1 else self

    def trim(self, start: int, end: int) -> tuple[int, int]:
        """Trim the pauses off a span, since a model counts a pause as part of the adjacent word."""
        if runs := find_runs(self.speech[start:end]):
            longest = max(stop - first for first, stop in runs)
            kept = [
                (first, stop)
                for first, stop in runs
                if stop - first >= min(longest, _FRAGMENT_FRAMES) or (first > 0 and stop < end - start)
            ]
            start, end = start + max(0, kept[0][0] - _VAD_LAG_FRAMES), start + kept[-1][1]
        powers = self.powers[start:end]
        loud = np.flatnonzero(powers > powers.max(initial=0) * _PAUSE_RATIO)
        return (start + int(loud[0]), start + int(loud[-1]) + 1) if len(loud) else (start, end)

    def levelled(self) -> Self:
        """Raise quiet speech, which a model would take for the background of a louder speaker."""
        if not self.speech.any():
            return self
        peaks = np.zeros(len(self))
        for start, stop in find_runs(self.speech):
            powers = self.powers[max(0, start - _VAD_LAG_FRAMES) : stop] + 1e-12
            padded = np.pad(powers, 1, constant_values=powers.max())
            peaks[stop - len(powers) : stop] = grey_closing(padded, _PHRASE_FRAMES)[1:-1]
        # A pause has the gain of the speech around it.
        known = np.flatnonzero(peaks)
        target = max(peaks.max() * _QUIET_RATIO, _MIN_POWER)
        peaks = np.maximum(np.interp(np.arange(len(self)), known, peaks[known]), self.powers)
        gains = np.sqrt(target / peaks).clip(1, _MAX_GAIN)
        return replace(self, frames=self.frames * gains[:, None].astype(np.float32))
