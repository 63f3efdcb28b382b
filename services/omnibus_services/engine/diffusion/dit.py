"""Implements the diffusion transformers (DiTs) of the flows that turn speech tokens into mels or latents.

Their norms depend on the timestep, so `Transformer` cannot run them. A family renames its tensors to the
names that are read here, and keeps its own input and output projections.

Each takes a *condition* for each row: an embedding of the time, and perhaps of a speaker. A solver's times
are fixed. So if a DiT is built with `times`, their embeddings, it computes its modulations once and drops
their weights. A row's condition is then its index in `times`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import (
    conv1d,
    gelu,
    layer_norm,
    mish,
    pad,
    rms_norm,
    scaled_dot_product_attention,
    silu,
)

from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.layers.norm import load_layer_norm
from omnibus_services.engine.layers.padding import valid_frames
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import rotary_frequencies

# `Weights.rename` takes this for a checkpoint whose DiT has F5-TTS's tensor names.
F5_KEYS = {
    r"\.transformer_blocks\.": ".layers.",
    r"\.attn_norm\.linear\.": ".modulation.",
    r"\.norm_out\.linear\.": ".modulation.",
    r"\.attn\.to_([qkv])\.": r".\1_proj.",
    r"\.attn\.to_out\.0\.": ".o_proj.",
    r"\.ff\.ff\.0\.0\.": ".up_proj.",
    r"\.ff\.ff\.2\.": ".down_proj.",
}


@dataclass(frozen=True)
class DiTConfig:
    """The checkpoint's tensors decide the rest: the depth, biases, QK norms, convolutions and skips."""

    head_dim: int = 64
    norm_eps: float = 1e-6
    rope_theta: float | None = None  # None means no RoPE.
    rope_heads: int | None = None  # Only the first so many heads get RoPE. None means all.
    interleaved: bool = True  # If true, RoPE pairs adjacent values instead of the two halves of a head.
    # With this, attention is causal from block to block, and the position embedding is causal too.
    block_frames: int | None = None
    position_activation: Callable[[Tensor], Tensor] = mish
    final_scale_first: bool = False  # If true, the final norm's modulation has its scale before its shift.


# F5-TTS applies RoPE before it splits the heads, so only the first gets it.
F5 = DiTConfig(rope_theta=10_000, rope_heads=1, final_scale_first=True)


class DiT:
    """Has adaLN-Zero blocks. Under `prefix`, it reads:

    - `position_convs.N`, if there are any, and `modulation`, for the final norm;
    - `layers.N.` `modulation`, `q_proj`, `k_proj`, `v_proj`, `o_proj`, `up_proj` and `down_proj`;
    - `layers.N.` `q_norm` and `k_norm`, and `conv1`, `conv_norm` and `conv2`, where a block has them.
    """

    def __init__(self, config: DiTConfig, weights: Weights, prefix: str, times: Tensor | None = None) -> None:
        self._config, self._positions = config, _Positions(config, weights.placement)
        self._position_convs = [
            tuple(map(weights.placement.put, weights.pair(name)))
            for name in _numbered(weights, f"{prefix}.position_convs")
        ]
        self._blocks = [
            _Block(config, weights, name, times) for name in _numbered(weights, f"{prefix}.layers")
        ]
        self._modulation = _modulation(weights, f"{prefix}.modulation", times, silu)

    def __call__(self, hidden: Tensor, conditions: Tensor, lengths: Tensor) -> Tensor:
        """Map [rows, time, width] to the same shape. What lies beyond a row's length does not affect it."""
        rotation, mask = self._positions(hidden, lengths)
        if self._position_convs:
            hidden = hidden + self._embed_positions(hidden, lengths)
        for block in self._blocks:
            hidden = block(hidden, conditions, rotation, mask)
        first, second = self._modulation(conditions).chunk(2, -1)
        shift, scale = (second, first) if self._config.final_scale_first else (first, second)
        return _adaptive_layer_norm(hidden, shift, scale, self._config.norm_eps)

    def _embed_positions(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        signal, valid = hidden.mT, valid_frames(hidden, lengths).mT
        for weight, bias in self._position_convs:
            width, group_width, taps = weight.shape
            padded = (
                pad(signal, (taps - 1, 0))
                if self._config.block_frames
                else pad(signal * valid, (taps // 2, taps // 2))
            )
            signal = self._config.position_activation(
                conv1d(padded, weight, bias, groups=width // group_width)
            )
        return signal.mT


class RMSNormDiT:
    """Has Llama's blocks, with adaptive RMS norms. Under `prefix`, it reads:

    - `norm`, the final norm;
    - `layers.N.` `attention_norm`, `qkv_proj` (or its three parts) and `o_proj`;
    - `layers.N.` `mlp_norm`, `gate_proj`, `up_proj` and `down_proj`;
    - `layers.N.skip_proj`, where a block of the second half also takes the output of its mirror image.

    A norm has a `modulation`, which gives a gain, or a gain and a shift. It may also have its own `weight`.
    """

    def __init__(self, config: DiTConfig, weights: Weights, prefix: str, times: Tensor | None = None) -> None:
        self._positions = _Positions(config, weights.placement)
        names = _numbered(weights, f"{prefix}.layers")
        self._blocks = [_RMSNormBlock(config, weights, name, times) for name in names]
        # U-ViT saves a projection in every block, but only those after the middle use theirs.
        weights.skip(*(f"{name}.skip_proj." for name in names[: len(names) // 2 + 1]))
        self._skip_projs = {
            index: weights.linear(f"{name}.skip_proj")
            for index, name in enumerate(names)
            if index > len(names) // 2 and f"{name}.skip_proj.weight" in weights
        }
        self._norm = _AdaptiveRMSNorm(weights, f"{prefix}.norm", times, config.norm_eps)

    def __call__(self, hidden: Tensor, conditions: Tensor, lengths: Tensor) -> Tensor:
        """Map [rows, time, width] to the same shape. What lies beyond a row's length does not affect it."""
        rotation, mask = self._positions(hidden, lengths)
        skips: list[Tensor] = []
        for index, block in enumerate(self._blocks):
            if index in self._skip_projs:
                hidden = self._skip_projs[index](torch.cat([hidden, skips.pop()], -1))
            hidden = block(hidden, conditions, rotation, mask)
            if self._skip_projs and index < len(self._blocks) // 2:
                skips.append(hidden)
        return self._norm(hidden, conditions)


class _Positions:
    """Makes a pass's RoPE rotation and its attention mask. Either is None where it would change nothing."""

    def __init__(self, config: DiTConfig, placement: Placement) -> None:
        self._block_frames, self._can_sync = config.block_frames, placement.can_sync
        self._frequencies = None
        if config.rope_theta:
            self._frequencies = rotary_frequencies(config.rope_theta, config.head_dim).to(placement.device)

    def __call__(self, hidden: Tensor, lengths: Tensor) -> tuple[Tensor | None, Tensor | None]:
        positions, rotation = torch.arange(hidden.shape[1], device=hidden.device), None
        if self._frequencies is not None:
            angles = positions[:, None] * self._frequencies
            rotation = torch.polar(torch.ones_like(angles), angles)
        mask = positions < lengths[:, None, None, None]
        if self._block_frames:
            blocks = positions // self._block_frames
            mask = mask & (blocks[:, None] >= blocks)
        return rotation, None if self._can_sync and mask.all() else mask


class _Attention:
    def __init__(self, config: DiTConfig, weights: Weights, name: str) -> None:
        self._config = config
        parts = ["qkv"] if f"{name}.qkv_proj.weight" in weights else "qkv"
        self._qkv_proj = weights.linear(*(f"{name}.{part}_proj" for part in parts))
        self._o_proj = weights.linear(f"{name}.o_proj")
        self._head_norms = []
        if f"{name}.q_norm.weight" in weights:
            self._head_norms = [load_layer_norm(weights, f"{name}.{part}_norm") for part in "qk"]

    def __call__(self, hidden: Tensor, rotation: Tensor | None, mask: Tensor | None) -> Tensor:
        config = self._config
        qkv = self._qkv_proj(hidden).view(*hidden.shape[:2], 3, -1, config.head_dim).permute(2, 0, 3, 1, 4)
        for part, norm in enumerate(self._head_norms):
            qkv[part] = norm(qkv[part])
        if rotation is not None:
            heads = qkv[:2, :, : config.rope_heads]
            pairs = (
                torch.unflatten(heads, -1, (-1, 2))
                if config.interleaved
                else torch.unflatten(heads, -1, (2, -1)).mT
            )
            pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.float().contiguous()) * rotation))
        attended = scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask)
        return self._o_proj(attended.transpose(1, 2).flatten(2))


class _Block:
    def __init__(self, config: DiTConfig, weights: Weights, name: str, times: Tensor | None) -> None:
        self._eps = config.norm_eps
        self._modulation = _modulation(weights, f"{name}.modulation", times, silu)
        self._attention = _Attention(config, weights, name)
        self._up_proj, self._down_proj = (weights.linear(f"{name}.{part}_proj") for part in ("up", "down"))
        self._convolutions = None
        if f"{name}.conv1.weight" in weights:
            first, second = (_causal_convolution(weights, f"{name}.conv{n}") for n in (1, 2))
            norm = load_layer_norm(weights, f"{name}.conv_norm")
            self._convolutions = lambda hidden: second(mish(norm(first(hidden))))

    def __call__(
        self, hidden: Tensor, conditions: Tensor, rotation: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        # The convolutions run before the MLP, but their modulation comes after its.
        for_attention, for_mlp, *others = torch.split(self._modulation(conditions), 3 * hidden.shape[2], -1)
        hidden = self._add(partial(self._attention, rotation=rotation, mask=mask), hidden, for_attention)
        if self._convolutions:
            hidden = self._add(self._convolutions, hidden, others[0])
        return self._add(self._mlp, hidden, for_mlp)

    def _mlp(self, hidden: Tensor) -> Tensor:
        return self._down_proj(gelu(self._up_proj(hidden), approximate="tanh"))

    def _add(self, branch: Linear, hidden: Tensor, modulation: Tensor) -> Tensor:
        shift, scale, gate = modulation.chunk(3, -1)
        return torch.addcmul(hidden, branch(_adaptive_layer_norm(hidden, shift, scale, self._eps)), gate)


class _RMSNormBlock:
    def __init__(self, config: DiTConfig, weights: Weights, name: str, times: Tensor | None) -> None:
        self._attention_norm, self._mlp_norm = (
            _AdaptiveRMSNorm(weights, f"{name}.{part}_norm", times, config.norm_eps)
            for part in ("attention", "mlp")
        )
        self._attention = _Attention(config, weights, name)
        self._gate_up_proj = weights.linear(f"{name}.gate_proj", f"{name}.up_proj")
        self._down_proj = weights.linear(f"{name}.down_proj")

    def __call__(
        self, hidden: Tensor, conditions: Tensor, rotation: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        hidden = hidden + self._attention(self._attention_norm(hidden, conditions), rotation, mask)
        gate, up = self._gate_up_proj(self._mlp_norm(hidden, conditions)).chunk(2, -1)
        return hidden + self._down_proj(silu(gate).mul_(up))


class _AdaptiveRMSNorm:
    def __init__(self, weights: Weights, name: str, times: Tensor | None, eps: float) -> None:
        self._modulation, self._eps = _modulation(weights, f"{name}.modulation", times), eps
        self._weight = weights.put(f"{name}.weight") if f"{name}.weight" in weights else None

    def __call__(self, hidden: Tensor, conditions: Tensor) -> Tensor:
        gain, *shift = torch.split(self._modulation(conditions), hidden.shape[2], -1)
        normed = rms_norm(hidden, hidden.shape[2:], self._weight, self._eps)
        return torch.addcmul(shift[0], normed, gain) if shift else normed.mul_(gain)


def _modulation(
    weights: Weights, name: str, times: Tensor | None, activation: Linear = lambda embedded: embedded
) -> Linear:
    """Return the function from the rows' conditions to their modulations, [rows, 1, width]."""
    project = weights.linear(name)
    if times is None:
        return lambda embedded: project(activation(embedded))[:, None]
    table = project(activation(times))
    return lambda steps: table[steps, None]


def _adaptive_layer_norm(hidden: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, layer_norm(hidden, hidden.shape[-1:], eps=eps), 1 + scale)


def _causal_convolution(weights: Weights, name: str) -> Linear:
    """As a matrix product, it takes [rows, time, width] as it is, and can use packed weights."""
    weight, bias = weights.pair(name)
    product, taps = linear(weight.transpose(1, 2).flatten(1), bias, weights.placement), weight.shape[2]
    return lambda hidden: product(
        pad(hidden, (0, 0, taps - 1, 0)).unfold(1, taps, 1).mT.flatten(2).contiguous()
    )


def _numbered(weights: Weights, prefix: str) -> list[str]:
    return [f"{prefix}.{index}" for index in range(weights.count(prefix))]
