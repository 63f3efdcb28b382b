"""Implements a causal DAC with sliding-window transformers around its quantiser.

Its sizes come from its tensors.
"""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.codec.sliding_window import SlidingWindowTransformer
from omnibus_services.engine.codec.streaming import encode_in_chunks
from omnibus_services.engine.convolutions import (
    Layer,
    chain,
    convnext,
    convolution,
    load_snake,
    residual,
    stateless,
    upsampling,
)
from omnibus_services.engine.layers.codebooks import ResidualQuantizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import (
    META_LLAMA_KEYS,
    Transformer,
    TransformerConfig,
    rotary_frequencies,
)
from omnibus_services.runtime.jobs import Call
from omnibus_services.voices.voice import ReferenceEncoder

_HEAD_DIM = 64
_FRAMES_PER_CALL = 16


def load_quantizer(weights: Weights) -> ResidualQuantizer:
    weights.rename({r"^generator\.": ""} | META_LLAMA_KEYS)
    groups = (f"quantizer.{name}.quantizers" for name in ("semantic_quantizer", "quantizer"))
    return ResidualQuantizer(
        weights, [f"{group}.{n}" for group in groups for n in range(weights.count(group))]
    )


class _CodecBase:
    sample_rate = 44_100
    frame_samples = 2048

    def __init__(self, weights: Weights, slots: int) -> None:
        self.conv_state = ConvState(weights.placement, slots)
        self._weights = weights

    def _transformer(self, name: str, window: int) -> Layer:
        weights = self._weights
        layers = weights.count(f"{name}.layers")
        heads = len(weights.take(f"{name}.norm.weight")) // _HEAD_DIM
        frequencies, windows = rotary_frequencies(10_000, _HEAD_DIM), dict.fromkeys(range(layers), window)
        transformer_config = TransformerConfig(
            layers, heads, heads, _HEAD_DIM, 1e-5, frequencies, windows=windows, interleaved=True
        )
        weights.skip(f"{name}.freqs_cis", f"{name}.causal_mask")
        return SlidingWindowTransformer(self.conv_state, Transformer(transformer_config, weights, name))

    def _residual_units(self, name: str, first: int) -> Layer:
        return chain(
            *(
                residual(
                    load_snake(self._weights, f"{name}.{n}.block.0"),
                    convolution(self.conv_state, *self._conv_weights(f"{name}.{n}.block.1"), dilation),
                    load_snake(self._weights, f"{name}.{n}.block.2"),
                    convolution(self.conv_state, *self._conv_weights(f"{name}.{n}.block.3")),
                )
                for n, dilation in enumerate((1, 3, 9), first)
            )
        )

    def _conv_weights(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights.take_weight_norm(f"{name}.conv"), self._weights.take(f"{name}.conv.bias")


class FishCodecDecoder(_CodecBase):
    lag = 0

    def __init__(self, weights: Weights, quantizer: ResidualQuantizer, slots: int) -> None:
        super().__init__(weights, slots)
        self.codebooks, self.frame_width = quantizer.codebooks, len(quantizer.codebooks.sizes)
        self._max_codes = weights.placement.put(torch.tensor(self.codebooks.sizes) - 1)
        layers = [self._transformer("quantizer.post_module", 128)]
        for name in (f"quantizer.upsample.{n}" for n in (0, 1)):
            layers += [
                upsampling(self.conv_state, *weights.pair(f"{name}.0.conv"), 2),
                convnext(self.conv_state, weights, f"{name}.1"),
            ]
        layers.append(convolution(self.conv_state, *self._conv_weights("decoder.model.0")))
        for n, stride in enumerate((8, 8, 4, 2), 1):
            name = f"decoder.model.{n}.block"
            layers += [
                load_snake(self._weights, f"{name}.0"),
                upsampling(self.conv_state, *self._conv_weights(f"{name}.1"), stride),
                self._residual_units(name, 2),
            ]
        self._layers = chain(
            *layers,
            load_snake(self._weights, "decoder.model.5"),
            convolution(self.conv_state, *self._conv_weights("decoder.model.6")),
        )

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        # All codebooks share one head, which has more codes than the later codebooks do.
        return self._layers(self.codebooks(frames.minimum(self._max_codes)), slots)[..., 0].tanh()


class FishReferenceEncoder(_CodecBase, ReferenceEncoder):
    def __init__(self, model: str, weights: Weights, quantizer: ResidualQuantizer) -> None:
        super().__init__(weights, 0)
        self.model = model
        layers = [convolution(self.conv_state, *self._conv_weights("encoder.block.0"))]
        for n, stride in enumerate((2, 4, 8, 8), 1):
            name = f"encoder.block.{n}.block"
            layers += [
                self._residual_units(name, 0),
                load_snake(self._weights, f"{name}.3"),
                convolution(self.conv_state, *self._conv_weights(f"{name}.4"), stride=stride),
            ]
        layers += [
            self._transformer(f"{name}.5", 512),
            load_snake(self._weights, "encoder.block.5"),
            convolution(self.conv_state, *self._conv_weights("encoder.block.6")),
        ]
        for name in (f"quantizer.downsample.{n}" for n in (0, 1)):
            layers += [
                convolution(self.conv_state, *weights.pair(f"{name}.0.conv"), stride=2),
                convnext(self.conv_state, weights, f"{name}.1"),
            ]
        self._layers = chain(*layers, self._transformer("quantizer.pre_module", 128), stateless(quantizer))

    def encode(self, samples: Samples, mode: str) -> Generator[Call, Any, Any]:
        padded = np.pad(samples, (0, -len(samples) % self.frame_samples))
        return (
            yield from encode_in_chunks(
                self._layers, self.conv_state, padded, _FRAMES_PER_CALL * self.frame_samples
            )
        )
