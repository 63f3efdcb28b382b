"""Runs Whisper's decoder on the engine's KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.layout import CrossMemory
from omnibus_services.engine.kvcache.pool import allocate_kv
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.lm_head import load_lm_head
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import Transformer, TransformerConfig
from omnibus_services.transcriber.whisper.config import ModelConfig

_KEYS = {
    r"^(decoder\..*)\.self_attn_layer_norm\.": r"\1.input_layernorm.",
    r"^(decoder\..*)\.final_layer_norm\.": r"\1.post_attention_layernorm.",
    r"^(decoder\..*)\.out_proj\.": r"\1.o_proj.",
    r"^(decoder\..*)\.fc1\.": r"\1.mlp.up_proj.",
    r"^(decoder\..*)\.fc2\.": r"\1.mlp.down_proj.",
    r"^decoder\.layer_norm\.": "decoder.norm.",
}


class WhisperNetwork:
    def __init__(self, weights: Weights, config: ModelConfig, slots: int) -> None:
        placement, frames = weights.placement, config.max_source_positions
        heads = config.decoder_attention_heads
        self.shape = TransformerConfig(
            config.decoder_layers, heads, heads, config.d_model // heads, 1e-5, None, activation="gelu"
        )
        # A checkpoint may have either or both of two tied tensors.
        names = [name for name in ("decoder.embed_tokens.weight", "proj_out.weight") if name in weights]
        names = names or ["decoder.embed_tokens.weight"]
        self._embed_tokens = Embedding(weights.take(names[0]), placement)
        self.head = load_lm_head(weights, names[-1], self._embed_tokens.rows if len(names) == 1 else None)
        self._embed_positions = weights.put("decoder.embed_positions.weight")
        weights.rename(_KEYS)
        self._decoder = Transformer(self.shape, weights, "decoder", cached=True)
        # These hold the cross-attention keys and values of each slot's audio, and its length in frames.
        self.cross_kv = allocate_kv(placement, self.shape, slots + 1, frames)
        self._frames = torch.full((slots + 1,), frames, device=placement.device)

    def store(self, slot: int, cross_kv: Sequence[Tensor]) -> None:
        """Give a slot its audio, as each layer's [2, heads, frames, head_dim]."""
        self._frames[slot] = frames = cross_kv[0].shape[2]
        for stored, new in zip(self.cross_kv[:, slot], cross_kv, strict=True):
            stored[:, :, :frames] = new

    def __call__(
        self, tokens: Tensor, attention: CachedAttention, queries: list[Tensor] | None = None
    ) -> Tensor:
        """`queries` receives each layer's cross-attention queries."""
        hidden = self._embed_tokens(tokens) + self._embed_positions[attention.positions]
        return self._decoder(hidden, attention, memory=CrossMemory(self.cross_kv, self._frames, queries))
