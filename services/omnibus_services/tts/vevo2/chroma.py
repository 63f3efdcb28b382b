"""Computes a chromagram as librosa's `chroma_stft` does. librosa would compile code in the first request."""

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.audio_utils import chroma_filter_bank, hertz_to_octave

from omnibus.encoders import Samples

NUM_CHROMA = 24
_LOWEST_PEAK, _HIGHEST_PEAK = 150, 4000  # These are in hertz.


def chromagram(samples: Samples, rate: int, n_fft: int, hop: int) -> NDArray[np.float32]:
    """Return [frames, NUM_CHROMA], in which each frame's largest value is 1 unless it is silent."""
    window = torch.hann_window(n_fft, dtype=torch.float64)
    signal = torch.from_numpy(samples).double()
    spectrum = torch.stft(signal, n_fft, hop, window=window, pad_mode="constant", return_complex=True)
    power = spectrum.abs().square().T.numpy()
    chroma = power @ chroma_filter_bank(n_fft, NUM_CHROMA, rate, _estimate_tuning(power, rate / n_fft)).T
    peaks = chroma.max(1, keepdims=True)
    return np.asarray(chroma / np.where(peaks < np.finfo(np.float32).tiny, 1, peaks), np.float32)


def _estimate_tuning(power: NDArray[np.float64], bin_hertz: float) -> float:
    """Return the commonest offset of the stronger spectral peaks from A440's scale, in chroma bins."""
    loud = power * (power > 0.1 * power.max(1, keepdims=True))
    hertz = np.arange(1, power.shape[1] - 1) * bin_hertz
    is_peak = (loud[:, 1:-1] > loud[:, :-2]) & (loud[:, 1:-1] >= loud[:, 2:])
    frames, bins = np.nonzero(is_peak & (hertz >= _LOWEST_PEAK) & (hertz < _HIGHEST_PEAK))
    if not len(bins):
        return 0
    # A parabola through each peak and its neighbours gives its frequency and its height.
    below, peak, above = (power[frames, bins + n] for n in range(3))
    slope = (above - below) / 2
    shift = slope / (2 * peak - above - below)
    heights = peak + slope * shift / 2
    pitches = (hertz[bins] + shift * bin_hertz)[heights >= np.median(heights)]
    offsets = (NUM_CHROMA * hertz_to_octave(pitches) + 0.5) % 1 - 0.5
    counts, edges = np.histogram(offsets, 100, (-0.5, 0.5))
    return float(edges[counts.argmax()])
