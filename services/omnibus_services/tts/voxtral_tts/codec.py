"""Implements the codec's decoder: causal upsampling, with a sliding-window transformer at each rate."""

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
from omnibus_services.tts.voxtral_tts.network import build_transformer_config


class VoxtralCodecDecoder:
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
        sums, counts = (
            weights.take(f"quantizer.semantic_codebook.{n}").float()
            for n in ("embedding_sum", "cluster_usage")
        )
        self._embed_semantic = Embedding(sums / counts.clamp(min=1e-5)[:, None], weights.placement)

        # The reference implementation's ALiBi slopes start at 1. Usually they start at their ratio.
        slopes = weights.placement.put(2 ** (-8 * torch.arange(sizes["n_heads"]) / sizes["n_heads"]))
        layers: list[Layer] = []
        for stage, (depth, stride) in enumerate(zip(depths, strides, strict=True)):
            weight = weights.take_weight_norm(f"decoder_blocks.{2 * stage}.conv")
            layers.append(
                upsampling(conv_state, weight, None, stride)
                if stage
                else convolution(conv_state, weight, None, pad_start=_replicate_pad)
            )
            halvings = (
                len(strides) - 1 - stage if sizes.get("half_attn_window_upon_downsampling", True) else 0
            )
            transformer_config = replace(
                build_transformer_config(sizes, depth),
                windows=dict.fromkeys(range(depth), 1 + (sizes["attn_sliding_window_size"] >> halvings)),
                qk_norm_eps=sizes.get("qk_norm_eps", 1e-6),
                final_norm=False,
            )
            layers.append(
                SlidingWindowTransformer(
                    conv_state,
                    Transformer(transformer_config, weights, f"decoder_blocks.{2 * stage + 1}"),
                    slopes,
                )
            )
        self._layers = chain(
            *layers,
            convolution(
                conv_state, weights.take_weight_norm("output_proj.conv"), None, pad_start=_reflect_pad
            ),
        )

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        semantic = self._embed_semantic(frames[..., 0].long())
        acoustic = (frames[..., 1:] * 2 / (self._levels - 1) - 1).to(semantic.dtype)
        return self._layers(torch.cat([semantic, acoustic], -1), slots).flatten(1).clamp(-1, 1)


def _replicate_pad(signal: Tensor, length: int) -> Tensor:
    return signal[:, :1].expand(-1, length, -1)


def _reflect_pad(signal: Tensor, length: int) -> Tensor:
    return signal[:, 1 : length + 1].flip(1)
