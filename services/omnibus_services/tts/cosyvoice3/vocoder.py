"""HiFT: harmonics of a predicted pitch, shaped into a spectrum. Signals are [rows, channels, time]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import conv1d, elu, leaky_relu, linear, pad

from omnibus_services.engine.convolutions import chain, residual
from omnibus_services.engine.layers.snake import snake_activation
from omnibus_services.engine.loading.device import make_generator
from omnibus_services.engine.loading.weights import Weights

RATE, MEL_SAMPLES = 24_000, 480
BEHIND, AHEAD = 32, 5  # the mels that a sample depends on, but for the phase of its harmonics
_STRIDES, _FFT, _HOP = (8, 5, 3), 16, 4
_HARMONICS, _VOICED_HERTZ = 9, 10
_NOISE_MELS = 400  # after which the noise repeats

Layer = Callable[[Tensor], Tensor]


def noise_table() -> Tensor:
    return torch.rand(_NOISE_MELS, MEL_SAMPLES, _HARMONICS, generator=make_generator(0))


class Vocoder:
    def __init__(self, weights: Weights) -> None:
        weights.rename({r"^generator\.": ""})
        self._weights, put = weights, weights.placement.put
        # In float64, since its rounding adds up in the phase, which every chunk must find the same.
        self._pitch_layers = [
            self._convolution(f"f0_predictor.condnet.{n}", looks_ahead=not n, dtype=torch.float64)
            for n in range(0, 10, 2)
        ]
        self._pitch_out = [put(each).double() for each in weights.pair("f0_predictor.classifier")]
        self._mix = weights.linear("m_source.l_linear")
        self._noise, self._window = put(noise_table()), put(torch.hann_window(_FFT))
        self._first, self._last = (
            self._convolution("conv_pre", looks_ahead=True),
            self._convolution("conv_post"),
        )
        self._stages = [
            (
                self._convolution(f"ups.{n}"),
                self._convolution(f"source_downs.{n}", stride=math.prod(_STRIDES[n + 1 :])),
                self._block(f"source_resblocks.{n}"),
                [self._block(f"resblocks.{3 * n + kernel}") for kernel in range(3)],
            )
            for n in range(len(_STRIDES))
        ]

    def __call__(self, mels: Tensor, places: Tensor) -> Tensor:
        """The sound of some neighbouring `places` of each row's mels, which go back to its start."""
        rows = torch.arange(len(mels), device=mels.device)[:, None]
        pitch = self._pitch(mels.double())
        multiples = torch.arange(1, _HARMONICS + 1, device=mels.device)
        turns = (pitch * multiples * MEL_SAMPLES / RATE).cumsum(1) % 1
        waves, voiced = (
            0.1 * torch.sin(2 * math.pi * turns[rows, places, None]).float(),
            pitch[rows, places, None] > _VOICED_HERTZ,
        )
        noise = self._noise[places % _NOISE_MELS]
        source = self._mix(torch.where(voiced, waves + 0.003 * noise, 0.1 / 3 * noise)).tanh().flatten(1)
        spectrum = torch.stft(source, _FFT, _HOP, window=self._window, return_complex=True)
        return self._shaped(mels[rows, :, places].mT, torch.cat([spectrum.real, spectrum.imag], 1))

    def _pitch(self, signal: Tensor) -> Tensor:
        for layer in self._pitch_layers:
            signal = elu(layer(signal))
        return linear(signal.mT, *self._pitch_out).abs()

    def _shaped(self, mels: Tensor, source: Tensor) -> Tensor:
        signal = self._first(mels)
        for stride, (smooth, source_in, source_block, blocks) in zip(_STRIDES, self._stages, strict=True):
            signal = smooth(leaky_relu(signal, 0.1).repeat_interleave(stride, 2))
            if stride == _STRIDES[-1]:  # a centred STFT has one frame more
                signal = pad(signal, (1, 0), "reflect")
            signal = signal + source_block(source_in(source))
            signal = torch.stack([block(signal) for block in blocks]).mean(0)
        magnitudes, phases = self._last(leaky_relu(signal)).chunk(2, 1)
        spectrum = torch.polar(magnitudes.exp().clamp(max=100), phases.sin())
        return torch.istft(spectrum, _FFT, _HOP, window=self._window).clamp(-0.99, 0.99)

    def _block(self, name: str) -> Layer:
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

    def _snake(self, name: str) -> Layer:
        alpha = self._weights.put(f"{name}.alpha")[:, None]
        return snake_activation(self._weights.placement, alpha, alpha)

    def _convolution(
        self,
        name: str,
        dilation: int = 1,
        stride: int = 1,
        looks_ahead: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> Layer:
        weights = self._weights
        weight = weights.placement.put(
            weights.take(f"{name}.weight") if f"{name}.weight" in weights else weights.take_weight_norm(name)
        ).to(dtype)
        bias, reach = (
            weights.put(f"{name}.bias").to(dtype),
            stride - 1 if stride > 1 else (weight.shape[2] - 1) * dilation,
        )
        return lambda signal: conv1d(
            pad(signal, (0, reach) if looks_ahead else (reach, 0)), weight, bias, stride, 0, dilation
        )
