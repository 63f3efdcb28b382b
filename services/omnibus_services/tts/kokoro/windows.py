"""Decodes an encoded sentence in windows that join into continuous speech, at the target loudness.

The decoder normalises over time, so a window is close to the same frames of one whole pass, but not equal.
Windows therefore meet at a quiet frame, with a crossfade, and each is brought to its predicted level.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus_services.media.loudness import gain_to_target, gated_loudness, integrated_loudness
from omnibus_services.text.phoneme_times import SILENT
from omnibus_services.tts.kokoro.network import (
    FRAME_RATE,
    LEAD_FRAMES,
    SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    EncodedSentence,
)

# Where the audio is cut changes it, so the cuts depend on the text alone, never on load. They are planned
# for a machine that decodes a second of audio in this time.
REAL_TIME_FACTOR = 0.65
ENCODER_SHARE = 0.07  # Encoding a frame costs this share of decoding it.

# These are in frames.
MIN_WINDOW = 40
CONTEXT = 4  # This much is decoded on each side of a window, and dropped.
# A window is decoded between this much of its sentence's opening and closing silence. Without any silence,
# the normalisation would deepen its weak sounds.
SILENCE = 4
OVERHEAD = 2 * (CONTEXT + SILENCE)
BLOCK = 16  # Loudness is measured in blocks of this length.

SPEECH_RANGE_DB = 45  # What is further below a sentence's peak is silence.
MAX_GAIN = 8  # A sentence that is only a breath must not become as loud as speech.
_EDGE_FADE = np.linspace(0, 1, SAMPLE_RATE // 200, dtype=np.float32)
_CROSSFADE = np.linspace(0, 1, SAMPLES_PER_FRAME, dtype=np.float32)


class WindowedSentence:
    """Gives a sentence's speech without the model's silence around it, and then a pause."""

    def __init__(self, sentence: EncodedSentence, pause_seconds: float) -> None:
        self.encoded = sentence
        self.pause = round(pause_seconds * SAMPLE_RATE)  # This is in samples.
        self._decibels = sentence.decibels
        self._audible = np.flatnonzero(self._decibels > -SPEECH_RANGE_DB)
        self._start, self._end = int(self._audible[0]), int(self._audible[-1]) + 1
        self._position = self._start
        self._overlap = np.zeros(0, np.float32)  # The last window goes on for this frame after its cut.

    @property
    def frames_left(self) -> int:
        return self._end - self._position

    @property
    def seconds(self) -> float:
        return (self._end - self._start) / FRAME_RATE + self.pause / SAMPLE_RATE

    def frames_of(self, phonemes: int) -> int:
        """Return how many frames the first phonemes take. If there are no more, return all the frames."""
        ends = self.encoded.ends
        return int(ends[phonemes]) - self._start if phonemes < len(ends) - 2 else self.encoded.frames

    def phoneme_edges(self, phonemes: str) -> NDArray[np.float64]:
        """Return when each phoneme starts, and when the last one ends.

        The phonemes on both sides of a pause cover some of it. So an edge in a pause moves to the speech:
        back if it ends a word, and forward if it starts one.
        """
        edges = np.clip(self.encoded.ends[:-1] - LEAD_FRAMES, self._start, self._end)
        following = self._audible.searchsorted(edges)
        before = np.append(self._start, self._audible + 1)[following]
        after = np.append(self._audible, self._end)[following]
        silent = np.array([phoneme in SILENT for phoneme in f" {phonemes} "])
        edges = np.select([~silent[:-1] & silent[1:], silent[:-1] & ~silent[1:]], [before, after], edges)
        seconds: NDArray[np.float64] = (np.maximum.accumulate(edges) - self._start) / FRAME_RATE
        return seconds

    def plan(self, limit: int) -> int:
        """Return the length of the next window. It ends at the quietest frame in the limit's last third."""
        limit = max(limit, MIN_WINDOW)
        if self.frames_left <= MIN_WINDOW or len(self.frames_to_decode(self.frames_left)) <= limit + OVERHEAD:
            return self.frames_left
        longest = min(limit, self.frames_left - MIN_WINDOW // 2)
        shortest = longest * 2 // 3
        return shortest + int(self._decibels[self._position :][shortest:longest].argmin())

    def frames_to_decode(self, length: int) -> NDArray[np.int64]:
        """A sentence that fits in one window is decoded exactly as the published graph would."""
        frames = np.arange(self.encoded.frames)
        if length == self._end - self._start:
            return frames
        is_near = (frames >= self._position - CONTEXT) & (frames < self._position + length + CONTEXT)
        return frames[is_near | (frames < SILENCE) | (frames >= len(frames) - SILENCE)]

    def decode(self, run: Callable[[EncodedSentence], Samples], length: int) -> Samples:
        """Return the audio of the next `length` frames. `run` is the decoder."""
        frames, start, end = self.frames_to_decode(length), self._position, self._position + length
        decoded = run(self.encoded.select(frames))[frames.searchsorted(start) * SAMPLES_PER_FRAME :]
        samples, overlap = np.split(decoded, [length * SAMPLES_PER_FRAME])
        if start == self._start:
            samples[: len(_EDGE_FADE)] *= _EDGE_FADE
        if end == self._end:
            samples[-len(_EDGE_FADE) :] *= _EDGE_FADE[::-1]
            samples = np.pad(samples, (0, self.pause))
        # Each sentence gets the target, and a window keeps its place within the sentence.
        relative = self._predicted_loudness(start, end) - self._predicted_loudness(self._start, self._end)
        gain = min(gain_to_target(integrated_loudness(samples, SAMPLE_RATE) - relative), MAX_GAIN)
        samples = samples * gain
        if start != self._start:
            samples[:SAMPLES_PER_FRAME] *= _CROSSFADE
            samples[:SAMPLES_PER_FRAME] += self._overlap * _CROSSFADE[::-1]
        self._position, self._overlap = end, overlap[:SAMPLES_PER_FRAME] * gain
        return samples

    def _predicted_loudness(self, start: int, end: int) -> float:
        pause = self.pause // SAMPLES_PER_FRAME if end == self._end else 0
        powers = np.pad(10 ** (self._decibels[start:end] / 10), (0, max(pause, BLOCK - (end - start))))
        return gated_loudness(sliding_window_view(powers, BLOCK).mean(1))


class WindowPlanner:
    """Sizes a job's windows so that its listener's buffer never runs empty, at `REAL_TIME_FACTOR`."""

    def __init__(self, first_phonemes: int | None) -> None:
        """`first_phonemes` is the most that the first window holds. Without it, no sentence is cut."""
        self._first_phonemes = first_phonemes
        self._buffered = 0.0  # This is in frames, and counts only what is played.

    def lengths(self, sentence: WindowedSentence) -> Iterator[int]:
        """Yield the length of each window, which must be decoded before the next is asked for."""
        self._spend(ENCODER_SHARE * sentence.encoded.frames)
        while sentence.frames_left:
            if self._first_phonemes is None:
                length = sentence.frames_left
            elif self._buffered:
                length = sentence.plan(int(self._buffered / REAL_TIME_FACTOR) - OVERHEAD)
            else:
                length = sentence.plan(sentence.frames_of(self._first_phonemes))
            self._spend(len(sentence.frames_to_decode(length)))
            self._buffered += length
            yield length
        self._buffered += sentence.pause / SAMPLES_PER_FRAME

    def _spend(self, decoded_frames: float) -> None:
        self._buffered = max(self._buffered - REAL_TIME_FACTOR * decoded_frames, 0)
