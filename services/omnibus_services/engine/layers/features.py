"""Resamples and makes mel spectrograms as the libraries that trained the encoders do."""

import math

import numpy as np
import torch
from scipy.signal import resample_poly
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from omnibus.encoders import Samples


def resample(samples: Samples, rate: int, new_rate: int) -> Samples:
    """Use torchaudio's default filter: a sinc with six zero crossings a side, under a Hann window."""
    up, down = (each // math.gcd(rate, new_rate) for each in (new_rate, rate))
    cutoff = 0.99 / max(up, down)
    crossings = np.arange(-(reach := int(6 / cutoff)), reach + 1) * cutoff
    taps = cutoff * np.sinc(crossings) * np.cos(crossings * np.pi / 12) ** 2
    return np.asarray(resample_poly(samples, up, down, window=taps), np.float32)


def log_mel_spectrogram(
    samples: Samples,
    rate: int,
    num_mels: int,
    n_fft: int,
    hop: int,
    window_size: int | None = None,
    fmin: float = 0,
    fmax: float | None = None,
) -> Tensor:
    """Compute HiFi-GAN's log-mel spectrogram, as [frames, num_mels]."""
    padded = torch.from_numpy(np.pad(samples, (n_fft - hop) // 2, "reflect"))
    window = torch.hann_window(window_size or n_fft)
    spectrum = torch.stft(padded, n_fft, hop, len(window), window, center=False, return_complex=True)
    bank = mel_filter_bank(n_fft // 2 + 1, num_mels, fmin, fmax or rate / 2, rate, "slaney", "slaney")
    return ((spectrum.abs().square() + 1e-9).sqrt().T @ torch.from_numpy(bank).float()).clamp(min=1e-5).log()
