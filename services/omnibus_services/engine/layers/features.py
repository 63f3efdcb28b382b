"""Signal processing that encoders were trained behind, as the libraries that they used do it."""

import math

import numpy as np
import torch
from scipy.signal import resample_poly
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from omnibus.encoders import Samples


def resampled(samples: Samples, rate: int, new_rate: int) -> Samples:
    """With torchaudio's default filter: a sinc of six zero crossings a side, under a Hann window."""
    up, down = (each // math.gcd(rate, new_rate) for each in (new_rate, rate))
    cutoff = 0.99 / max(up, down)
    crossings = np.arange(-(reach := int(6 / cutoff)), reach + 1) * cutoff
    taps = cutoff * np.sinc(crossings) * np.cos(crossings * np.pi / 12) ** 2
    return np.asarray(resample_poly(samples, up, down, window=taps), np.float32)


def log_mels(samples: Samples, rate: int, bands: int, size: int, hop: int) -> Tensor:
    """[frames, bands], as HiFi-GAN's descendants take them."""
    padded = torch.from_numpy(np.pad(samples, (size - hop) // 2, "reflect"))
    spectrum = torch.stft(
        padded, size, hop, window=torch.hann_window(size), center=False, return_complex=True
    )
    bank = mel_filter_bank(size // 2 + 1, bands, 0, rate / 2, rate, "slaney", "slaney")
    return ((spectrum.abs().square() + 1e-9).sqrt().T @ torch.from_numpy(bank).float()).clamp(min=1e-5).log()
