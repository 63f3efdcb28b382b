"""Chooses a sample of a window's padding to stand for all of it, so that a short clip is encoded sooner.

The model makes more errors without its 30 s. But neighbouring frames of the padding come out nearly alike,
so one can stand for several, if attention counts its key that many times.
"""

import numpy as np
from numpy.typing import NDArray

# The padding's states repeat about every eight frames, so a stride near that would give a biased sample.
_STRIDE = 5
# The frames just after the sound, and the window's last ones, differ from their neighbours.
_KEPT_AFTER_SOUND, _KEPT_AT_END = 25, 4
_MAX_FRAMES = 1000  # Attention with a bias is slower, so a larger sample would save little.


def sample_padding(spectrogram: NDArray[np.float32]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the frames to encode of [mels, 2 * frames], and how many frames each stands for."""
    frames = spectrogram.shape[1] // 2
    sound = np.flatnonzero((spectrogram != spectrogram[:, -1:]).any(0)).max(initial=0) // 2
    groups = max(frames - sound - _KEPT_AFTER_SOUND - _KEPT_AT_END, 0) // _STRIDE
    if frames - groups * (_STRIDE - 1) > _MAX_FRAMES:
        groups = 0
    counts = np.ones(frames - groups * (_STRIDE - 1), np.int64)
    counts[-_KEPT_AT_END - groups : -_KEPT_AT_END] = _STRIDE
    return counts.cumsum() - (counts + 1) // 2, counts
