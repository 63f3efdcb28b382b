"""Implements the HiFT vocoder, which filters the harmonics of a predicted pitch.

Signals are [rows, channels, time]. Widths and kernel sizes come from the weights.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv1d, conv_transpose1d, elu, interpolate, leaky_relu, linear, pad

from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.codec.segments import Decoding, WindowedVocoder
from omnibus_services.engine.convolutions import chain, residual
from omnibus_services.engine.layers.padding import valid_frames
from omnibus_services.engine.layers.snake import snake_activation
from omnibus_services.engine.loading.device import make_generator
from omnibus_services.engine.loading.weights import Weights

RATE, SAMPLES_PER_MEL = 24_000, 480
_STRIDES, _N_FFT, _HOP = (8, 5, 3), 16, 4
_HARMONICS, _VOICED_HERTZ = 9, 10
_NOISE_MELS = 400  # The noise repeats after this many mel frames.
# In the centred form, a sample depends on this many mel frames on each side at the input of each stage.
_STAGE_CONTEXTS = (16, 4, 2)

_Module = Callable[[Tensor], Tensor]


class CausalHiFT:
    """Decodes any chunk of a stream, given the phase that the stream has reached."""

    # A sample depends on this many mel frames before and after it, apart from the phase of its harmonics.
    left_context, right_context = 40, 5

    def __init__(self, weights: Weights) -> None:
        self._network = _HiFT(weights, causal=True)

    def __call__(
        self, mels: Tensor, starts: Tensor, anchors: Tensor, cycles: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the audio, and the cycles that the pitch has made by the end of each mel frame.

        Each row begins at `starts` in its stream, and has made `cycles` before its mel frame `anchors`.
        """
        pitch = self._network.predict_pitch(mels)
        indexes = torch.arange(mels.shape[2], device=mels.device)
        increments = pitch * SAMPLES_PER_MEL / RATE
        before = (increments * (indexes < anchors[:, None])).sum(1)
        cycles = increments.cumsum(1) + (cycles - before)[:, None]
        source = self._network.make_source(pitch, cycles[..., None], starts[:, None] + indexes)
        return self._network.apply_filter(mels, source, slice(0, mels.shape[2])), cycles


class CentredHiFT:
    """Streams a whole segment's audio in batched calls. The chunks join into the samples of one pass."""

    def __init__(self, weights: Weights) -> None:
        self._network, placement = _HiFT(weights, causal=False), weights.placement
        self._pitch = PaddedBatch(self._predict_pitch, placement, "Pitch")
        self._windows = WindowedVocoder(self._decode, _STAGE_CONTEXTS[0], RATE / SAMPLES_PER_MEL, placement)

    def __call__(self, mels: Tensor) -> Decoding:
        """`mels` is [frames, bands], on the host. The phase runs through all of them, so it comes first."""
        pitch = yield from self._pitch(len(mels), mels=mels)
        cycles = (pitch * SAMPLES_PER_MEL / RATE).cumsum(0)
        yield from self._windows(torch.column_stack([mels, pitch, cycles, torch.arange(len(mels))]))

    def _predict_pitch(self, mels: Tensor, lengths: Tensor) -> Tensor:
        return self._network.predict_pitch(mels.mT, valid_frames(mels, lengths).mT)

    def _decode(self, frames: Tensor, span: slice) -> Tensor:
        pitch, cycles, positions = frames[..., -3:].unbind(2)
        cycles = interpolate(cycles[:, None], scale_factor=SAMPLES_PER_MEL, mode="linear")
        source = self._network.make_source(pitch, cycles.view(*pitch.shape, -1), positions.long())
        return self._network.apply_filter(frames[..., :-3].mT.float(), source, span)


class _HiFT:
    def __init__(self, weights: Weights, causal: bool) -> None:
        weights.rename({r"^generator\.": ""})
        self._weights, self._causal, put = weights, causal, weights.placement.put
        # These run in float64: rounding errors accumulate in the phase, on which all chunks must agree.
        self._pitch_layers = [
            self._convolution(f"f0_predictor.condnet.{n}", looks_ahead=not n, dtype=torch.float64)
            for n in range(0, 10, 2)
        ]
        self._pitch_out = [put(tensor).double() for tensor in weights.pair("f0_predictor.classifier")]
        self._merge_harmonics = weights.linear("m_source.l_linear")
        draw = torch.rand if causal else torch.randn  # Each form gets the noise that its makers give it.
        self._noise = put(draw(_NOISE_MELS, SAMPLES_PER_MEL, _HARMONICS, generator=make_generator(0)))
        self._window = put(torch.hann_window(_N_FFT))
        self._conv_pre = self._convolution("conv_pre", looks_ahead=True)
        self._conv_post = self._convolution("conv_post")
        self._stages = [
            (
                self._upsampling(f"ups.{n}", stride),
                self._convolution(f"source_downs.{n}", stride=math.prod(_STRIDES[n + 1 :])),
                self._block(f"source_resblocks.{n}"),
                [self._block(f"resblocks.{3 * n + kernel}") for kernel in range(3)],
            )
            for n, stride in enumerate(_STRIDES)
        ]

    def predict_pitch(self, mels: Tensor, mask: Tensor | int = 1) -> Tensor:
        """Return the pitch of each mel frame, in hertz."""
        signal = mels.double()
        for layer in self._pitch_layers:
            signal = elu(layer(signal)) * mask
        return linear(signal.mT, *self._pitch_out).abs()[..., 0]

    def make_source(self, pitch: Tensor, cycles: Tensor, positions: Tensor) -> Tensor:
        """Return the source's spectrum. `cycles` has one value for each mel frame, or for each sample."""
        multiples = torch.arange(1, _HARMONICS + 1, device=pitch.device)
        waves = 0.1 * torch.sin(2 * math.pi * (cycles[..., None] * multiples % 1)).float()
        voiced, noise = pitch[..., None, None] > _VOICED_HERTZ, self._noise[positions % _NOISE_MELS]
        source = self._merge_harmonics(torch.where(voiced, waves + 0.003 * noise, 0.1 / 3 * noise)).tanh()
        spectrum = torch.stft(source.flatten(1), _N_FFT, _HOP, window=self._window, return_complex=True)
        return torch.cat([spectrum.real, spectrum.imag], 1)

    def apply_filter(self, mels: Tensor, source: Tensor, span: slice) -> Tensor:
        """Return the samples of the mel frames in `span`. Each stage drops the context that it can."""
        signal, offset, rate, spectra = self._conv_pre(mels), 0, 1, math.prod(_STRIDES)
        for stride, context, (upsample, source_down, source_block, blocks) in zip(
            _STRIDES, _STAGE_CONTEXTS, self._stages, strict=True
        ):
            start, stop = max(span.start - context, 0), span.stop + context
            signal = upsample(leaky_relu(signal[..., (start - offset) * rate : (stop - offset) * rate], 0.1))
            offset, rate = start, rate * stride
            if rate == spectra:  # A centred STFT has one more frame.
                signal = pad(signal, (1, 0), "reflect")
            signal = signal + source_block(source_down(source[..., start * spectra : stop * spectra + 1]))
            signal = torch.stack([block(signal) for block in blocks]).mean(0)
        magnitudes, phases = self._conv_post(leaky_relu(signal)).chunk(2, 1)
        spectrum = torch.polar(magnitudes.exp().clamp(max=100), phases.sin())
        samples = torch.istft(spectrum, _N_FFT, _HOP, window=self._window).clamp(-0.99, 0.99)
        return samples[:, (span.start - offset) * SAMPLES_PER_MEL : (span.stop - offset) * SAMPLES_PER_MEL]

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

    def _upsampling(self, name: str, stride: int) -> _Module:
        if self._causal:
            return chain(partial(torch.repeat_interleave, repeats=stride, dim=2), self._convolution(name))
        weight, bias = self._weight_and_bias(name)
        return lambda signal: conv_transpose1d(signal, weight, bias, stride, (weight.shape[2] - stride) // 2)

    def _convolution(
        self,
        name: str,
        dilation: int = 1,
        stride: int = 1,
        looks_ahead: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> _Module:
        weight, bias = (tensor.to(dtype) for tensor in self._weight_and_bias(name))
        padding = stride - 1 if stride > 1 else (weight.shape[2] - 1) * dilation
        if not self._causal:
            return lambda signal: conv1d(signal, weight, bias, stride, padding // 2, dilation)
        return lambda signal: conv1d(
            pad(signal, (0, padding) if looks_ahead else (padding, 0)), weight, bias, stride, 0, dilation
        )

    def _weight_and_bias(self, name: str) -> tuple[Tensor, Tensor]:
        weights = self._weights
        plain = f"{name}.weight" in weights
        weight = weights.take(f"{name}.weight") if plain else weights.take_weight_norm(name)
        return weights.placement.put(weight), weights.put(f"{name}.bias")
