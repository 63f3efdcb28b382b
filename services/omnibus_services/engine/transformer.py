"""A stack of pre-norm layers, which nearly every family has in some size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm, silu

from omnibus_services.engine.layers.attention import Batch
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.loading.weights import Weights

# For `Weights.rename`: from the names of Meta's first Llama, which others keep, to transformers'.
TERSE_NAMES = {
    r"\.attention\.w(\w+)\.": r".self_attn.\1_proj.",
    r"\.attention\.": ".self_attn.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention_(scale|layer_scale\.gamma)$": ".self_attn_layer_scale.scale",
    r"\.ffn_(scale|layer_scale\.gamma)$": ".mlp_layer_scale.scale",
}


@dataclass(frozen=True)
class Layout:
    """The tensors tell the kind of norm, and whether there are gates, biases, norms of heads and scales."""

    layers: int
    heads: int
    shared_heads: int
    head_size: int
    epsilon: float
    frequencies: Tensor | None  # of the rotary positions, if it has any
    rotary_scale: float = 1.0
    windows: Mapping[int, int | None] = field(default_factory=dict)  # of the layers that slide
    interleaved: bool = False  # whether a rotation pairs neighbours, and not the two halves of a head
    head_epsilon: float | None = None  # of the norms of heads, if it is another
    final_norm: bool = True
    activation: Callable[[Tensor], Tensor] = silu
    rotary_dtype: torch.dtype = torch.float32  # to which the model's training rounded its sines
    second: str | None = None  # what the names start with of a second set of norms and MLPs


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
        self._norm = _Norm(weights, f"{prefix}.norm", layout.epsilon) if layout.final_norm else None
        self._looks = weights.placement.looks
        frequencies = layout.frequencies
        self._frequencies = None if frequencies is None else frequencies.to(weights.placement.device)

    def __call__(self, hidden: Tensor, batch: Batch, second: Tensor | bool = False) -> Tensor:
        """[rows, tokens, width], in and out. `second` is where the second set is used, if there is one."""
        if self.layout.second is None:
            second = False
        elif isinstance(second, Tensor) and self._looks and second.any() == second.all():
            second = bool(second.all())
        rotation = None
        if self._frequencies is not None:
            angles, scale = batch.positions[..., None, None] * self._frequencies, self.layout.rotary_scale
            cos, sin = (
                (wave * scale).to(self.layout.rotary_dtype).float() for wave in (angles.cos(), angles.sin())
            )
            axis = -1 if self.layout.interleaved else -2
            rotation = torch.stack([cos, cos], axis).flatten(-2), torch.stack([-sin, sin], axis).flatten(-2)
        for layer in self.layers:
            hidden = layer(hidden, rotation, batch, second)
        return self._norm(hidden) if self._norm else hidden


class _Norm:
    def __init__(self, weights: Weights, name: str, epsilon: float, size: int | None = None) -> None:
        """One that is longer than a head's `size` is over all heads."""
        weight = weights.put(f"{name}.weight")
        self._weight = weight.view(-1, size) if size and len(weight) > size else weight
        self._bias = weights.put(f"{name}.bias") if f"{name}.bias" in weights else None
        self._epsilon = epsilon

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._bias is not None:
            return layer_norm(hidden, self._weight.shape, self._weight, self._bias, self._epsilon)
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
        self._interleaved = layout.interleaved
        sets = [f"{name}.{start}" for start in ("", layout.second) if start is not None]
        self._attention_norms = [_Norm(weights, f"{each}input_layernorm", epsilon) for each in sets]
        self._mlps = [_mlp(weights, each, layout, scales.get("mlp")) for each in sets]
        parts = ["qkv"] if f"{attention}.qkv_proj.weight" in weights else "qkv"
        self._project = weights.linear(*(f"{attention}.{part}_proj" for part in parts))
        self._head_norms = [
            _Norm(weights, f"{attention}.{part}_norm", layout.head_epsilon or epsilon, layout.head_size)
            for part in "qk"
            if f"{attention}.q_norm.weight" in weights
        ]
        self._merge = weights.linear(f"{attention}.o_proj", scale=scales.get("self_attn"))

    def __call__(
        self, hidden: Tensor, rotation: tuple[Tensor, Tensor] | None, batch: Batch, second: Tensor | bool
    ) -> Tensor:
        rows, tokens, _ = hidden.shape
        heads = self._heads
        projected = self._project(_chosen(self._attention_norms, hidden, second)).view(
            rows, tokens, -1, self._size
        )
        turning = projected[:, :, : heads + self._shared_heads]  # the queries and the keys
        if self._head_norms:
            for norm, part in zip(self._head_norms, turning.tensor_split([heads], 2), strict=True):
                part.copy_(norm(part))
        if rotation:
            cos, sin = rotation
            if self._interleaved:
                partners = torch.unflatten(turning, -1, (-1, 2)).flip(-1).flatten(-2)
            else:
                partners = turning.roll(self._size // 2, -1)
            torch.addcmul(turning * cos, partners, sin, out=turning)
        new = projected[:, :, heads:].view(rows, tokens, 2, -1, self._size)
        attended = batch.attend(self._index, projected[:, :, :heads], new, self._window)
        hidden = self._merge(attended).add_(hidden)
        return _chosen(self._mlps, hidden, second).add_(hidden)


def _mlp(weights: Weights, start: str, layout: Layout, scale: Tensor | None) -> Linear:
    norm = _Norm(weights, f"{start}post_attention_layernorm", layout.epsilon)
    gated = f"{start}mlp.gate_proj.weight" in weights
    widen = weights.linear(*[f"{start}mlp.gate_proj"] * gated, f"{start}mlp.up_proj")
    narrow = weights.linear(f"{start}mlp.down_proj", scale=scale)

    def run(hidden: Tensor) -> Tensor:
        if not gated:
            return narrow(layout.activation(widen(norm(hidden))))
        gate, up = widen(norm(hidden)).chunk(2, -1)
        return narrow(layout.activation(gate).mul_(up))

    return run


def _chosen(sets: Sequence[Linear], hidden: Tensor, second: Tensor | bool) -> Tensor:
    if isinstance(second, bool):
        return sets[second](hidden)
    return torch.where(second[..., None], sets[1](hidden), sets[0](hidden))  # so no shape depends on a value
