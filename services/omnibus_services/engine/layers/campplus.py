"""The CAM++ speaker encoder, which several checkpoints bring as an ONNX file. It runs on the CPU."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from omnibus.encoders import Samples

FILE = "campplus.onnx"
RATE = 16_000
WIDTH = 192


class Onnx:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def __call__(self, *inputs: NDArray[Any]) -> NDArray[Any]:
        """Its first output, flat."""
        names = [each.name for each in self._session.get_inputs()]
        return np.ravel(self._session.run(None, dict(zip(names, inputs, strict=True)))[0])


class SpeakerEncoder:
    def __init__(self, folder: Path) -> None:
        self._network = Onnx(folder / FILE)
        self._bank = mel_filter_bank(
            257, 80, 20, RATE / 2, RATE, mel_scale="kaldi", triangularize_in_mel_space=True
        )

    def __call__(self, samples: Samples) -> NDArray[np.float32]:
        """Of Kaldi's filter banks, less their mean."""
        bands = spectrogram(
            samples,
            window_function(400, "povey", periodic=False),
            frame_length=400,
            hop_length=160,
            fft_length=512,
            power=2,
            center=False,
            preemphasis=0.97,
            mel_filters=self._bank,
            mel_floor=float(np.finfo(np.float32).eps),
            log_mel="log",
            remove_dc_offset=True,
        ).T
        return self._network((bands - bands.mean(0))[None])
