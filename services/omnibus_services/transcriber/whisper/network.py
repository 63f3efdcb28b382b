"""transformers' Whisper, with its decoder on the engine's cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.pool import KVCache, allocate_pool
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.loading.device import Placement

Spy = Callable[[int, Tensor], None]  # is shown each layer's queries to the audio


class Network:
    def __init__(self, model: Any, placement: Placement, slots: int) -> None:
        config, decoder = model.config, model.model.decoder
        heads, size = config.decoder_attention_heads, config.d_model // config.decoder_attention_heads
        self._placement = placement
        self._encoder = model.model.encoder
        self._words, self._places, self._norm = (
            decoder.embed_tokens,
            decoder.embed_positions.weight,
            decoder.layer_norm,
        )
        self._layers = [_Layer(layer, placement, size) for layer in decoder.layers]
        self.head = linear(model.proj_out.weight, None, placement)
        self.cache = KVCache(placement, slots, len(self._layers), heads, config.max_target_positions, size)
        # The keys and values of each slot's audio.
        self.heard = allocate_pool(
            placement, len(self._layers), slots + 1, 2, heads, config.max_source_positions, size
        )

    def hear(self, spectrogram: Tensor, slot: int) -> None:
        (encoded,) = self._encoder(self._placement.put(spectrogram)).last_hidden_state
        for layer, heard in zip(self._layers, self.heard[:, slot], strict=True):
            heard.copy_(
                layer.remember(encoded).view(len(encoded), 2, -1, heard.shape[-1]).permute(1, 2, 0, 3)
            )

    def __call__(self, tokens: Tensor, attention: CachedAttention, spy: Spy | None = None) -> Tensor:
        hidden: Tensor = self._words(tokens) + self._places[attention.positions]
        for index, (layer, heard) in enumerate(zip(self._layers, self.heard, strict=True)):
            hidden = layer(hidden, index, heard, attention, spy)
        normed: Tensor = self._norm(hidden)
        return normed


class _Layer:
    def __init__(self, layer: Any, placement: Placement, head_dim: int) -> None:
        def fused(*parts: Any) -> Linear:
            biases = [
                part.weight.new_zeros(len(part.weight)) if part.bias is None else part.bias for part in parts
            ]
            return linear(torch.cat([part.weight for part in parts]), torch.cat(biases), placement)

        own, audio = layer.self_attn, layer.encoder_attn
        self._size = head_dim
        self._norms = layer.self_attn_layer_norm, layer.encoder_attn_layer_norm, layer.final_layer_norm
        self._project, self._merge = fused(own.q_proj, own.k_proj, own.v_proj), fused(own.out_proj)
        self._ask, self._merge_audio = fused(audio.q_proj), fused(audio.out_proj)
        self._up, self._down = fused(layer.fc1), fused(layer.fc2)
        self.remember = fused(audio.k_proj, audio.v_proj)

    def __call__(
        self, hidden: Tensor, index: int, heard: Tensor, attention: CachedAttention, spy: Spy | None
    ) -> Tensor:
        rows, tokens, _ = hidden.shape
        projected = self._project(self._norms[0](hidden)).view(rows, tokens, 3, -1, self._size)
        hidden = self._merge(attention.attend(index, projected[:, :, 0], projected[:, :, 1:])).add_(hidden)
        queries = self._ask(self._norms[1](hidden)).view(rows, tokens, -1, self._size)
        if spy:
            spy(index, queries)
        hidden = self._merge_audio(attention.cross_attend(heard, queries)).add_(hidden)
        return self._down(gelu(self._up(self._norms[2](hidden)))).add_(hidden)
