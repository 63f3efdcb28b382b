"""A slow transformer picks a frame's semantic code, and a fast one its other codes, one after another."""

import math
from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedBatch
from omnibus_services.engine.layers.attention import Scratch
from omnibus_services.engine.layers.codebooks import Books
from omnibus_services.engine.layers.embedding import Table
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.speech_engine import NO_FRAME, FrameModel
from omnibus_services.engine.sampling import Sampler
from omnibus_services.engine.transformer import TERSE_NAMES, Layout, Transformer, rotary_frequencies
from omnibus_services.tts.frame_cache import new_cache
from omnibus_services.tts.frame_options import FrameOptions

FRAME = -1  # in place of a token
WINDOW = 10  # steps within which a semantic code that comes again is drawn anew
_SLOW, _FAST = "text_model.model", "audio_decoder"


class Network(FrameModel):
    def __init__(self, config: dict[str, Any], end: int, weights: Weights, options: FrameOptions) -> None:
        """`end` is the token that closes a turn."""
        weights.rename(TERSE_NAMES)
        fast, placement = config["audio_decoder_config"], weights.placement
        self.books: int = fast["num_codebooks"]
        self._end: int = fast["vocab_size"]  # among the head's rows
        self._first_meaning: int = config["semantic_start_token_id"]
        self._slow = Transformer(_layout(config["text_config"]), weights, _SLOW)
        self._fast = Transformer(_layout(fast), weights, _FAST)
        words = weights.take(f"{_SLOW}.embeddings.weight")
        self._words, self._fast_codes = (
            Table(words, placement),
            Table(weights.take(f"{_FAST}.embeddings.weight"), placement),
        )
        self._codes = Books(
            weights.take(f"{_FAST}.codebook_embeddings.weight"), [self._end] * self.books, placement
        )
        # Speech needs only these of the vocabulary's rows, which is a fortieth.
        self._head = linear(
            torch.cat([words[self._first_meaning :][: self._end], words[end : end + 1]]), None, placement
        )
        self._fast_head = weights.linear(f"{_FAST}.output")

        self.cache = new_cache(self._slow.layout, placement, options)
        self._sampler = Sampler(placement)
        self.read_padding = [torch.tensor([0]), torch.zeros(1, self.books, dtype=torch.long)]
        self.step_padding = [
            *self.read_padding,
            torch.zeros(1, WINDOW, 1, dtype=torch.long),
            torch.zeros(1, 2, self.books, Sampler.SETTINGS),
        ]

    def read(self, batch: CachedBatch, tokens: Tensor, frames: Tensor) -> Tensor:
        is_frame = tokens == FRAME
        words = self._words(torch.where(is_frame, self._first_meaning + frames[..., 0], tokens))
        sounds = (words + self._codes(frames)) / math.sqrt(self.books + 1)
        return self._slow(torch.where(is_frame[..., None], sounds, words), batch)

    def step(
        self, batch: CachedBatch, tokens: Tensor, frames: Tensor, recent: Tensor, settings: Tensor
    ) -> Tensor:
        hidden = self.read(batch, tokens[:, None], frames[:, None])
        logits = self._head(hidden)
        logits[:, 0, -1].masked_fill_(tokens != FRAME, -torch.inf)  # no speech is empty
        meanings = self._sampler.draw_unworn(logits, settings[:, :, :1], recent, torch.ones_like(tokens))[
            :, 0
        ]
        codes, scratch = [meanings.clamp(max=self._end - 1)], Scratch(hidden.device, self.books)
        for book in range(1, self.books):
            latest = self._fast_codes(codes[-1])[:, None]
            inputs = latest if book > 1 else torch.cat([hidden, latest], 1)
            predicted = self._fast(inputs, scratch.next(inputs.shape[1]))[:, -1]
            codes.append(self._sampler.draw(self._fast_head(predicted.contiguous()), settings[:, 0, book]))
        says = (meanings == self._end) * NO_FRAME + 0 * predicted[:, 0].float()  # a code hides a NaN
        return torch.stack([says, *(code.float() for code in codes)], 1)


def _layout(sizes: dict[str, Any]) -> Layout:
    shape = (sizes[key] for key in ("n_layer", "n_head", "n_local_heads", "head_dim", "norm_eps"))
    layers, heads, shared_heads, size, epsilon = shape
    frequencies = rotary_frequencies(sizes["rope_base"], size)
    return Layout(
        layers, heads, shared_heads, size, epsilon, frequencies, interleaved=True, rotary_dtype=torch.bfloat16
    )
