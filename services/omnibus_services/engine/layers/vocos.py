"""Implements Vocos: centred ConvNeXt blocks, and a head that predicts a spectrum and inverts it.

Signals are [rows, time, channels], and all sizes are read from the tensors.
"""

import torch
from torch import Tensor
from torch.nn.functional import conv1d, fold, gelu

from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.layers.norm import load_layer_norm
from omnibus_services.engine.layers.padding import valid_frames
from omnibus_services.engine.loading.weights import Weights

_TAPS = 7
_NORM_EPS = 1e-6
_MAX_MAGNITUDE = 100  # This bounds each bin of the spectrum.


class VocosBackbone:
    def __init__(self, weights: Weights, name: str) -> None:
        self._embed = _convolution(weights, f"{name}.embed")
        self._norm = load_layer_norm(weights, f"{name}.norm", _NORM_EPS)
        blocks = [f"{name}.convnext.{n}" for n in range(weights.count(f"{name}.convnext"))]
        self._blocks = [
            (_convolution(weights, f"{each}.dwconv"), convnext_mlp(weights, each)) for each in blocks
        ]
        self._final_norm = load_layer_norm(weights, f"{name}.final_layer_norm", _NORM_EPS)
        self.context = _TAPS // 2 * (1 + len(blocks))  # An output depends on this many frames on each side.

    def __call__(self, signal: Tensor, lengths: Tensor | None = None) -> Tensor:
        """With `lengths`, the rows are padded, and each one equals itself alone."""

        def masked(hidden: Tensor) -> Tensor:
            return hidden if lengths is None else hidden * valid_frames(hidden, lengths)

        hidden = self._norm(self._embed(masked(signal)))
        for depthwise, mlp in self._blocks:
            hidden = mlp(depthwise(masked(hidden))).add_(hidden)
        return self._final_norm(hidden)


class Vocos:
    """The vocoder, with `same` padding: each frame gives `hop` samples."""

    def __init__(self, weights: Weights, hop: int) -> None:
        self._backbone, self._out = VocosBackbone(weights, "backbone"), weights.linear("head.out")
        self._window, self._hop = weights.put("head.istft.window"), hop
        self._margin = (len(self._window) - hop) // 2
        self.context = self._backbone.context + -(-self._margin // hop)

    def __call__(self, mels: Tensor, span: slice) -> Tensor:
        """Return the samples of a span of the frames, as [rows, samples]."""
        waves = inverse_fft(self._out(self._backbone(mels))) * self._window
        envelope = self._overlap_add(self._window.square().expand_as(waves[:1]))
        kept = slice(self._margin + span.start * self._hop, self._margin + span.stop * self._hop)
        return self._overlap_add(waves)[:, kept] / envelope[:, kept]

    def _overlap_add(self, waves: Tensor) -> Tensor:
        _, frames, size = waves.shape
        return fold(waves.mT, (1, (frames - 1) * self._hop + size), (1, size), stride=(1, self._hop))[:, 0, 0]


def convnext_mlp(weights: Weights, name: str) -> Linear:
    """Build all that follows a ConvNeXt block's depthwise convolution, but for the skip connection."""
    norm = load_layer_norm(weights, f"{name}.norm", _NORM_EPS)
    up_proj = weights.linear(f"{name}.pwconv1")
    down_proj = weights.linear(f"{name}.pwconv2", scale=weights.take(f"{name}.gamma"))
    return lambda signal: down_proj(gelu(up_proj(norm(signal))))


def inverse_fft(spectra: Tensor) -> Tensor:
    """Map each frame's log magnitudes and phases to its window of samples."""
    magnitudes, phases = spectra.chunk(2, -1)
    waves: Tensor = torch.fft.irfft(torch.polar(magnitudes.exp().clamp(max=_MAX_MAGNITUDE), phases))
    return waves


def _convolution(weights: Weights, name: str) -> Linear:
    weight, bias = map(weights.placement.put, weights.pair(name))
    return lambda signal: (
        conv1d(signal.mT, weight, bias, padding=_TAPS // 2, groups=signal.shape[2] // weight.shape[1]).mT
    )
