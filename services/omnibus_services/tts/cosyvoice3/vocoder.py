"""Implements the HiFT vocoder, which filters the harmonics of a predicted pitch.

Signals are [rows, channels, time].
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import conv1d, elu, leaky_relu, linear, pad

from omnibus_services.engine.convolutions import chain, residual
from omnibus_services.engine.layers.snake import snake_activation
from omnibus_services.engine.loading.device import make_generator
from omnibus_services.engine.loading.weights import Weights

RATE, SAMPLES_PER_MEL = 24_000, 480
# A sample depends on this many mel frames before and after it, apart from the phase of its harmonics.
LEFT_CONTEXT, RIGHT_CONTEXT = 40, 5
_STRIDES, _N_FFT, _HOP = (8, 5, 3), 16, 4
_HARMONICS, _VOICED_HERTZ = 9, 10
_NOISE_MELS = 400  # The noise repeats after this many mel frames.

_Module = Callable[[Tensor], Tensor]


def noise_table() -> Tensor:
    return torch.rand(_NOISE_MELS, SAMPLES_PER_MEL, _HARMONICS, generator=make_generator(0))


class HiFTVocoder:
    def __init__(self, weights: Weights) -> None:
        weights.rename({r"^generator\.": ""})
        self._weights, put = weights, weights.placement.put
        # These run in float64: rounding errors accumulate in the phase, on which all chunks must agree.
        self._pitch_layers = [
            self._convolution(f"f0_predictor.condnet.{n}", looks_ahead=not n, dtype=torch.float64)
            for n in range(0, 10, 2)
        ]
        self._pitch_out = [put(tensor).double() for tensor in weights.pair("f0_predictor.classifier")]
        self._merge_harmonics = weights.linear("m_source.l_linear")
        self._noise, self._window = put(noise_table()), put(torch.hann_window(_N_FFT))
        self._conv_pre = self._convolution("conv_pre", looks_ahead=True)
        self._conv_post = self._convolution("conv_post")
        self._stages = [
            (
                self._convolution(f"ups.{n}"),
                self._convolution(f"source_downs.{n}", stride=math.prod(_STRIDES[n + 1 :])),
                self._block(f"source_resblocks.{n}"),
                [self._block(f"resblocks.{3 * n + kernel}") for kernel in range(3)],
            )
            for n in range(len(_STRIDES))
        ]

    def __call__(
        self, mels: Tensor, starts: Tensor, anchors: Tensor, cycles: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the audio, and the cycles that the pitch has made by the end of each mel frame.

        Each row begins at `starts` in its stream, and has made `cycles` before its mel frame `anchors`.
        """
        pitch = self._predict_pitch(mels.double())
        indexes = torch.arange(mels.shape[2], device=mels.device)
        increments = pitch[..., 0] * SAMPLES_PER_MEL / RATE
        before = (increments * (indexes < anchors[:, None])).sum(1)
        cycles = increments.cumsum(1) + (cycles - before)[:, None]
        multiples = torch.arange(1, _HARMONICS + 1, device=mels.device)
        waves = 0.1 * torch.sin(2 * math.pi * (cycles[..., None, None] * multiples % 1)).float()
        voiced = pitch[..., None] > _VOICED_HERTZ
        noise = self._noise[(starts[:, None] + indexes) % _NOISE_MELS]
        source = (
            self._merge_harmonics(torch.where(voiced, waves + 0.003 * noise, 0.1 / 3 * noise))
            .tanh()
            .flatten(1)
        )
        spectrum = torch.stft(source, _N_FFT, _HOP, window=self._window, return_complex=True)
        return self._apply_filter(mels, torch.cat([spectrum.real, spectrum.imag], 1)), cycles

    def _predict_pitch(self, signal: Tensor) -> Tensor:
        for layer in self._pitch_layers:
            signal = elu(layer(signal))
        return linear(signal.mT, *self._pitch_out).abs()

    def _apply_filter(self, mels: Tensor, source: Tensor) -> Tensor:
        signal = self._conv_pre(mels)
        for stride, (upsample_conv, source_down, source_block, blocks) in zip(
            _STRIDES, self._stages, strict=True
        ):
            signal = upsample_conv(leaky_relu(signal, 0.1).repeat_interleave(stride, 2))
            if stride == _STRIDES[-1]:  # A centred STFT has one more frame.
                signal = pad(signal, (1, 0), "reflect")
            signal = signal + source_block(source_down(source))
            signal = torch.stack([block(signal) for block in blocks]).mean(0)
        magnitudes, phases = self._conv_post(leaky_relu(signal)).chunk(2, 1)
        spectrum = torch.polar(magnitudes.exp().clamp(max=100), phases.sin())
        return torch.istft(spectrum, _N_FFT, _HOP, window=self._window).clamp(-0.99, 0.99)

    def _block(self, name: str) -> _Module:
        units = [
            [
                layer
                for half in (1, 2)
                for layer in (
                    self._snake(f"{name}.activations{half}.{n}"),
                    self._convolution(f"{name}.convs{half}.{n}", dilation if half == 1 else 1),
                )
            ]
            for n, dilation in enumerate((1, 3, 5))
        ]
        return chain(*(residual(*unit) for unit in units))

    def _snake(self, name: str) -> _Module:
        alpha = self._weights.put(f"{name}.alpha")[:, None]
        return snake_activation(self._weights.placement, alpha, alpha)

    def _convolution(
        self,
        name: str,
        dilation: int = 1,
        stride: int = 1,
        looks_ahead: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> _Module:
        weights = self._weights
        weight = weights.placement.put(
            weights.take(f"{name}.weight") if f"{name}.weight" in weights else weights.take_weight_norm(name)
        ).to(dtype)
        bias = weights.put(f"{name}.bias").to(dtype)
        padding = stride - 1 if stride > 1 else (weight.shape[2] - 1) * dilation
        return lambda signal: conv1d(
            pad(signal, (0, padding) if looks_ahead else (padding, 0)), weight, bias, stride, 0, dilation
        )
