"""Does voice activity detection (VAD) with Silero's model, on the CPU and without torch."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus_services.engine.loading.onnx_session import open_session

SAMPLE_RATE = 16_000
VAD_FRAME_SAMPLES = 512

_CONTEXT_SAMPLES = 64  # The model reads each frame with this much of the one before.
VAD_INPUT_SAMPLES = _CONTEXT_SAMPLES + VAD_FRAME_SAMPLES
# The model misses quiet speech, so an automatic gain control brings the recent peak to a fixed level.
_TARGET_DB, _MAX_GAIN_DB = -20, 50
_MAX_FLOOR_DB = -50  # Noise is raised no further, since the model takes swelling hiss for speech.
_PEAK_DB_PER_SECOND, _FLOOR_DB_PER_SECOND = 30, 60  # The two levels are forgotten at these rates.
# Speech begins above the first probability, and goes on until it falls below the second.
_ONSET_THRESHOLD, _OFFSET_THRESHOLD = 0.35, 0.15


@cache
def load_vad() -> onnxruntime.InferenceSession:
    """Open the model that takes many frames of one stream. All streams share it."""
    return _open_model("silero_vad_16k_sequence.onnx")


@cache
def load_batch_vad() -> onnxruntime.InferenceSession:
    """Open the model that takes one frame of many streams."""
    return _open_model("silero_vad.onnx")


def _open_model(name: str) -> onnxruntime.InferenceSession:
    """The package is not imported, since that would load torch."""
    return open_session(
        Path(str(distribution("silero-vad").locate_file(f"silero_vad/data/{name}"))), threads=1
    )


class VadStream:
    """Holds the model's state for one stream of mono audio at `SAMPLE_RATE`.

    The probabilities do not depend on how the stream is divided between calls.
    """

    def __init__(self) -> None:
        self._pending = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self.state = np.zeros((2, 1, 128), np.float32)
        self.peak_db, self.floor_db = -np.inf, np.inf

    def feed(self, samples: Samples) -> NDArray[np.float32]:
        """Return the probability of speech in each frame that `samples` completes. This blocks."""
        if not len(frames := self.take_frames(samples)):
            return np.zeros(0, np.float32)
        inputs = {"input": _normalize([self], [frames]), "h": self.state[:1], "c": self.state[1:]}
        probabilities, *state = load_vad().run(["speech_probs", "hn", "cn"], inputs)
        self.state = np.concatenate(state)
        return np.ravel(probabilities)

    def skip(self, count: int) -> None:
        """Pass over frames of steady noise, after which the model starts afresh.

        A state that has seen only a series of loud sounds misses a quarter of short words.
        """
        self.state = np.zeros_like(self.state)
        self.peak_db -= _PEAK_DB_PER_SECOND * count * VAD_FRAME_SAMPLES / SAMPLE_RATE

    def take_frames(self, samples: Samples) -> Samples:
        """Return the frames that `samples` completes, as [frames, VAD_INPUT_SAMPLES]."""
        audio = np.concatenate([self._pending, samples], dtype=np.float32)
        count = (len(audio) - _CONTEXT_SAMPLES) // VAD_FRAME_SAMPLES
        self._pending = audio[count * VAD_FRAME_SAMPLES :]
        strides = VAD_FRAME_SAMPLES * audio.itemsize, audio.itemsize
        return np.ndarray((count, VAD_INPUT_SAMPLES), audio.dtype, audio, strides=strides)


def score_batch(streams: Sequence[VadStream], frames: Sequence[Samples]) -> list[list[float]]:
    """Return the probability of speech in each stream's next frames, one or more. This blocks."""
    counts = np.array(list(map(len, frames)))
    firsts, inputs = counts.cumsum() - counts, _normalize(streams, frames)
    state = np.concatenate([stream.state for stream in streams], 1)
    probabilities = np.empty((len(inputs), 1), np.float32)
    for step in range(counts.max()):
        rows = np.flatnonzero(counts > step)
        feed = {"input": inputs[firsts[rows] + step], "state": state[:, rows], "sr": np.array(SAMPLE_RATE)}
        probabilities[firsts[rows] + step], state[:, rows] = load_batch_vad().run(["output", "stateN"], feed)
    for row, stream in enumerate(streams):
        stream.state = state[:, row : row + 1].copy()
    flat = probabilities.ravel().tolist()
    return [
        flat[first : first + count] for first, count in zip(firsts.tolist(), counts.tolist(), strict=True)
    ]


def _normalize(streams: Sequence[VadStream], frames: Sequence[Samples]) -> Samples:
    """Apply each stream's gain control to its frames, and return all the frames in order."""
    counts = np.array(list(map(len, frames)))
    centred = np.concatenate(frames)
    centred -= centred.mean(1, keepdims=True)
    is_frame = np.arange(counts.max()) < counts[:, None]
    levels = np.zeros(is_frame.shape)
    levels[is_frame] = 10 * np.log10(np.square(centred).mean(1) + 1e-10)
    peaks = _follow_peaks(levels, [stream.peak_db for stream in streams], _PEAK_DB_PER_SECOND)[is_frame]
    floors = -_follow_peaks(-levels, [-stream.floor_db for stream in streams], _FLOOR_DB_PER_SECOND)[is_frame]
    for stream, last in zip(streams, counts.cumsum() - 1, strict=True):
        stream.peak_db, stream.floor_db = peaks[last], floors[last]
    limits = np.clip(_MAX_FLOOR_DB - floors, 0, _MAX_GAIN_DB)
    centred *= (10 ** (np.minimum(_TARGET_DB - peaks, limits) / 20)).astype(np.float32)[:, None]
    return centred


def _follow_peaks(
    levels: NDArray[np.float64], previous: list[float], db_per_second: float
) -> NDArray[np.float64]:
    """Return an envelope of each row that rises at once, and falls at a fixed rate."""
    fall = db_per_second * VAD_FRAME_SAMPLES / SAMPLE_RATE * np.arange(1, levels.shape[1] + 1)
    return np.asarray(np.maximum.accumulate(np.maximum(levels + fall, np.array(previous)[:, None]), 1) - fall)


def speech_mask(probabilities: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return which frames are speech. Each answer depends only on the frames up to it."""
    is_clear = (probabilities >= _ONSET_THRESHOLD) | (probabilities < _OFFSET_THRESHOLD)
    last_clear = np.maximum.accumulate(np.arange(len(probabilities)) * is_clear)
    return probabilities[last_clear] >= _ONSET_THRESHOLD


def find_runs(mask: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Return the start and stop of each run of true values."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
