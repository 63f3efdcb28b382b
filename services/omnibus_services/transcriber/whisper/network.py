"""Runs transformers' Whisper, with its decoder on the engine's KV cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.pool import allocate_pool
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.loading.device import Placement

# The hook receives each layer's index and cross-attention queries.
QueryHook = Callable[[int, Tensor], None]


class SpanAttention:
    """Runs the first token of several rows, each of which hears only its own span of one slot's audio."""

    def __init__(self, slot: int, spans: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.positions = torch.zeros(len(spans), 1, dtype=torch.long, device=device)
        self._slot, self._length = slot, max(stop for _, stop in spans)
        starts, stops = torch.tensor(spans, device=device).T[..., None]
        frames = torch.arange(self._length, device=device)
        self._mask = (starts <= frames) & (frames < stops)

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor) -> Tensor:
        return new_kv[:, :, 1].flatten(2)  # A first token attends only to itself.

    def cross_attend(self, memory: Tensor, queries: Tensor) -> Tensor:
        keys, values = memory[self._slot, :, None, :, : self._length]
        attended = scaled_dot_product_attention(queries.permute(1, 2, 0, 3), keys, values, self._mask)
        return attended.permute(2, 0, 1, 3).flatten(2)


class WhisperNetwork:
    def __init__(self, model: Any, placement: Placement, slots: int) -> None:
        config, decoder = model.config, model.model.decoder
        num_heads, head_dim = config.decoder_attention_heads, config.d_model // config.decoder_attention_heads
        self._placement = placement
        self._encoder = model.model.encoder
        self._embed_tokens = decoder.embed_tokens
        self._embed_positions = decoder.embed_positions.weight
        self._norm = decoder.layer_norm
        self._layers = [_DecoderLayer(layer, placement, head_dim) for layer in decoder.layers]
        self.head = linear(model.proj_out.weight, None, placement)
        self.num_layers, self.num_kv_heads, self.head_dim = len(self._layers), num_heads, head_dim
        # This holds the cross-attention keys and values of each slot's audio.
        self.cross_kv = allocate_pool(
            placement, len(self._layers), slots + 1, 2, num_heads, config.max_source_positions, head_dim
        )

    def encode(self, spectrogram: Tensor, slot: int, start: int = 0, stop: int | None = None) -> None:
        """Encode a window, or some of its frames alone, which transformers' `forward` would refuse."""
        stop = spectrogram.shape[-1] // 2 if stop is None else stop
        encoder, features = self._encoder, self._placement.put(spectrogram[..., 2 * start : 2 * stop])
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(features)))).mT
        hidden = hidden + encoder.embed_positions.weight[: stop - start]
        for layer in encoder.layers:
            hidden = layer(hidden, None)
        (encoded,) = encoder.layer_norm(hidden)
        for layer, cross_kv in zip(self._layers, self.cross_kv[:, slot], strict=True):
            projected = layer.cross_kv_proj(encoded).view(len(encoded), 2, -1, self.head_dim)
            cross_kv[:, :, start:stop] = projected.permute(1, 2, 0, 3)

    def __call__(
        self, tokens: Tensor, attention: CachedAttention | SpanAttention, query_hook: QueryHook | None = None
    ) -> Tensor:
        hidden: Tensor = self._embed_tokens(tokens) + self._embed_positions[attention.positions]
        for index, (layer, cross_kv) in enumerate(zip(self._layers, self.cross_kv, strict=True)):
            hidden = layer(hidden, index, cross_kv, attention, query_hook)
        normed: Tensor = self._norm(hidden)
        return normed


class _DecoderLayer:
    def __init__(self, layer: Any, placement: Placement, head_dim: int) -> None:
        def fuse(*parts: Any) -> Linear:
            biases = [
                part.weight.new_zeros(len(part.weight)) if part.bias is None else part.bias for part in parts
            ]
            return linear(torch.cat([part.weight for part in parts]), torch.cat(biases), placement)

        self_attn, cross_attn = layer.self_attn, layer.encoder_attn
        self._head_dim = head_dim
        self._norms = layer.self_attn_layer_norm, layer.encoder_attn_layer_norm, layer.final_layer_norm
        self._qkv_proj = fuse(self_attn.q_proj, self_attn.k_proj, self_attn.v_proj)
        self._out_proj = fuse(self_attn.out_proj)
        self._cross_q_proj, self._cross_out_proj = fuse(cross_attn.q_proj), fuse(cross_attn.out_proj)
        self._fc1, self._fc2 = fuse(layer.fc1), fuse(layer.fc2)
        self.cross_kv_proj = fuse(cross_attn.k_proj, cross_attn.v_proj)

    def __call__(
        self,
        hidden: Tensor,
        index: int,
        cross_kv: Tensor,
        attention: CachedAttention | SpanAttention,
        query_hook: QueryHook | None,
    ) -> Tensor:
        rows, tokens, _ = hidden.shape
        qkv = self._qkv_proj(self._norms[0](hidden)).view(rows, tokens, 3, -1, self._head_dim)
        hidden = self._out_proj(attention.attend(index, qkv[:, :, 0], qkv[:, :, 1:])).add_(hidden)
        queries = self._cross_q_proj(self._norms[1](hidden)).view(rows, tokens, -1, self._head_dim)
        if query_hook:
            query_hook(index, queries)
        hidden = self._cross_out_proj(attention.cross_attend(cross_kv, queries)).add_(hidden)
        return self._fc2(gelu(self._fc1(self._norms[2](hidden)))).add_(hidden)
