"""Implements a stack of pre-norm transformer layers, which nearly every family uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from omnibus.errors import SetupError, format_list
from omnibus_services.engine.kernels.add_norm import ADD_NORM
from omnibus_services.engine.kernels.paged_attention import PAGED_ATTENTION
from omnibus_services.engine.kernels.rotate_and_store import ROTATE_AND_STORE, HeadNorms, Rotation
from omnibus_services.engine.kernels.swiglu import SWIGLU
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.layout import ContiguousBackend, CrossMemory
from omnibus_services.engine.layers.attention import AttentionBackend, BidirectionalAttention, PagedBackend
from omnibus_services.engine.layers.experts import MixtureOfExperts, Routing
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

Activation = Literal["silu", "gelu", "gelu_new", "relu2"]  # These are transformers' names.
_ACTIVATIONS: dict[Activation, Linear] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_new": partial(gelu, approximate="tanh"),
    "relu2": lambda hidden: relu(hidden).square(),
}


def parse_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise SetupError(f"The activation {name!r} is not served, only {format_list(_ACTIVATIONS)}.")
    return name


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
    activation: Activation = "silu"  # An MLP with a gate must have silu, which makes it SwiGLU.
    rotary_dtype: torch.dtype = torch.float32  # Training rounded the sines and cosines to this.
    # A dual FFN is a second set of norms and MLPs, whose tensor names start with this.
    dual_ffn_prefix: str | None = None
    routing: Routing | None = None  # This is for the layers that have experts.
    max_positions: int | None = None  # This is the longest context, if the checkpoint states one.


def rotary_frequencies(theta: float, head_dim: int) -> Tensor:
    frequencies: Tensor = 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
    return frequencies


class Transformer:
    def __init__(
        self,
        config: TransformerConfig,
        weights: Weights,
        prefix: str,
        first_layer: int = 0,
        cached: bool = False,
    ) -> None:
        """`first_layer` is the index of its first layer in a KV cache that it shares with another stack.

        `cached` promises that every pass has the engine's KV cache or a `DepthCache`. A CPU then uses 8 bits.
        """
        self.config = config
        if f"{prefix}.layers.0.mlp.gate_proj.weight" in weights and config.activation != "silu":
            raise SetupError("An MLP with a gate is served only with the activation silu.")
        self._quantized = None
        if cached and _can_quantize(config, weights):
            from omnibus_services.engine.cpu.quantized_transformer import QuantizedTransformer

            self._quantized = QuantizedTransformer(config, weights, prefix, first_layer)
            return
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
        if weights.placement.kernels:  # Otherwise a stack that no warm-up reaches would compile in a request.
            token = weights.placement.put(torch.zeros(1, 1, self.layers[0].width))
            self(token, BidirectionalAttention(token))

    def __call__(
        self,
        hidden: Tensor,
        attention: AttentionBackend,
        use_dual_ffn: Tensor | bool = False,
        memory: CrossMemory | None = None,
    ) -> Tensor:
        """Map [rows, tokens, width] to the same shape. `use_dual_ffn` is one flag, or one for each token."""
        if self._quantized:
            return self._quantized(hidden, cast("ContiguousBackend", attention), memory)
        config = self.config
        if config.dual_ffn_prefix is None:
            use_dual_ffn = False
        elif isinstance(use_dual_ffn, Tensor) and self._can_sync and use_dual_ffn.any() == use_dual_ffn.all():
            use_dual_ffn = bool(use_dual_ffn.all())
        rotation = None
        if self._frequencies is not None:
            rotation = Rotation(
                attention.positions,
                self._frequencies,
                config.rotary_scale,
                config.interleaved,
                config.rotary_dtype,
            )
        residual = None
        for layer in self.layers:
            hidden, residual = layer(hidden, residual, rotation, attention, use_dual_ffn, memory)
        if self._norm:
            return self._norm(hidden, residual)[0]
        return hidden if residual is None else hidden.add_(residual)


def _can_quantize(config: TransformerConfig, weights: Weights) -> bool:
    """Experts and dual FFNs choose their weights in Python, and ranks exchange their sums there."""
    is_plain = not (config.routing or config.dual_ffn_prefix or weights.placement.group.size > 1)
    return weights.placement.quantized and is_plain and config.head_dim % 16 == 0  # onnxruntime needs this.


class _Norm:
    def __init__(self, weights: Weights, name: str, norm_eps: float) -> None:
        self.weight = weights.put(f"{name}.weight")
        self._bias = weights.put(f"{name}.bias") if f"{name}.bias" in weights else None
        self._eps = norm_eps
        self._add_norm = ADD_NORM.choose(weights.placement)

    def __call__(self, hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._add_norm(hidden, residual, self.weight, self._bias, self._eps)


class _Layer:
    def __init__(
        self, config: TransformerConfig, weights: Weights, name: str, index: int, window: int | None
    ) -> None:
        self_attn, norm_eps, placement = f"{name}.self_attn", config.norm_eps, weights.placement
        self._index = index
        self._window = window
        self._num_heads = config.num_heads
        self._head_dim = config.head_dim
        scales = {
            part: weights.take(scale)
            for part in ("self_attn", "mlp")
            if (scale := f"{name}.{part}_layer_scale.scale") in weights
        }
        branches = [f"{name}.{start}" for start in ("", config.dual_ffn_prefix) if start is not None]
        self._attention_norms, self._mlp_norms = (
            [_Norm(weights, f"{each}{norm}_layernorm", norm_eps) for each in branches]
            for norm in ("input", "post_attention")
        )
        self.width = len(self._mlp_norms[0].weight)
        self._mlps = [_build_mlp(weights, each, config, scales.get("mlp")) for each in branches]
        parts = ["qkv"] if f"{self_attn}.qkv_proj.weight" in weights else "qkv"
        self._qkv_proj = weights.linear(*(f"{self_attn}.{part}_proj" for part in parts))
        self._head_norms = None
        if f"{self_attn}.q_norm.weight" in weights:
            # A weight that is longer than one head normalises over all heads together.
            queries, keys = (
                weights.put(f"{self_attn}.{part}_norm.weight").view(-1, config.head_dim).squeeze(0)
                for part in "qk"
            )
            self._head_norms = HeadNorms(queries, keys, config.qk_norm_eps or norm_eps)
        self._o_proj = weights.linear(f"{self_attn}.o_proj", scale=scales.get("self_attn"))
        self._cross_attention = None
        if f"{name}.encoder_attn.q_proj.weight" in weights:
            self._cross_attention = _CrossAttention(config, weights, f"{name}.encoder_attn", index)
        self._rotate_and_store = ROTATE_AND_STORE.choose(placement)
        self._paged_attention = PAGED_ATTENTION.choose(placement)
        self._attends_in_place = PAGED_ATTENTION.name in placement.kernels

    def __call__(
        self,
        hidden: Tensor,
        residual: Tensor | None,
        rotation: Rotation | None,
        attention: AttentionBackend,
        use_dual_ffn: Tensor | bool,
        memory: CrossMemory | None,
    ) -> tuple[Tensor, Tensor]:
        """A layer's input and output are each two terms, which the next norm adds in the same kernel."""
        hidden, residual = _run_branch(self._attention_norms, None, hidden, residual, use_dual_ffn)
        hidden = self._o_proj(self._attend(self._qkv_proj(hidden), rotation, attention))
        if self._cross_attention and memory:
            hidden, residual = self._cross_attention(
                hidden, residual, cast("CachedAttention", attention), memory
            )
        return _run_branch(self._mlp_norms, self._mlps, hidden, residual, use_dual_ffn)

    def _attend(self, projected: Tensor, rotation: Rotation | None, attention: AttentionBackend) -> Tensor:
        rows, tokens, _ = projected.shape
        heads = projected.view(rows, tokens, -1, self._head_dim)
        queries = heads[:, :, : self._num_heads]
        new_kv = heads[:, :, self._num_heads :].view(rows, tokens, 2, -1, self._head_dim)
        pages = None
        if self._attends_in_place and isinstance(attention, PagedBackend):
            pages = attention.pages(self._index, new_kv)
        self._rotate_and_store(heads, self._num_heads, self._head_norms, rotation, pages)
        if pages:
            return self._paged_attention(queries, pages, self._window)
        return attention.attend(self._index, queries, new_kv, self._window)


class _CrossAttention:
    """The encoder computes the keys and values."""

    def __init__(self, config: TransformerConfig, weights: Weights, name: str, index: int) -> None:
        self._index, self._head_dim = index, config.head_dim
        self._norm = _Norm(weights, f"{name}_layer_norm", config.norm_eps)
        self._q_proj, self._o_proj = weights.linear(f"{name}.q_proj"), weights.linear(f"{name}.o_proj")

    def __call__(
        self, hidden: Tensor, residual: Tensor, attention: CachedAttention, memory: CrossMemory
    ) -> tuple[Tensor, Tensor]:
        hidden, residual = self._norm(hidden, residual)
        queries = self._q_proj(hidden).view(*hidden.shape[:2], -1, self._head_dim)
        if memory.queries is not None:
            memory.queries.append(queries)
        return self._o_proj(attention.cross_attend(memory.kv[self._index], memory.lengths, queries)), residual


def _build_mlp(weights: Weights, start: str, config: TransformerConfig, scale: Tensor | None) -> Linear:
    if config.routing and f"{start}mlp.gate.weight" in weights:
        return MixtureOfExperts(weights, f"{start}mlp", config.routing)
    gated = f"{start}mlp.gate_proj.weight" in weights
    up_proj = weights.linear(*[f"{start}mlp.gate_proj"] * gated, f"{start}mlp.up_proj")
    down_proj = weights.linear(f"{start}mlp.down_proj", scale=scale)
    activation = SWIGLU.choose(weights.placement) if gated else _ACTIVATIONS[config.activation]
    return lambda hidden: down_proj(activation(up_proj(hidden)))


def _run_branch(
    norms: Sequence[_Norm],
    mlps: Sequence[Linear] | None,
    hidden: Tensor,
    residual: Tensor | None,
    use_dual_ffn: Tensor | bool,
) -> tuple[Tensor, Tensor]:
    """Return each token's output of its own norm and MLP, and the sum of `hidden` and `residual`."""
    if isinstance(use_dual_ffn, bool):
        normed, total = norms[use_dual_ffn](hidden, residual)
        return mlps[use_dual_ffn](normed) if mlps else normed, total
    # Both branches run, so that the shapes are static.
    first, total = _run_branch(norms, mlps, hidden, residual, False)
    second, _ = _run_branch(norms, mlps, total, None, True)
    return torch.where(use_dual_ffn[..., None], second, first), total
