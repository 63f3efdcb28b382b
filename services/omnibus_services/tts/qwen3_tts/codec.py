"""Implements the decoder of the 12 Hz codec: codebooks, a sliding-window transformer, and causal
upsampling.
"""

import math
from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.engine.codec.sliding_window import SlidingWindowTransformer
from omnibus_services.engine.convolutions import (
    Layer,
    chain,
    convnext,
    convolution,
    residual,
    snake,
    upsampling,
)
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies

_DILATIONS = (1, 3, 9)
_CONV_CONTEXT = 6  # This is the left context of a convolution with seven taps.


class Qwen3CodecDecoder:
    lag = 0

    def __init__(self, config: dict[str, Any], weights: Weights, slots: int) -> None:
        sizes = config["decoder_config"]
        self.conv_state = ConvState(weights.placement, slots)
        self.sample_rate: int = config["output_sample_rate"]
        self.frame_samples: int = config["decode_upsample_rate"]
        self.frame_width: int = sizes["num_quantizers"]
        self.codebook_size: int = sizes["codebook_size"]
        self._weights = weights

        codebooks = [
            self._codebook("rvq_first", 0),
            *(self._codebook("rvq_rest", n) for n in range(self.frame_width - 1)),
        ]
        self._codebooks = CodebookEmbedding.concatenate(codebooks, weights.placement)
        self._pre_conv = self._convolution("decoder.pre_conv")

        layers, window, head_dim = sizes["num_hidden_layers"], sizes["sliding_window"], sizes["head_dim"]
        heads = sizes["num_attention_heads"], sizes["num_key_value_heads"]
        frequencies = rotary_frequencies(sizes["rope_theta"], head_dim)
        windows = dict.fromkeys(range(layers), window)
        transformer_config = TransformerConfig(
            layers, *heads, head_dim, sizes["rms_norm_eps"], frequencies, windows=windows
        )
        self._transformer = SlidingWindowTransformer(
            self.conv_state, Transformer(transformer_config, weights, "decoder.pre_transformer")
        )
        self._in_proj, self._out_proj = (
            weights.linear(f"decoder.pre_transformer.{n}_proj") for n in ("input", "output")
        )

        ratios, rates = sizes["upsampling_ratios"], sizes["upsample_rates"]
        self._vocoder = chain(
            *(self._upsampler(f"decoder.upsample.{n}", ratio) for n, ratio in enumerate(ratios)),
            self._convolution("decoder.decoder.0"),
            *(self._block(f"decoder.decoder.{n}.block", rate) for n, rate in enumerate(rates, 1)),
            self._snake(f"decoder.decoder.{len(rates) + 1}"),
            self._convolution(f"decoder.decoder.{len(rates) + 2}"),
        )
        self._vocoder_context = _receptive_field(ratios, rates)

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        return self._vocoder(self._latents(slots, frames), slots)[..., 0].clamp(-1, 1)

    @torch.inference_mode()
    def codec_state(self, frames: Tensor) -> CodecState:
        """Return the state after decoding `frames`. The costly vocoder only needs to run on the last few."""
        conv_state, device = self.conv_state, self.conv_state.placement.device
        slots = torch.tensor([conv_state.padding_slot], device=device)
        conv_state.restore(conv_state.padding_slot)
        latents = self._latents(slots, frames[None].to(device))
        self._vocoder(latents[:, -self._vocoder_context :], slots)
        return conv_state.save(conv_state.padding_slot, len(frames))

    def _latents(self, slots: Tensor, frames: Tensor) -> Tensor:
        hidden = self._in_proj(self._pre_conv(self._codebooks(frames), slots))
        return self._out_proj(self._transformer(hidden, slots))

    def _codebook(self, group: str, index: int) -> Tensor:
        name, take = f"decoder.quantizer.{group}", self._weights.take
        sums, counts = (
            take(f"{name}.vq.layers.{index}._codebook.{n}") for n in ("embedding_sum", "cluster_usage")
        )
        return (
            sums.float()
            / counts.float().clamp(min=1e-5)[:, None]
            @ take(f"{name}.output_proj.weight")[..., 0].float().T
        )

    def _upsampler(self, name: str, ratio: int) -> Layer:
        upsample = upsampling(self.conv_state, *self._conv_weights(f"{name}.0"), ratio)
        return chain(upsample, convnext(self.conv_state, self._weights, f"{name}.1"))

    def _block(self, name: str, rate: int) -> Layer:
        return chain(
            self._snake(f"{name}.0"),
            upsampling(self.conv_state, *self._conv_weights(f"{name}.1"), rate),
            *(
                residual(
                    self._snake(f"{name}.{n}.act1"),
                    self._convolution(f"{name}.{n}.conv1", dilation),
                    self._snake(f"{name}.{n}.act2"),
                    self._convolution(f"{name}.{n}.conv2"),
                )
                for n, dilation in enumerate(_DILATIONS, 2)
            ),
        )

    def _convolution(self, name: str, dilation: int = 1) -> Layer:
        return convolution(self.conv_state, *self._conv_weights(name), dilation)

    def _conv_weights(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights.pair(f"{name}.conv")

    def _snake(self, name: str) -> Layer:
        alpha, beta = (self._weights.take(f"{name}.{part}").float().exp() for part in ("alpha", "beta"))
        return snake(self._weights.placement, alpha, beta)


def _receptive_field(ratios: list[int], rates: list[int]) -> int:
    """Return how many frames the vocoder looks back, which is 10 in the published checkpoint."""
    frames, per_frame = 0.0, 1
    for ratio in ratios:
        per_frame *= ratio
        frames += _CONV_CONTEXT / per_frame
    frames += _CONV_CONTEXT / per_frame
    for rate in rates:
        frames += (2 + _CONV_CONTEXT * sum(_DILATIONS) / rate) / per_frame
        per_frame *= rate
    return math.ceil(frames + _CONV_CONTEXT / per_frame)
