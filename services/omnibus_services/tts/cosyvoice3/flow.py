"""Turns each speech token into two mel frames, which attend to their block and to all before it."""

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

from omnibus_services.engine.diffusion.flow_matching import euler_solve
from omnibus_services.engine.diffusion.guidance import append_unconditional
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.device import make_generator
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import rotary_frequencies

BLOCK, AHEAD = 25, 3  # in tokens
BANDS = 80
_NAME = "decoder.estimator"
_STEPS, _GUIDANCE_SCALE, _HEAD_DIM = 10, 1.7, 64
_MOST_MELS = 15_000


class Flow:
    def __init__(self, weights: Weights) -> None:
        self._placement = placement = weights.placement
        self._tokens = Embedding(weights.take("input_embedding.weight"), placement)
        self._speaker_in = weights.linear("spk_embed_affine_layer")
        self._ahead, self._behind = (_convolution(weights, f"pre_lookahead_layer.conv{n}") for n in (1, 2))
        # The makers' one draw, for every request.
        self._noise = torch.randn(BANDS, _MOST_MELS, generator=make_generator(0)).T.to(placement.device)
        times = 1 - torch.cos(torch.linspace(0, 1, _STEPS + 1) * math.pi / 2)
        self._strides: list[float] = times.diff().tolist()
        times = silu(
            embed_times(
                weights, f"{_NAME}.time_embed.time_mlp.0", f"{_NAME}.time_embed.time_mlp.2", times[:-1]
            )
        )
        self._into, self._out_of = (
            weights.linear(f"{_NAME}.input_embed.proj"),
            weights.linear(f"{_NAME}.proj_out"),
        )
        self._places = [
            _convolution(weights, f"{_NAME}.input_embed.conv_pos_embed.conv{n}.0", groups=16) for n in (1, 2)
        ]
        name = f"{_NAME}.transformer_blocks"
        self._blocks = [_Block(weights, f"{name}.{n}", times) for n in range(weights.count(name))]
        self._last_norms = weights.linear(f"{_NAME}.norm_out.linear")(times)
        self._frequencies = rotary_frequencies(10_000, _HEAD_DIM).to(placement.device)
        weights.skip(f"{_NAME}.rotary_embed.")

    def __call__(self, tokens: Tensor, known: Tensor, speakers: Tensor, lengths: Tensor) -> Tensor:
        """`known` is each row's reference and then zeros, [rows, mels, bands]; `lengths` counts mels too.

        `tokens` has `AHEAD` more than those, and -1 behind a row's last.
        """
        put, (rows, length, _) = self._placement.put, known.shape
        embedded = (self._tokens(tokens.clamp(min=0)) * (tokens >= 0)[..., None]).mT
        meanings = embedded[..., :-AHEAD] + self._behind(pad(leaky_relu(self._ahead(embedded)), (2, 0)))
        speaker = self._speaker_in(put(normalize(speakers)))[:, None].expand(-1, length, -1)
        conditions = append_unconditional(
            torch.cat([put(known), meanings.mT.repeat_interleave(2, 1), speaker], 2)
        )
        places = torch.arange(length, device=known.device)
        blocks = places // (2 * BLOCK)
        mask = ((blocks[:, None] >= blocks) & (places < lengths[:, None, None, None])).repeat(2, 1, 1, 1)
        angles = places[:, None] * self._frequencies
        rotation = torch.polar(torch.ones_like(angles), angles)

        def velocity(mels: Tensor, step: int) -> Tensor:
            return self._velocity(torch.cat([put(mels).repeat(2, 1, 1), conditions], 2), step, rotation, mask)

        return euler_solve(
            velocity, self._noise[:length].expand(rows, -1, -1), self._strides, _GUIDANCE_SCALE
        )

    def _velocity(self, inputs: Tensor, step: int, rotation: Tensor, mask: Tensor) -> Tensor:
        hidden = self._into(inputs)
        places = hidden.mT
        for convolve in self._places:
            places = mish(convolve(pad(places, (30, 0))))
        hidden = hidden + places.mT
        for block in self._blocks:
            hidden = block(hidden, step, rotation, mask)
        return self._out_of(_normed(hidden, *self._last_norms[step].chunk(2)))


class _Block:
    """Its norms and gates follow from the time, which rules out `Transformer`."""

    def __init__(self, weights: Weights, name: str, times: Tensor) -> None:
        self._by_step = weights.linear(f"{name}.attn_norm.linear")(times)
        self._project = weights.linear(*(f"{name}.attn.to_{part}" for part in "qkv"))
        self._merge, self._widen, self._narrow = (
            weights.linear(f"{name}.{n}") for n in ("attn.to_out.0", "ff.ff.0.0", "ff.ff.2")
        )

    def __call__(self, hidden: Tensor, step: int, rotation: Tensor, mask: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self._by_step[step].chunk(6)
        parts = (
            self._project(_normed(hidden, scale, shift))
            .view(*hidden.shape[:2], 3, -1, _HEAD_DIM)
            .permute(2, 0, 3, 1, 4)
        )
        # The makers rotate before they split the heads, so this one alone has positions.
        first_head = parts[:2, :, 0]
        pairs = torch.view_as_complex(torch.unflatten(first_head.float(), -1, (-1, 2)))
        first_head.copy_(torch.view_as_real(pairs * rotation).flatten(-2))
        attended = scaled_dot_product_attention(parts[0], parts[1], parts[2], mask).transpose(1, 2).flatten(2)
        hidden = torch.addcmul(hidden, self._merge(attended), gate)
        wide = gelu(self._widen(_normed(hidden, mlp_scale, mlp_shift)), approximate="tanh")
        return torch.addcmul(hidden, self._narrow(wide), mlp_gate)


def _normed(hidden: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return layer_norm(hidden, scale.shape, 1 + scale, shift, 1e-6)


def _convolution(weights: Weights, name: str, groups: int = 1) -> Callable[[Tensor], Tensor]:
    weight, bias = map(weights.placement.put, weights.pair(name))
    return partial(conv1d, weight=weight, bias=bias, groups=groups)
