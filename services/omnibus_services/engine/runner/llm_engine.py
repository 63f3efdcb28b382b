"""Continuous batching for text: a job prefills its prompt in chunks, then shares each decode step."""

from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.prefix_cache import CacheSlot, PrefixCache
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.model_runner import DecodeRunner, PrefillRunner
from omnibus_services.engine.sampling import Sampler, SamplingParams
from omnibus_services.runtime.jobs import Batched, Call

_OVERFLOW = -1  # A decode step returns this instead of a token.


@dataclass(frozen=True)
class MediaEmbeddings:
    """These embeddings replace the prompt's tokens from `start` on."""

    start: int
    embeddings: Tensor
    digest: bytes  # This identifies the input from which the embeddings were made.


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]  # The last token is never replaced by media.
    media: Sequence[MediaEmbeddings] = ()

    @property
    def keys(self) -> list[Hashable]:
        """Two prompts share a cached prefix as far as their keys are equal."""
        keys: list[Hashable] = list(self.tokens)
        for item in self.media:
            span = range(len(item.embeddings))
            keys[item.start : item.start + len(span)] = [(item.digest, offset) for offset in span]
        return keys


@dataclass
class TextSequence:
    slot: CacheSlot
    prompt: Prompt
    params: SamplingParams
    num_cached_tokens: int  # The prefix cache held this many of the prompt's tokens.
    token: int  # The latest token is not yet in the KV cache.
    num_output_tokens: int = 0


class LLMEngine:
    def __init__(
        self, backbone: Backbone, head: Linear, placement: Placement, num_slots: int, context: int
    ) -> None:
        self.num_slots = num_slots
        self.context = context
        self.vocab_size = len(backbone.embed.rows)
        self._backbone = backbone
        self._head = head
        self._device = placement.device
        self._prefix_cache = PrefixCache(num_slots)
        config = backbone.config
        self._cache = KVCache(
            placement, num_slots, config.num_layers, config.num_kv_heads, context, config.head_dim
        )
        blank = torch.zeros(1, backbone.embed.rows.shape[1], dtype=placement.dtype)
        self._prefill_runner = PrefillRunner(
            lambda attention, hidden: backbone(hidden, attention), self._cache, placement, [blank]
        )
        self._sampler = Sampler(placement, num_slots, self.vocab_size)
        padding = torch.tensor([[0]]), torch.tensor([SamplingParams().as_row(0)])
        self._decode_runner = DecodeRunner(self._decode_step, self._cache, placement, padding)
        self._decode = Batched(self._decode_batch, max_batch=num_slots, stateless=False)

    @contextmanager
    def open_sequence(
        self, prompt: Prompt, params: SamplingParams, output: Sequence[int] = ()
    ) -> Iterator[TextSequence]:
        """Claim a slot of the KV cache. Call this from a job, which runs on the device thread.

        A preempted sequence resumes with its `output` so far, and recomputes what the cache has lost.
        """
        whole = Prompt([*prompt.tokens, *output], prompt.media)
        with self._prefix_cache.claim(whole.keys[:-1], self._cache.copy) as slot:
            self._sampler.begin(slot.index, params, prompt.tokens, output)
            yield TextSequence(slot, whole, params, len(slot.cached_keys), whole.tokens[-1], len(output))

    def restrict(self, sequence: TextSequence, allowed: Tensor | None) -> None:
        """Limit the sequence's next tokens to a mask over the vocabulary."""
        self._sampler.restrict(sequence.slot.index, allowed)

    def next_token(self, sequence: TextSequence) -> Generator[Call, Any, int]:
        """Prefill what is left of the prompt, then decode one token. Use it with `yield from` in a job."""
        while len(sequence.slot.cached_keys) < len(sequence.prompt.tokens) - 1:
            yield Call(self._prefill_chunk, sequence)
        token: int = yield Call(self._decode, sequence)
        if token == _OVERFLOW:
            raise self._cache.clear_overflow(sequence.slot)
        return token

    @torch.inference_mode()
    def _prefill_chunk(self, sequence: TextSequence) -> None:
        prompt, start = sequence.prompt, len(sequence.slot.cached_keys)
        stop = min(start + self._prefill_runner.chunk_size, len(prompt.tokens) - 1)
        hidden = self._backbone.embed(torch.tensor(prompt.tokens[start:stop], device=self._device))
        for item in prompt.media:
            first, last = max(item.start, start), min(item.start + len(item.embeddings), stop)
            if first < last:
                hidden[first - start : last - start] = item.embeddings[first - item.start : last - item.start]
        self._prefill_runner(sequence.slot.index, start, hidden)
        sequence.slot.cached_keys += prompt.keys[start:stop]

    def _decode_batch(self, sequences: list[TextSequence]) -> list[int]:
        chosen: list[int] = self._decode_runner(
            [sequence.slot.index for sequence in sequences],
            [len(sequence.slot.cached_keys) for sequence in sequences],
            torch.tensor([[sequence.token] for sequence in sequences]),
            torch.tensor([sequence.params.as_row(sequence.num_output_tokens) for sequence in sequences]),
        ).tolist()  # This is the step's only copy to the host.
        for sequence, token in zip(sequences, chosen, strict=True):
            sequence.slot.cached_keys.append(
                sequence.token if sequence.num_output_tokens else sequence.prompt.keys[-1]
            )
            sequence.token, sequence.num_output_tokens = token, sequence.num_output_tokens + 1
        return chosen

    def _decode_step(self, attention: CachedAttention, tokens: Tensor, params_rows: Tensor) -> Tensor:
        hidden = self._backbone(self._backbone.embed(tokens), attention)[:, 0]
        return self._sampler(self._head(hidden), attention.slots, params_rows).masked_fill_(
            hidden.isnan().any(-1), _OVERFLOW
        )
