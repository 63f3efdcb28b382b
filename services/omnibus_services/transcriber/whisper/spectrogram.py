"""Computes the log-mel spectrogram of a window, as transformers' feature extractor does."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from omnibus.encoders import Samples
from omnibus_services.engine.vad import SAMPLE_RATE
from omnibus_services.transcriber.window import FRAME_SAMPLES

_FFT_SAMPLES, _HOP_SAMPLES = 400, FRAME_SAMPLES // 2
# Slaney's mel scale is linear up to this frequency and mel, and then logarithmic with this step.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


class LogMelSpectrogram:
    def __init__(self, num_mels: int, device: torch.device) -> None:
        self._window = torch.hann_window(_FFT_SAMPLES, device=device)
        self._filters = torch.from_numpy(_mel_filters(num_mels)).to(device, torch.float32)

    def __call__(self, samples: Samples, frames: int) -> Tensor:
        """Pad the samples with silence to this many frames, and return [mels, 2 * frames]."""
        # The transform stops a little after the samples, since every later column equals its last.
        length = min(frames * FRAME_SAMPLES, len(samples) + 2 * _FFT_SAMPLES)
        padded = torch.from_numpy(np.pad(samples, (0, length - len(samples))))
        spectrum = torch.stft(
            padded.to(self._window), _FFT_SAMPLES, _HOP_SAMPLES, window=self._window, return_complex=True
        )[:, :-1]
        levels = (self._filters @ (spectrum.real.square() + spectrum.imag.square())).clamp(min=1e-10).log10()
        levels = (levels.maximum(levels.max() - 8) + 4) / 4
        return pad(levels, (0, 2 * frames - levels.shape[1]), "replicate")


def _mel_filters(count: int) -> NDArray[np.float64]:
    """Return triangular filters of equal area, as [count, bins]."""
    mels = np.linspace(0, _KNEE_MELS + np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / _LOG_STEP, count + 2)
    edges = _KNEE_HERTZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    )
    bins = np.fft.rfftfreq(_FFT_SAMPLES, 1 / SAMPLE_RATE)
    triples = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(bins, each, [0, 2 / (each[2] - each[0]), 0]) for each in triples])
