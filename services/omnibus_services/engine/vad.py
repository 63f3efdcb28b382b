"""Does voice activity detection (VAD) with Silero's model, on the CPU and without torch."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus_services.engine.loading.onnx_session import open_session

SAMPLE_RATE = 16_000
VAD_FRAME_SAMPLES = 512

_CONTEXT_SAMPLES = 64  # The model reads each frame with this much of the one before.
# The model misses quiet speech, so an automatic gain control brings the recent peak to a fixed level.
_TARGET_DB, _MAX_GAIN_DB = -20, 50
_MAX_FLOOR_DB = -50  # Noise is raised no further, since the model takes swelling hiss for speech.
_PEAK_DB_PER_SECOND, _FLOOR_DB_PER_SECOND = 30, 60  # The two levels are forgotten at these rates.
# Speech begins above the first probability, and goes on until it falls below the second.
_ONSET_THRESHOLD, _OFFSET_THRESHOLD = 0.35, 0.15


@cache
def load_vad() -> onnxruntime.InferenceSession:
    """Open the model, which all streams share. Its package is not imported, since that would load torch."""
    file = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    return open_session(Path(str(file)), threads=1)


class VadStream:
    """Holds the model's state for one stream of mono audio at `SAMPLE_RATE`."""

    def __init__(self) -> None:
        self._pending = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)
        self._peak_db, self._floor_db = -np.inf, np.inf

    def feed(self, samples: Samples) -> NDArray[np.float32]:
        """Return the probability of speech in each frame that `samples` completes. This blocks.

        The result does not depend on how the stream is divided between calls.
        """
        audio = np.concatenate([self._pending, samples])
        count = (len(audio) - _CONTEXT_SAMPLES) // VAD_FRAME_SAMPLES
        self._pending = audio[count * VAD_FRAME_SAMPLES :]
        if not count:
            return np.zeros(0, np.float32)
        frames = sliding_window_view(audio, _CONTEXT_SAMPLES + VAD_FRAME_SAMPLES)[::VAD_FRAME_SAMPLES]
        inputs = {"input": self._normalize(frames), "h": self._hidden, "c": self._cell}
        probabilities, self._hidden, self._cell = load_vad().run(["speech_probs", "hn", "cn"], inputs)
        return np.ravel(probabilities)

    def _normalize(self, frames: Samples) -> Samples:
        centred = frames - frames.mean(1, np.float64, keepdims=True)
        levels = 10 * np.log10(centred.var(1) + 1e-10)
        peaks = _follow_peaks(levels, self._peak_db, _PEAK_DB_PER_SECOND)
        floors = -_follow_peaks(-levels, -self._floor_db, _FLOOR_DB_PER_SECOND)
        self._peak_db, self._floor_db = peaks[-1], floors[-1]
        limits = np.clip(_MAX_FLOOR_DB - floors, 0, _MAX_GAIN_DB)
        gains = 10 ** (np.minimum(_TARGET_DB - peaks, limits) / 20)
        return np.asarray(centred * gains[:, None], np.float32)


def _follow_peaks(levels: NDArray[np.float64], previous: float, db_per_second: float) -> NDArray[np.float64]:
    """Return an envelope that rises at once, and falls at a fixed rate."""
    fall = db_per_second * VAD_FRAME_SAMPLES / SAMPLE_RATE * np.arange(1, len(levels) + 1)
    return np.asarray(np.maximum.accumulate(np.maximum(levels + fall, previous)) - fall)


def speech_mask(probabilities: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return which frames are speech. Each answer depends only on the frames up to it."""
    is_clear = (probabilities >= _ONSET_THRESHOLD) | (probabilities < _OFFSET_THRESHOLD)
    last_clear = np.maximum.accumulate(np.arange(len(probabilities)) * is_clear)
    return probabilities[last_clear] >= _ONSET_THRESHOLD


def find_runs(mask: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Return the start and stop of each run of true values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
