"""Implements a flow-matching DiT with block-causal attention, which turns each speech token into two mel
frames.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import (
    conv1d,
    gelu,
    layer_norm,
    leaky_relu,
    mish,
    normalize,
    pad,
    scaled_dot_product_attention,
    silu,
)

from omnibus_services.engine.diffusion.guidance import append_unconditional, apply_guidance
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.device import make_generator
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import rotary_frequencies

BLOCK_TOKENS, LOOKAHEAD_TOKENS = 25, 3
NUM_MELS, STEPS = 80, 10
_NAME = "decoder.estimator"
_GUIDANCE_SCALE, _HEAD_DIM = 1.7, 64
_MAX_MEL_FRAMES = 15_000


class CosyVoiceFlow:
    def __init__(self, weights: Weights) -> None:
        self._placement = placement = weights.placement
        self._embed_tokens = Embedding(weights.take("input_embedding.weight"), placement)
        self._speaker_proj = weights.linear("spk_embed_affine_layer")
        self._lookahead_conv, self._causal_conv = (
            _convolution(weights, f"pre_lookahead_layer.conv{n}") for n in (1, 2)
        )
        # The reference implementation uses the same noise for every request.
        self._noise = torch.randn(NUM_MELS, _MAX_MEL_FRAMES, generator=make_generator(0)).T
        times = 1 - torch.cos(torch.linspace(0, 1, STEPS + 1) * math.pi / 2)
        self._step_sizes = times.diff().to(placement.device)
        times = silu(
            embed_times(
                weights, f"{_NAME}.time_embed.time_mlp.0", f"{_NAME}.time_embed.time_mlp.2", times[:-1]
            )
        )
        self._in_proj = weights.linear(f"{_NAME}.input_embed.proj")
        self._out_proj = weights.linear(f"{_NAME}.proj_out")
        self._position_convs = [
            _convolution(weights, f"{_NAME}.input_embed.conv_pos_embed.conv{n}.0", groups=16) for n in (1, 2)
        ]
        name = f"{_NAME}.transformer_blocks"
        self._blocks = [_DiTBlock(weights, f"{name}.{n}", times) for n in range(weights.count(name))]
        self._final_modulation = weights.linear(f"{_NAME}.norm_out.linear")(times)
        self._frequencies = rotary_frequencies(10_000, _HEAD_DIM).to(placement.device)
        weights.skip(f"{_NAME}.rotary_embed.")

    def noise(self, positions: Tensor) -> Tensor:
        """Return the mel frames from which the solver starts, on the host."""
        return self._noise[positions % _MAX_MEL_FRAMES]

    def step(
        self,
        mels: Tensor,
        steps: Tensor,
        tokens: Tensor,
        known_mels: Tensor,
        speakers: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        """Take one Euler step on `mels`, [rows, time, NUM_MELS]. Each row is at its own step.

        `known_mels` is padded with zeros, and `lengths` counts mel frames. `tokens` has `LOOKAHEAD_TOKENS`
        more tokens than those frames need, and is padded with -1.
        """
        put, length = self._placement.put, mels.shape[1]
        embedded = (self._embed_tokens(tokens.clamp(min=0)) * (tokens >= 0)[..., None]).mT
        semantic = embedded[..., :-LOOKAHEAD_TOKENS] + self._causal_conv(
            pad(leaky_relu(self._lookahead_conv(embedded)), (2, 0))
        )
        speaker = self._speaker_proj(put(normalize(speakers)))[:, None].expand(-1, length, -1)
        conditions = append_unconditional(
            torch.cat([put(known_mels), semantic.mT.repeat_interleave(2, 1), speaker], 2)
        )
        positions = torch.arange(length, device=mels.device)
        blocks = positions // (2 * BLOCK_TOKENS)
        mask = ((blocks[:, None] >= blocks) & (positions < lengths[:, None, None, None])).repeat(2, 1, 1, 1)
        angles = positions[:, None] * self._frequencies
        rotation = torch.polar(torch.ones_like(angles), angles)
        inputs = torch.cat([put(mels).repeat(2, 1, 1), conditions], 2)
        conditional, unconditional = self._velocity(inputs, steps.repeat(2), rotation, mask).float().chunk(2)
        velocity = apply_guidance(conditional, unconditional, _GUIDANCE_SCALE)
        return mels + self._step_sizes[steps, None, None] * velocity

    def _velocity(self, inputs: Tensor, steps: Tensor, rotation: Tensor, mask: Tensor) -> Tensor:
        hidden = self._in_proj(inputs)
        position_embedding = hidden.mT
        for convolve in self._position_convs:
            position_embedding = mish(convolve(pad(position_embedding, (30, 0))))
        hidden = hidden + position_embedding.mT
        for block in self._blocks:
            hidden = block(hidden, steps, rotation, mask)
        return self._out_proj(_adaptive_layer_norm(hidden, *self._final_modulation[steps, None].chunk(2, -1)))


class _DiTBlock:
    """A DiT block's norms and gates depend on the timestep (adaLN), so `Transformer` cannot run it."""

    def __init__(self, weights: Weights, name: str, times: Tensor) -> None:
        self._modulation = weights.linear(f"{name}.attn_norm.linear")(times)
        self._qkv_proj = weights.linear(*(f"{name}.attn.to_{part}" for part in "qkv"))
        self._o_proj, self._up_proj, self._down_proj = (
            weights.linear(f"{name}.{n}") for n in ("attn.to_out.0", "ff.ff.0.0", "ff.ff.2")
        )

    def __call__(self, hidden: Tensor, steps: Tensor, rotation: Tensor, mask: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self._modulation[steps, None].chunk(6, -1)
        qkv = (
            self._qkv_proj(_adaptive_layer_norm(hidden, scale, shift))
            .view(*hidden.shape[:2], 3, -1, _HEAD_DIM)
            .permute(2, 0, 3, 1, 4)
        )
        # The reference implementation applies RoPE before splitting the heads, so only the first gets it.
        first_head = qkv[:2, :, 0]
        pairs = torch.view_as_complex(torch.unflatten(first_head.float(), -1, (-1, 2)))
        first_head.copy_(torch.view_as_real(pairs * rotation).flatten(-2))
        attention_output = (
            scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask).transpose(1, 2).flatten(2)
        )
        hidden = torch.addcmul(hidden, self._o_proj(attention_output), gate)
        intermediate = gelu(
            self._up_proj(_adaptive_layer_norm(hidden, mlp_scale, mlp_shift)), approximate="tanh"
        )
        return torch.addcmul(hidden, self._down_proj(intermediate), mlp_gate)


def _adaptive_layer_norm(hidden: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, layer_norm(hidden, hidden.shape[-1:], eps=1e-6), 1 + scale)


def _convolution(weights: Weights, name: str, groups: int = 1) -> Callable[[Tensor], Tensor]:
    weight, bias = map(weights.placement.put, weights.pair(name))
    return partial(conv1d, weight=weight, bias=bias, groups=groups)
