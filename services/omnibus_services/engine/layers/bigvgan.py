"""Implements the BigVGAN vocoder, as layers that each know their receptive field, so that any chunk can be
decoded.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, conv_transpose1d, pad

from omnibus.errors import SetupError
from omnibus_services.engine.codec.chunked_decode import ChunkLayer, decode_chunk, input_context
from omnibus_services.engine.codec.segments import WindowedVocoder
from omnibus_services.engine.convolutions import chain, residual
from omnibus_services.engine.layers.snake import snake_activation
from omnibus_services.engine.loading.weights import Weights

# An anti-aliased activation resamples to twice the rate and back, with 12-tap filters.
_FILTER_CONTEXT = 5


class BigVGAN:
    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Weights,
        centred_input: bool = False,
        upsample_padding: str = "constant",
    ) -> None:
        """`config` and the tensors have NVIDIA's names, and `config` may also say `causal`.

        A causal one may still centre its first convolution, and pad its upsamplers in any of torch's modes.
        """
        if (config["resblock"], config["activation"]) != ("1", "snakebeta"):
            raise SetupError("The vocoder's resblock must be 1, and its activation snakebeta.")
        self._weights, self._upsample_padding = weights, upsample_padding
        self._causal, self._log_scale = config.get("causal", False), config["snake_logscale"]
        self.hop_length: int = math.prod(config["upsample_rates"])
        self.layers = [self._convolution("conv_pre", centred=centred_input)]
        dilations = config["resblock_dilation_sizes"]
        for stage, rate in enumerate(config["upsample_rates"]):
            blocks = [
                self._amp_block(f"resblocks.{stage * len(dilations) + n}", block_dilations)
                for n, block_dilations in enumerate(dilations)
            ]
            self.layers += [self._upsampling(f"ups.{stage}.0", rate), _mean(blocks)]
        clip = torch.tanh if config.get("use_tanh_at_final", True) else partial(torch.clamp, min=-1, max=1)
        self.layers.append(
            _chain(
                self._activation("activation_post"), self._convolution("conv_post"), ChunkLayer(clip, 0, 0)
            )
        )
        # A frame's samples depend on at most this many frames before it and after it.
        self.left_context, self.right_context = input_context(self.layers)

    def __call__(self, frames: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        """Map [rows, channels, time] to [rows, samples]: those of the frames from `start` to `stop`.

        The other frames are context, which costs less than frames that are decoded.
        """
        stop = frames.shape[-1] if stop is None else stop
        return decode_chunk(self.layers, frames, start * self.hop_length, stop * self.hop_length)[:, 0]

    def in_windows(self, sample_rate: int) -> WindowedVocoder:
        """Return the form that streams a sentence's [frames, channels]."""
        return WindowedVocoder(
            lambda frames, span: self(frames.mT, span.start, span.stop),
            max(self.left_context, self.right_context),
            sample_rate / self.hop_length,
            self._weights.placement,
        )

    def _amp_block(self, name: str, dilations: list[int]) -> ChunkLayer:
        pairs = (
            _chain(
                self._activation(f"{name}.activations.{2 * n}"),
                self._convolution(f"{name}.convs1.{n}", dilation),
                self._activation(f"{name}.activations.{2 * n + 1}"),
                self._convolution(f"{name}.convs2.{n}"),
            )
            for n, dilation in enumerate(dilations)
        )
        return _chain(*map(_residual, pairs))

    def _convolution(self, name: str, dilation: int = 1, centred: bool = False) -> ChunkLayer:
        weight, bias = self._weight_and_bias(name)
        span = (weight.shape[-1] - 1) * dilation
        if self._causal and not centred:
            return ChunkLayer(
                lambda signal: conv1d(pad(signal, (span, 0)), weight, bias, dilation=dilation), span, 0
            )
        return ChunkLayer(
            partial(conv1d, weight=weight, bias=bias, padding=span // 2, dilation=dilation),
            span // 2,
            span // 2,
        )

    def _upsampling(self, name: str, rate: int) -> ChunkLayer:
        weight, bias = self._weight_and_bias(name)
        taps, run = weight.shape[-1], partial(conv_transpose1d, weight=weight, bias=bias, stride=rate)
        if self._causal:
            left_context = math.ceil(taps / rate) - 1
            return ChunkLayer(
                lambda signal: run(pad(signal, (left_context, 0), self._upsample_padding))[..., rate:-rate],
                left_context,
                0,
                rate,
            )
        trim = math.ceil((taps - rate) / 2)
        centred = partial(run, padding=trim, output_padding=(taps - rate) % 2)
        return ChunkLayer(centred, (taps - 1 - trim) // rate + 1, math.ceil(trim / rate), rate)

    def _activation(self, name: str) -> ChunkLayer:
        weights = self._weights
        alpha, beta = (weights.put(f"{name}.act.{part}")[:, None] for part in ("alpha", "beta"))
        alpha, beta = (alpha.exp(), beta.exp()) if self._log_scale else (alpha, beta)
        snake, channels = snake_activation(weights.placement, alpha, beta), len(alpha)
        up, down = (
            weights.put(f"{name}.{part}.filter").expand(channels, -1, -1).contiguous()
            for part in ("upsample", "downsample.lowpass")
        )

        def run(signal: Tensor) -> Tensor:
            padded = pad(signal, (5, 5), "replicate")
            upsampled = 2 * conv_transpose1d(padded, up, stride=2, groups=channels)[..., 15:-15]
            return conv1d(pad(snake(upsampled), (5, 6), "replicate"), down, stride=2, groups=channels)

        return ChunkLayer(run, _FILTER_CONTEXT, _FILTER_CONTEXT)

    def _weight_and_bias(self, name: str) -> tuple[Tensor, Tensor | None]:
        weights = self._weights
        bias = weights.put(f"{name}.bias") if f"{name}.bias" in weights else None
        return weights.placement.put(weights.take_weight_norm(name)), bias


def _chain(*layers: ChunkLayer) -> ChunkLayer:
    return _combine(chain(*(layer.run for layer in layers)), layers, sum)


def _residual(branch: ChunkLayer) -> ChunkLayer:
    return ChunkLayer(residual(branch.run), branch.left_context, branch.right_context)


def _mean(branches: list[ChunkLayer]) -> ChunkLayer:
    return _combine(
        lambda signal: torch.stack([branch.run(signal) for branch in branches]).mean(0), tuple(branches), max
    )


def _combine(
    run: Callable[[Tensor], Tensor],
    parts: tuple[ChunkLayer, ...],
    combine_contexts: Callable[[list[int]], int],
) -> ChunkLayer:
    return ChunkLayer(
        run,
        combine_contexts([part.left_context for part in parts]),
        combine_contexts([part.right_context for part in parts]),
    )
