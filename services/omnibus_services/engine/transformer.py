"""A stack of pre-norm layers with a gated MLP, which nearly every family has in some size."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from omnibus_services.engine.cache import Batch
from omnibus_services.engine.weights import Weights


@dataclass(frozen=True)
class Layout:
    """The tensors themselves tell whether there are biases, norms of heads and scales of layers."""

    layers: int
    heads: int
    shared_heads: int
    head_size: int
    epsilon: float
    frequencies: Tensor | None  # of the rotary positions, if it has any
    rotary_scale: float = 1.0
    windows: Mapping[int, int | None] = field(default_factory=dict)  # of the layers that slide


def rotary_frequencies(theta: float, head_size: int) -> Tensor:
    frequencies: Tensor = 1 / theta ** (torch.arange(0, head_size, 2) / head_size)
    return frequencies


class Transformer:
    def __init__(self, layout: Layout, weights: Weights, prefix: str, first_layer: int = 0) -> None:
        """`first_layer` is its place in a cache that it shares with another stack."""
        self.layout = layout
        self.layers = [
            _Layer(
                layout, weights, f"{prefix}.layers.{index}", first_layer + index, layout.windows.get(index)
            )
            for index in range(layout.layers)
        ]
        self._norm = _Norm(weights, f"{prefix}.norm", layout.epsilon)
        frequencies = layout.frequencies
        self._frequencies = None if frequencies is None else frequencies.to(weights.placement.device)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[rows, tokens, width], in and out."""
        rotation = None
        if self._frequencies is not None:
            angles, scale = batch.positions[..., None, None] * self._frequencies, self.layout.rotary_scale
            cos, sin = angles.cos() * scale, angles.sin() * scale  # in float32, whatever the layers are in
            rotation = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        for layer in self.layers:
            hidden = layer(hidden, rotation, batch)
        return self._norm(hidden)


class _Norm:
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        self._weight = weights.put(f"{name}.weight")
        self._epsilon = epsilon

    def __call__(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self._weight.shape, self._weight, self._epsilon)


class _Layer:
    def __init__(self, layout: Layout, weights: Weights, name: str, index: int, window: int | None) -> None:
        attention, epsilon = f"{name}.self_attn", layout.epsilon
        self._index = index
        self._window = window
        self._heads, self._shared_heads, self._size = layout.heads, layout.shared_heads, layout.head_size
        scales = {
            part: weights.take(scale)
            for part in ("self_attn", "mlp")
            if (scale := f"{name}.{part}_layer_scale.scale") in weights
        }
        self._attention_norm = _Norm(weights, f"{name}.input_layernorm", epsilon)
        self._project = weights.linear(*(f"{attention}.{part}_proj" for part in "qkv"))
        self._head_norms = [
            _Norm(weights, f"{attention}.{part}_norm", epsilon)
            for part in "qk"
            if f"{attention}.q_norm.weight" in weights
        ]
        self._merge = weights.linear(f"{attention}.o_proj", scale=scales.get("self_attn"))
        self._mlp_norm = _Norm(weights, f"{name}.post_attention_layernorm", epsilon)
        self._up = weights.linear(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")
        self._down = weights.linear(f"{name}.mlp.down_proj", scale=scales.get("mlp"))

    def __call__(self, hidden: Tensor, rotation: tuple[Tensor, Tensor] | None, batch: Batch) -> Tensor:
        rows, tokens, _ = hidden.shape
        heads = self._heads
        projected = self._project(self._attention_norm(hidden)).view(rows, tokens, -1, self._size)
        turning = projected[:, :, : heads + self._shared_heads]  # the queries and the keys
        if self._head_norms:
            for norm, part in zip(self._head_norms, turning.tensor_split([heads], 2), strict=True):
                part.copy_(norm(part))
        if rotation:
            cos, sin = rotation
            torch.addcmul(turning * cos, turning.roll(self._size // 2, -1), sin, out=turning)
        new = projected[:, :, heads:].view(rows, tokens, 2, -1, self._size)
        attended = batch.attend(self._index, projected[:, :, :heads], new, self._window)
        hidden = self._merge(attended).add_(hidden)
        gate, up = self._up(self._mlp_norm(hidden)).chunk(2, -1)
        return self._down(silu(gate).mul_(up)).add_(hidden)
