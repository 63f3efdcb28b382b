"""Runs Whisper's decoder on the engine's KV cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.pool import allocate_pool
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.layers.norm import load_layer_norm
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.transcriber.whisper.config import ModelConfig

# The hook receives each layer's index and cross-attention queries.
QueryHook = Callable[[int, Tensor], None]


class WhisperNetwork:
    def __init__(self, weights: Weights, config: ModelConfig, slots: int) -> None:
        placement, frames = weights.placement, config.max_source_positions
        self.num_layers, self.num_kv_heads = config.decoder_layers, config.decoder_attention_heads
        self.head_dim = config.d_model // self.num_kv_heads
        # A checkpoint may have either or both of two tied tensors.
        names = [name for name in ("decoder.embed_tokens.weight", "proj_out.weight") if name in weights]
        tables = [weights.take(name) for name in names or ["decoder.embed_tokens.weight"]]
        self._embed_tokens = Embedding(tables[0], placement)
        self.head = linear(tables[-1], None, placement)
        self._embed_positions = weights.put("decoder.embed_positions.weight")
        self._norm = load_layer_norm(weights, "decoder.layer_norm")
        self._layers = [
            _DecoderLayer(weights, f"decoder.layers.{index}", self.head_dim)
            for index in range(self.num_layers)
        ]
        # These hold the cross-attention keys and values of each slot's audio, and its length in frames.
        self.cross_kv = allocate_pool(
            placement, self.num_layers, slots + 1, 2, self.num_kv_heads, frames, self.head_dim
        )
        self._frames = torch.full((slots + 1,), frames, device=placement.device)

    def store(self, slot: int, cross_kv: Sequence[Tensor]) -> None:
        """Give a slot its audio, as each layer's [2, heads, frames, head_dim]."""
        self._frames[slot] = frames = cross_kv[0].shape[2]
        for stored, new in zip(self.cross_kv[:, slot], cross_kv, strict=True):
            stored[:, :, :frames] = new

    def __call__(
        self, tokens: Tensor, attention: CachedAttention, query_hook: QueryHook | None = None
    ) -> Tensor:
        hidden = self._embed_tokens(tokens) + self._embed_positions[attention.positions]
        for index, (layer, cross_kv) in enumerate(zip(self._layers, self.cross_kv, strict=True)):
            hidden = layer(hidden, index, cross_kv, self._frames, attention, query_hook)
        return self._norm(hidden)


class _DecoderLayer:
    def __init__(self, weights: Weights, name: str, head_dim: int) -> None:
        self._head_dim = head_dim
        self._norms = [
            load_layer_norm(weights, f"{name}.{part}_layer_norm")
            for part in ("self_attn", "encoder_attn", "final")
        ]
        self._qkv_proj = weights.linear(*(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self._out_proj = weights.linear(f"{name}.self_attn.out_proj")
        self._cross_q_proj = weights.linear(f"{name}.encoder_attn.q_proj")
        self._cross_out_proj = weights.linear(f"{name}.encoder_attn.out_proj")
        self._fc1, self._fc2 = weights.linear(f"{name}.fc1"), weights.linear(f"{name}.fc2")

    def __call__(
        self,
        hidden: Tensor,
        index: int,
        cross_kv: Tensor,
        frames: Tensor,
        attention: CachedAttention,
        query_hook: QueryHook | None,
    ) -> Tensor:
        rows, tokens, _ = hidden.shape
        qkv = self._qkv_proj(self._norms[0](hidden)).view(rows, tokens, 3, -1, self._head_dim)
        hidden = self._out_proj(attention.attend(index, qkv[:, :, 0], qkv[:, :, 1:])).add_(hidden)
        queries = self._cross_q_proj(self._norms[1](hidden)).view(rows, tokens, -1, self._head_dim)
        if query_hook:
            query_hook(index, queries)
        hidden = self._cross_out_proj(attention.cross_attend(cross_kv, frames, queries)).add_(hidden)
        return self._fc2(gelu(self._fc1(self._norms[2](hidden)))).add_(hidden)
