"""The codec's decoder: causal upsampling, with a windowed transformer at each rate."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.codec.sliding_window import SlidingWindowTransformer
from omnibus_services.engine.convolutions import Layer, chain, convolution, upsampling
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import Transformer
from omnibus_services.tts.voxtral_tts.network import layout_of


class Decoder:
    lag = 0

    def __init__(self, sizes: dict[str, Any], weights: Weights, slots: int) -> None:
        self.conv_state = conv_state = ConvState(weights.placement, slots)
        depths, strides = (
            [int(n) for n in sizes[f"decoder_{key}_str"].split(",")]
            for key in ("transformer_lengths", "convs_strides")
        )
        self.sample_rate: int = sizes["sampling_rate"]
        self.frame_samples: int = sizes["pretransform_patch_size"] * math.prod(strides)
        self.frame_width: int = 1 + sizes["acoustic_dim"]
        self._levels: int = sizes["acoustic_codebook_size"]
        sums, uses = (
            weights.take(f"quantizer.semantic_codebook.{n}").float()
            for n in ("embedding_sum", "cluster_usage")
        )
        self._meanings = Embedding(sums / uses.clamp(min=1e-5)[:, None], weights.placement)

        # From 1, as the makers' code has them, and not from the ratio, as is usual.
        slopes = weights.placement.put(2 ** (-8 * torch.arange(sizes["n_heads"]) / sizes["n_heads"]))
        layers: list[Layer] = []
        for stage, (depth, stride) in enumerate(zip(depths, strides, strict=True)):
            weight = weights.take_weight_norm(f"decoder_blocks.{2 * stage}.conv")
            layers.append(
                upsampling(conv_state, weight, None, stride)
                if stage
                else convolution(conv_state, weight, None, pad_start=_held)
            )
            halvings = (
                len(strides) - 1 - stage if sizes.get("half_attn_window_upon_downsampling", True) else 0
            )
            layout = replace(
                layout_of(sizes, depth),
                windows=dict.fromkeys(range(depth), 1 + (sizes["attn_sliding_window_size"] >> halvings)),
                qk_norm_eps=sizes.get("qk_norm_eps", 1e-6),
                final_norm=False,
            )
            layers.append(
                SlidingWindowTransformer(
                    conv_state, Transformer(layout, weights, f"decoder_blocks.{2 * stage + 1}"), slopes
                )
            )
        self._layers = chain(
            *layers,
            convolution(conv_state, weights.take_weight_norm("output_proj.conv"), None, pad_start=_mirrored),
        )

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        meanings = self._meanings(frames[..., 0].long())
        values = (frames[..., 1:] * 2 / (self._levels - 1) - 1).to(meanings.dtype)
        return self._layers(torch.cat([meanings, values], -1), slots).flatten(1).clamp(-1, 1)


def _held(signal: Tensor, length: int) -> Tensor:
    return signal[:, :1].expand(-1, length, -1)


def _mirrored(signal: Tensor, length: int) -> Tensor:
    return signal[:, 1 : length + 1].flip(1)
