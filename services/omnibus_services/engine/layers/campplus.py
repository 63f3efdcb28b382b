"""Implements the CAM++ speaker encoder, which several checkpoints bring as an ONNX file.

It runs on the CPU.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from omnibus.encoders import Samples
from omnibus_services.engine.loading.onnx_session import OnnxEncoder

FILE = "campplus.onnx"
RATE = 16_000
WIDTH = 192


class CamPlusPlus:
    def __init__(self, folder: Path) -> None:
        self._network = OnnxEncoder(folder / FILE)

    def __call__(self, samples: Samples) -> NDArray[np.float32]:
        """Return the speaker embedding."""
        return self._network(filter_banks(samples)[None])


def filter_banks(samples: Samples) -> NDArray[np.float32]:
    """Compute Kaldi's filter banks, less their mean over time, as [frames, 80]."""
    bank = mel_filter_bank(257, 80, 20, RATE / 2, RATE, mel_scale="kaldi", triangularize_in_mel_space=True)
    bands = spectrogram(
        samples,
        window_function(400, "povey", periodic=False),
        frame_length=400,
        hop_length=160,
        fft_length=512,
        power=2,
        center=False,
        preemphasis=0.97,
        mel_filters=bank,
        mel_floor=float(np.finfo(np.float32).eps),
        log_mel="log",
        remove_dc_offset=True,
    ).T
    return np.asarray(bands - bands.mean(0), np.float32)
