"""A slow transformer picks a frame's semantic code, and a fast one its other codes, one after another."""

import math
from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.layers.attention import DepthCache
from omnibus_services.engine.layers.codebooks import CodebookEmbedding
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import NO_FRAME, FrameModel
from omnibus_services.engine.sampling import Sampler
from omnibus_services.engine.transformer import (
    META_LLAMA_KEYS,
    Transformer,
    TransformerConfig,
    rotary_frequencies,
)
from omnibus_services.tts.frame_cache import allocate_kv_cache
from omnibus_services.tts.frame_options import FrameOptions

FRAME = -1  # in place of a token
WINDOW = 10  # steps within which a semantic code that comes again is drawn anew
_SLOW, _FAST = "text_model.model", "audio_decoder"


class Network(FrameModel):
    def __init__(self, config: dict[str, Any], end: int, weights: Weights, options: FrameOptions) -> None:
        """`end` is the token that closes a turn."""
        weights.rename(META_LLAMA_KEYS)
        fast, placement = config["audio_decoder_config"], weights.placement
        self.num_codebooks: int = fast["num_codebooks"]
        self._end: int = fast["vocab_size"]  # among the head's rows
        self._first_meaning: int = config["semantic_start_token_id"]
        self._slow = Transformer(_layout(config["text_config"]), weights, _SLOW)
        self._fast = Transformer(_layout(fast), weights, _FAST)
        words = weights.take(f"{_SLOW}.embeddings.weight")
        self._words, self._fast_codes = (
            Embedding(words, placement),
            Embedding(weights.take(f"{_FAST}.embeddings.weight"), placement),
        )
        self._codes = CodebookEmbedding(
            weights.take(f"{_FAST}.codebook_embeddings.weight"), [self._end] * self.num_codebooks, placement
        )
        # Speech needs only these of the vocabulary's rows, which is a fortieth.
        self._head = linear(
            torch.cat([words[self._first_meaning :][: self._end], words[end : end + 1]]), None, placement
        )
        self._fast_head = weights.linear(f"{_FAST}.output")

        self.cache = allocate_kv_cache(self._slow.config, placement, options)
        self._sampler = Sampler(placement)
        self.prefill_padding = [torch.tensor([0]), torch.zeros(1, self.num_codebooks, dtype=torch.long)]
        self.decode_padding = [
            *self.prefill_padding,
            torch.zeros(1, WINDOW, 1, dtype=torch.long),
            torch.zeros(1, 2, self.num_codebooks, Sampler.NUM_PARAMS),
        ]

    def read(self, attention: CachedAttention, tokens: Tensor, frames: Tensor) -> Tensor:
        is_frame = tokens == FRAME
        words = self._words(torch.where(is_frame, self._first_meaning + frames[..., 0], tokens))
        sounds = (words + self._codes(frames)) / math.sqrt(self.num_codebooks + 1)
        return self._slow(torch.where(is_frame[..., None], sounds, words), attention)

    def step(
        self, attention: CachedAttention, tokens: Tensor, frames: Tensor, recent: Tensor, settings: Tensor
    ) -> Tensor:
        hidden = self.read(attention, tokens[:, None], frames[:, None])
        logits = self._head(hidden)
        logits[:, 0, -1].masked_fill_(tokens != FRAME, -torch.inf)  # no speech is empty
        meanings = self._sampler.sample_with_ras(logits, settings[:, :, :1], recent, torch.ones_like(tokens))[
            :, 0
        ]
        codes, depth_cache = (
            [meanings.clamp(max=self._end - 1)],
            DepthCache(hidden.device, self.num_codebooks),
        )
        for codebook in range(1, self.num_codebooks):
            latest = self._fast_codes(codes[-1])[:, None]
            inputs = latest if codebook > 1 else torch.cat([hidden, latest], 1)
            predicted = self._fast(inputs, depth_cache.advance(inputs.shape[1]))[:, -1]
            codes.append(
                self._sampler.sample(self._fast_head(predicted.contiguous()), settings[:, 0, codebook])
            )
        says = (meanings == self._end) * NO_FRAME + 0 * predicted[:, 0].float()  # a code hides a NaN
        return torch.stack([says, *(code.float() for code in codes)], 1)


def _layout(sizes: dict[str, Any]) -> TransformerConfig:
    shape = (sizes[key] for key in ("n_layer", "n_head", "n_local_heads", "head_dim", "norm_eps"))
    layers, heads, num_kv_heads, size, epsilon = shape
    frequencies = rotary_frequencies(sizes["rope_base"], size)
    return TransformerConfig(
        layers, heads, num_kv_heads, size, epsilon, frequencies, interleaved=True, rotary_dtype=torch.bfloat16
    )
