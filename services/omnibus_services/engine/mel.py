"""Builds the mel filters of Whisper's features. It imports no torch."""

import numpy as np
from numpy.typing import NDArray

# Slaney's mel scale is linear up to this frequency and mel, and then logarithmic with this step.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


def mel_filters(count: int, fft_samples: int, sample_rate: int) -> NDArray[np.float64]:
    """Return triangular filters of equal area, as [count, bins]."""
    mels = np.linspace(0, _KNEE_MELS + np.log(sample_rate / 2 / _KNEE_HERTZ) / _LOG_STEP, count + 2)
    edges = _KNEE_HERTZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    )
    bins = np.fft.rfftfreq(fft_samples, 1 / sample_rate)
    triples = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(bins, each, [0, 2 / (each[2] - each[0]), 0]) for each in triples])
