"""A sample's voice as the vector that the cloning vocoder takes: an ECAPA-TDNN on its mel spectrogram."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import numpy as np
import scipy.signal
import torch
from torch import Tensor
from torch.nn.functional import batch_norm, conv1d, relu

from omnibus.encoders import Samples
from omnibus_services.engine.layers.features import log_mel_spectrogram
from omnibus_services.omni.hyperclovax.archives import Archive
from omnibus_services.runtime.jobs import Call
from omnibus_services.voices.voice import ReferenceEncoder

_LEVEL, _LOWEST_HERTZ = 10 ** (-26 / 20), 70
_SPLITS = 8

Step = Callable[[Tensor], Tensor]


class SpeakerEncoder(ReferenceEncoder):
    def __init__(self, model: str, archive: Archive) -> None:
        self._config = config = archive.config
        self._weights = archive.weights
        self.model = model
        self.sample_rate: int = config["sampling_rate"]
        self._first = self._unit("layer1.conv", "layer1.bn")
        self._blocks = [self._block(f"layer{dilation}", dilation) for dilation in (2, 3, 4)]
        self._join, self._score_in, self._score_out = (
            partial(conv1d, **self._pair(name)) for name in ("conv", "pooling.linear1", "pooling.linear2")
        )
        self._norm, self._out_norm = self._batch_norm("bn"), self._batch_norm("bn_out")
        self._out = self._weights.linear("spk_emb.linear")

    def encode(self, samples: Samples, mode: str) -> Generator[Call, Any, Tensor]:
        vector: Tensor = yield Call(self._vector, samples)
        return vector

    @torch.inference_mode()
    def _vector(self, samples: Samples) -> Tensor:
        hidden, outputs = self._first(self._weights.placement.put(self._mel(samples))), []
        for block in self._blocks:
            outputs.append(hidden := block(hidden))
        hidden = scored = relu(self._join(torch.cat(outputs, 1)))
        if self._config["global_context_att"]:
            spread = (hidden.var(-1, keepdim=True) + 1e-10).sqrt()
            scored = torch.cat(
                [part.expand_as(hidden) for part in (hidden, hidden.mean(-1, keepdim=True), spread)], 1
            )
        shares = self._score_out(self._score_in(scored).tanh()).softmax(-1)
        mean = (shares * hidden).sum(-1)
        deviation = ((shares * hidden**2).sum(-1) - mean**2).clamp(min=1e-9).sqrt()
        return self._out_norm(self._out(self._norm(torch.cat([mean, deviation], 1))))[0]

    def _mel(self, samples: Samples) -> Tensor:
        high_pass = scipy.signal.butter(2, _LOWEST_HERTZ, "highpass", fs=self.sample_rate, output="sos")
        sound = scipy.signal.sosfilt(high_pass, samples).astype(np.float32)
        sound /= max(np.sqrt(np.mean(sound**2)) / _LEVEL, np.abs(sound).max(), 1e-9)
        keys = ("num_mels", "n_fft", "hop_size", "win_size", "fmin", "fmax")
        return log_mel_spectrogram(sound, self.sample_rate, *(self._config[key] for key in keys)).T[None]

    def _block(self, name: str, dilation: int) -> Step:
        first, last = (
            self._unit(f"{name}.Conv1dReluBn{n}.conv", f"{name}.Conv1dReluBn{n}.bn") for n in (1, 2)
        )
        inner = f"{name}.Res2Conv1dReluBn"
        units = [self._unit(f"{inner}.convs.{n}", f"{inner}.bns.{n}", dilation) for n in range(_SPLITS - 1)]
        squeeze, excite = (self._weights.linear(f"spk_emb.{name}.SE_Connect.linear{n}") for n in (1, 2))

        def run(signal: Tensor) -> Tensor:
            parts = list(first(signal).chunk(_SPLITS, 1))
            for n, unit in enumerate(units):
                parts[n] = unit(parts[n] + parts[n - 1] if n else parts[n])
            hidden = last(torch.cat(parts, 1))
            return signal + hidden * excite(relu(squeeze(hidden.mean(-1)))).sigmoid()[..., None]

        return run

    def _unit(self, convolution: str, norm_name: str, dilation: int = 1) -> Step:
        weight, norm = self._weights.put(f"spk_emb.{convolution}.weight"), self._batch_norm(norm_name)
        return lambda signal: norm(relu(conv1d(signal, weight, padding="same", dilation=dilation)))

    def _batch_norm(self, name: str) -> Step:
        mean, variance = (self._weights.put(f"spk_emb.{name}.running_{part}") for part in ("mean", "var"))
        return partial(batch_norm, running_mean=mean, running_var=variance, **self._pair(name))

    def _pair(self, name: str) -> dict[str, Any]:
        return {part: self._weights.put(f"spk_emb.{name}.{part}") for part in ("weight", "bias")}
