"""Implements the ECAPA-TDNN that turns reference audio into the cloning vocoder's speaker embedding."""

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
from omnibus_services.omni.hyperclovax.archives import TorchServeArchive
from omnibus_services.runtime.jobs import Call
from omnibus_services.voices.voice import ReferenceEncoder

_TARGET_RMS, _HIGH_PASS_HERTZ = 10 ** (-26 / 20), 70
_RES2_SCALE = 8

_Transform = Callable[[Tensor], Tensor]


class EcapaSpeakerEncoder(ReferenceEncoder):
    def __init__(self, model: str, archive: TorchServeArchive) -> None:
        self._config = config = archive.config
        self._weights = archive.weights
        self.model = model
        self.sample_rate: int = config["sampling_rate"]
        self._first = self._conv_relu_bn("layer1.conv", "layer1.bn")
        self._blocks = [self._se_res2_block(f"layer{dilation}", dilation) for dilation in (2, 3, 4)]
        self._aggregate, self._attention_in, self._attention_out = (
            partial(conv1d, **self._weight_and_bias(name))
            for name in ("conv", "pooling.linear1", "pooling.linear2")
        )
        self._norm, self._out_norm = self._batch_norm("bn"), self._batch_norm("bn_out")
        self._out = self._weights.linear("spk_emb.linear")

    def encode(self, samples: Samples, mode: str) -> Generator[Call, Any, Tensor]:
        embedding: Tensor = yield Call(self._embed, samples)
        return embedding

    @torch.inference_mode()
    def _embed(self, samples: Samples) -> Tensor:
        hidden, outputs = self._first(self._weights.placement.put(self._mel(samples))), []
        for block in self._blocks:
            outputs.append(hidden := block(hidden))
        hidden = attention_input = relu(self._aggregate(torch.cat(outputs, 1)))
        if self._config["global_context_att"]:
            global_std = (hidden.var(-1, keepdim=True) + 1e-10).sqrt()
            attention_input = torch.cat(
                [part.expand_as(hidden) for part in (hidden, hidden.mean(-1, keepdim=True), global_std)], 1
            )
        attention = self._attention_out(self._attention_in(attention_input).tanh()).softmax(-1)
        mean = (attention * hidden).sum(-1)
        std = ((attention * hidden**2).sum(-1) - mean**2).clamp(min=1e-9).sqrt()
        return self._out_norm(self._out(self._norm(torch.cat([mean, std], 1))))[0]

    def _mel(self, samples: Samples) -> Tensor:
        high_pass = scipy.signal.butter(2, _HIGH_PASS_HERTZ, "highpass", fs=self.sample_rate, output="sos")
        audio = scipy.signal.sosfilt(high_pass, samples).astype(np.float32)
        audio /= max(np.sqrt(np.mean(audio**2)) / _TARGET_RMS, np.abs(audio).max(), 1e-9)
        keys = ("num_mels", "n_fft", "hop_size", "win_size", "fmin", "fmax")
        return log_mel_spectrogram(audio, self.sample_rate, *(self._config[key] for key in keys)).T[None]

    def _se_res2_block(self, name: str, dilation: int) -> _Transform:
        first, last = (
            self._conv_relu_bn(f"{name}.Conv1dReluBn{n}.conv", f"{name}.Conv1dReluBn{n}.bn") for n in (1, 2)
        )
        inner = f"{name}.Res2Conv1dReluBn"
        branches = [
            self._conv_relu_bn(f"{inner}.convs.{n}", f"{inner}.bns.{n}", dilation)
            for n in range(_RES2_SCALE - 1)
        ]
        squeeze, excite = (self._weights.linear(f"spk_emb.{name}.SE_Connect.linear{n}") for n in (1, 2))

        def run(signal: Tensor) -> Tensor:
            parts = list(first(signal).chunk(_RES2_SCALE, 1))
            for n, branch in enumerate(branches):
                parts[n] = branch(parts[n] + parts[n - 1] if n else parts[n])
            hidden = last(torch.cat(parts, 1))
            return signal + hidden * excite(relu(squeeze(hidden.mean(-1)))).sigmoid()[..., None]

        return run

    def _conv_relu_bn(self, convolution: str, norm_name: str, dilation: int = 1) -> _Transform:
        weight, norm = self._weights.put(f"spk_emb.{convolution}.weight"), self._batch_norm(norm_name)
        return lambda signal: norm(relu(conv1d(signal, weight, padding="same", dilation=dilation)))

    def _batch_norm(self, name: str) -> _Transform:
        mean, variance = (self._weights.put(f"spk_emb.{name}.running_{part}") for part in ("mean", "var"))
        return partial(batch_norm, running_mean=mean, running_var=variance, **self._weight_and_bias(name))

    def _weight_and_bias(self, name: str) -> dict[str, Any]:
        return {part: self._weights.put(f"spk_emb.{name}.{part}") for part in ("weight", "bias")}
