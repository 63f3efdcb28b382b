"""Implements a dual-AR model: a slow transformer samples each frame's semantic code, and a fast one its
other codes.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import DepthCache
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.model import NO_FRAME, StepOutput
from omnibus_services.engine.runner.speech_engine import FrameModel
from omnibus_services.engine.sampling import Sampler, SamplingParams
from omnibus_services.engine.transformer import (
    META_LLAMA_KEYS,
    Transformer,
    TransformerConfig,
    rotary_frequencies,
)

AUDIO_TOKEN = -1  # This takes the place of a token where a position holds a codec frame.
RAS_WINDOW = 10  # A semantic code that repeats within this many steps is sampled again.
_SLOW, _FAST = "text_model.model", "audio_decoder"


class FishSpeechNetwork(FrameModel):
    def __init__(self, config: dict[str, Any], eos_token: int, weights: Weights) -> None:
        """`eos_token` is the token that closes a chat turn."""
        weights.rename(META_LLAMA_KEYS)
        fast, placement = config["audio_decoder_config"], weights.placement
        self.num_codebooks: int = fast["num_codebooks"]
        self._eos_index: int = fast["vocab_size"]  # This is an index into the head's rows.
        self._first_semantic_token: int = config["semantic_start_token_id"]
        self._slow = Transformer(_transformer_config(config["text_config"]), weights, _SLOW, cached=True)
        self._fast = Transformer(_transformer_config(fast), weights, _FAST, cached=True)
        embeddings = weights.take(f"{_SLOW}.embeddings.weight")
        self._embed_tokens = Embedding(embeddings, placement)
        self._embed_fast_codes = Embedding(weights.take(f"{_FAST}.embeddings.weight"), placement)
        self._embed_codes = CodebookEmbedding(
            weights.take(f"{_FAST}.codebook_embeddings.weight"),
            [self._eos_index] * self.num_codebooks,
            placement,
        )
        # Speech needs only these rows, which are a fortieth of the vocabulary.
        self._head = linear(
            torch.cat(
                [
                    embeddings[self._first_semantic_token :][: self._eos_index],
                    embeddings[eos_token : eos_token + 1],
                ]
            ),
            None,
            placement,
        )
        self._fast_head = weights.linear(f"{_FAST}.output")

        self.cache_shape = self._slow.config
        self._sampler = Sampler(placement)
        self.history_shape = (RAS_WINDOW, self.num_codebooks)
        self.prefill_padding = {
            "tokens": torch.tensor(0),
            "frames": torch.zeros(self.num_codebooks, dtype=torch.long),
        }
        self.decode_padding = {
            "tokens": 0,
            "params": [SamplingParams().as_row()] * 2,
            "uniform": np.zeros((2, self.num_codebooks), np.float32),
        }

    def read(self, attention: CachedAttention, tokens: Tensor, frames: Tensor) -> Tensor:
        is_frame = tokens == AUDIO_TOKEN
        text = self._embed_tokens(torch.where(is_frame, self._first_semantic_token + frames[..., 0], tokens))
        audio = (text + self._embed_codes(frames)) / math.sqrt(self.num_codebooks + 1)
        return self._slow(torch.where(is_frame[..., None], audio, text), attention)

    def step(
        self, attention: CachedAttention, history: Tensor, tokens: Tensor, params: Tensor, uniform: Tensor
    ) -> StepOutput:
        """`history` is -1 before the first frame."""
        recent = history.long()
        hidden = self.read(attention, tokens[:, None], recent[:, -1:].clamp(min=0))
        logits = self._head(hidden)
        logits[:, 0, -1].masked_fill_(tokens != AUDIO_TOKEN, -torch.inf)  # The first step cannot end.
        max_repeats = torch.ones_like(tokens)
        semantic = self._sampler.sample_with_ras(
            logits, params, uniform[:, :, :1], recent[:, :, :1], max_repeats
        )[:, 0]
        codes = [semantic.clamp(max=self._eos_index - 1)]
        depth_cache = DepthCache(hidden, self.num_codebooks)
        for codebook in range(1, self.num_codebooks):
            latest = self._embed_fast_codes(codes[-1])[:, None]
            inputs = latest if codebook > 1 else torch.cat([hidden, latest], 1)
            predicted = self._fast(inputs, depth_cache.advance(inputs.shape[1]))[:, -1]
            codes.append(
                self._sampler.sample(
                    self._fast_head(predicted.contiguous()), params[:, 0], uniform[:, 0, codebook]
                )
            )
        return StepOutput(torch.stack(codes, 1), predicted, (semantic == self._eos_index) * NO_FRAME)


def _transformer_config(sizes: dict[str, Any]) -> TransformerConfig:
    shape = (sizes[key] for key in ("n_layer", "n_head", "n_local_heads", "head_dim", "norm_eps"))
    layers, heads, num_kv_heads, head_dim, epsilon = shape
    frequencies = rotary_frequencies(sizes["rope_base"], head_dim)
    return TransformerConfig(
        layers,
        heads,
        num_kv_heads,
        head_dim,
        epsilon,
        frequencies,
        interleaved=True,
        rotary_dtype=torch.bfloat16,
        max_positions=sizes.get("max_seq_len"),
    )
