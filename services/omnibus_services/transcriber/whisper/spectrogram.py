"""Computes the log-mel spectrogram of a window, as transformers' feature extractor does."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from omnibus.encoders import Samples
from omnibus_services.engine.mel import mel_filters
from omnibus_services.engine.vad import SAMPLE_RATE
from omnibus_services.transcriber.window import FRAME_SAMPLES

_FFT_SAMPLES, _HOP_SAMPLES = 400, FRAME_SAMPLES // 2


class LogMelSpectrogram:
    def __init__(self, num_mels: int, device: torch.device) -> None:
        self._window = torch.hann_window(_FFT_SAMPLES, device=device)
        self._filters = torch.from_numpy(mel_filters(num_mels, _FFT_SAMPLES, SAMPLE_RATE)).to(
            device, torch.float32
        )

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
