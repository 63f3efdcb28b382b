"""Implements a stack of pre-norm transformer layers, which nearly every family uses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm, silu

from omnibus_services.engine.layers.attention import AttentionBackend
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.loading.weights import Weights

# `Weights.rename` takes this to map Meta's original Llama tensor names to transformers' names.
META_LLAMA_KEYS = {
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
class TransformerConfig:
    """The checkpoint's tensors decide the rest: the norm type, gates, biases, QK norms and layer scales."""

    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    frequencies: Tensor | None  # These are the RoPE frequencies; None means no RoPE.
    rotary_scale: float = 1.0
    windows: Mapping[int, int | None] = field(default_factory=dict)  # These layers have a sliding window.
    interleaved: bool = False  # If true, RoPE pairs adjacent values instead of the two halves of a head.
    qk_norm_eps: float | None = None  # None means `norm_eps`.
    final_norm: bool = True
    activation: Callable[[Tensor], Tensor] = silu
    rotary_dtype: torch.dtype = torch.float32  # Training rounded the sines and cosines to this.
    # A dual FFN is a second set of norms and MLPs, whose tensor names start with this.
    dual_ffn_prefix: str | None = None


def rotary_frequencies(theta: float, head_dim: int) -> Tensor:
    frequencies: Tensor = 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
    return frequencies


class Transformer:
    def __init__(
        self, config: TransformerConfig, weights: Weights, prefix: str, first_layer: int = 0
    ) -> None:
        """`first_layer` is the index of its first layer in a KV cache that it shares with another stack."""
        self.config = config
        self.layers = [
            _Layer(
                config, weights, f"{prefix}.layers.{index}", first_layer + index, config.windows.get(index)
            )
            for index in range(config.num_layers)
        ]
        self._norm = _Norm(weights, f"{prefix}.norm", config.norm_eps) if config.final_norm else None
        self._can_sync = weights.placement.can_sync
        frequencies = config.frequencies
        self._frequencies = None if frequencies is None else frequencies.to(weights.placement.device)

    def __call__(
        self, hidden: Tensor, attention: AttentionBackend, use_dual_ffn: Tensor | bool = False
    ) -> Tensor:
        """Map [rows, tokens, width] to the same shape. `use_dual_ffn` is one flag, or one for each token."""
        if self.config.dual_ffn_prefix is None:
            use_dual_ffn = False
        elif isinstance(use_dual_ffn, Tensor) and self._can_sync and use_dual_ffn.any() == use_dual_ffn.all():
            use_dual_ffn = bool(use_dual_ffn.all())
        rotation = None
        if self._frequencies is not None:
            angles, scale = attention.positions[..., None, None] * self._frequencies, self.config.rotary_scale
            cos, sin = (
                (wave * scale).to(self.config.rotary_dtype).float() for wave in (angles.cos(), angles.sin())
            )
            axis = -1 if self.config.interleaved else -2
            rotation = torch.stack([cos, cos], axis).flatten(-2), torch.stack([-sin, sin], axis).flatten(-2)
        for layer in self.layers:
            hidden = layer(hidden, rotation, attention, use_dual_ffn)
        return self._norm(hidden) if self._norm else hidden


class _Norm:
    def __init__(self, weights: Weights, name: str, norm_eps: float, size: int | None = None) -> None:
        """With `size`, a weight that is longer than one head normalises over all heads together."""
        weight = weights.put(f"{name}.weight")
        self._weight = weight.view(-1, size) if size and len(weight) > size else weight
        self._bias = weights.put(f"{name}.bias") if f"{name}.bias" in weights else None
        self._eps = norm_eps

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._bias is not None:
            return layer_norm(hidden, self._weight.shape, self._weight, self._bias, self._eps)
        return rms_norm(hidden, self._weight.shape, self._weight, self._eps)


class _Layer:
    def __init__(
        self, config: TransformerConfig, weights: Weights, name: str, index: int, window: int | None
    ) -> None:
        self_attn, norm_eps = f"{name}.self_attn", config.norm_eps
        self._index = index
        self._window = window
        self._num_heads = config.num_heads
        self._num_kv_heads = config.num_kv_heads
        self._head_dim = config.head_dim
        scales = {
            part: weights.take(scale)
            for part in ("self_attn", "mlp")
            if (scale := f"{name}.{part}_layer_scale.scale") in weights
        }
        self._interleaved = config.interleaved
        branches = [f"{name}.{start}" for start in ("", config.dual_ffn_prefix) if start is not None]
        self._attention_norms = [_Norm(weights, f"{each}input_layernorm", norm_eps) for each in branches]
        self._mlps = [_build_mlp(weights, each, config, scales.get("mlp")) for each in branches]
        parts = ["qkv"] if f"{self_attn}.qkv_proj.weight" in weights else "qkv"
        self._qkv_proj = weights.linear(*(f"{self_attn}.{part}_proj" for part in parts))
        self._qk_norms = [
            _Norm(weights, f"{self_attn}.{part}_norm", config.qk_norm_eps or norm_eps, config.head_dim)
            for part in "qk"
            if f"{self_attn}.q_norm.weight" in weights
        ]
        self._o_proj = weights.linear(f"{self_attn}.o_proj", scale=scales.get("self_attn"))

    def __call__(
        self,
        hidden: Tensor,
        rotation: tuple[Tensor, Tensor] | None,
        attention: AttentionBackend,
        use_dual_ffn: Tensor | bool,
    ) -> Tensor:
        rows, tokens, _ = hidden.shape
        num_heads = self._num_heads
        projected = self._qkv_proj(_run_branch(self._attention_norms, hidden, use_dual_ffn)).view(
            rows, tokens, -1, self._head_dim
        )
        queries_and_keys = projected[:, :, : num_heads + self._num_kv_heads]
        if self._qk_norms:
            for norm, part in zip(self._qk_norms, queries_and_keys.tensor_split([num_heads], 2), strict=True):
                part.copy_(norm(part))
        if rotation:
            cos, sin = rotation
            if self._interleaved:
                partners = torch.unflatten(queries_and_keys, -1, (-1, 2)).flip(-1).flatten(-2)
            else:
                partners = queries_and_keys.roll(self._head_dim // 2, -1)
            torch.addcmul(queries_and_keys * cos, partners, sin, out=queries_and_keys)
        new_kv = projected[:, :, num_heads:].view(rows, tokens, 2, -1, self._head_dim)
        attended = attention.attend(self._index, projected[:, :, :num_heads], new_kv, self._window)
        hidden = self._o_proj(attended).add_(hidden)
        return _run_branch(self._mlps, hidden, use_dual_ffn).add_(hidden)


def _build_mlp(weights: Weights, start: str, config: TransformerConfig, scale: Tensor | None) -> Linear:
    norm = _Norm(weights, f"{start}post_attention_layernorm", config.norm_eps)
    gated = f"{start}mlp.gate_proj.weight" in weights
    up_proj = weights.linear(*[f"{start}mlp.gate_proj"] * gated, f"{start}mlp.up_proj")
    down_proj = weights.linear(f"{start}mlp.down_proj", scale=scale)

    def run(hidden: Tensor) -> Tensor:
        if not gated:
            return down_proj(config.activation(up_proj(norm(hidden))))
        gate, up = up_proj(norm(hidden)).chunk(2, -1)
        return down_proj(config.activation(gate).mul_(up))

    return run


def _run_branch(branches: Sequence[Linear], hidden: Tensor, use_dual_ffn: Tensor | bool) -> Tensor:
    if isinstance(use_dual_ffn, bool):
        return branches[use_dual_ffn](hidden)
    # Both branches run, so that the shapes are static.
    return torch.where(use_dual_ffn[..., None], branches[1](hidden), branches[0](hidden))
