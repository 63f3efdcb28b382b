"""Continuous batching: a job reads its prompt in chunks, and then each of its tokens is a shared step."""

from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CachedBatch
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.prefix_cache import Slot, Slots
from omnibus_services.engine.layers.backbone import Decoder
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.model_runner import Reader, Stepper
from omnibus_services.engine.sampling import Sampler, Sampling
from omnibus_services.runtime.jobs import Batched, Call

_OVERFLOW = -1  # in place of a token


@dataclass(frozen=True)
class Media:
    """Embeddings that take the place of a prompt's tokens from `start` on."""

    start: int
    embeddings: Tensor
    digest: bytes  # of all that they were made from


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]  # of which the last is no medium's
    media: Sequence[Media] = ()
    salt: Hashable = None  # whatever else conditions it

    @property
    def keys(self) -> list[Hashable]:
        """Two prompts share their cached start as far as these are equal."""
        keys: list[Hashable] = list(self.tokens)
        for medium in self.media:
            span = range(len(medium.embeddings))
            keys[medium.start : medium.start + len(span)] = [(medium.digest, offset) for offset in span]
        return keys if self.salt is None else [(self.salt, keys[0]), *keys[1:]]


@dataclass
class Thread:
    """One sequence under way."""

    slot: Slot
    prompt: Prompt
    sampling: Sampling
    reused: int  # of the prompt's tokens
    token: int  # the latest, which is not yet in the cache
    written: int = 0


class Engine:
    def __init__(
        self, decoder: Decoder, head: Linear, placement: Placement, slots: int, context: int
    ) -> None:
        self.slots = slots
        self.context = context
        self.vocabulary = len(decoder.embed.rows)
        self._decoder = decoder
        self._head = head
        self._device = placement.device
        self._slots = Slots(slots)
        layout = decoder.layout
        self._cache = KVCache(placement, slots, layout.layers, layout.shared_heads, context, layout.head_size)
        blank = torch.zeros(1, decoder.embed.rows.shape[1], dtype=placement.dtype)
        self._reader = Reader(lambda batch, hidden: decoder(hidden, batch), self._cache, placement, [blank])
        self._sampler = Sampler(placement, slots, self.vocabulary)
        padding = torch.tensor([[0]]), torch.tensor([Sampling().row(0)])
        self._stepper = Stepper(self._step, self._cache, placement, padding)
        self._advance = Batched(self._advance_all, max_batch=slots, stateless=False)

    @contextmanager
    def thread(self, prompt: Prompt, sampling: Sampling) -> Iterator[Thread]:
        """For a job, so on the device's thread."""
        with self._slots.claimed(prompt.keys[:-1], self._cache.copy) as slot:
            self._sampler.begin(slot.index, sampling, prompt.tokens)
            yield Thread(slot, prompt, sampling, reused=len(slot.held), token=prompt.tokens[-1])

    def restrict(self, thread: Thread, allowed: Tensor | None) -> None:
        """A mask over the vocabulary, for its next tokens."""
        self._sampler.restrict(thread.slot.index, allowed)

    def next_token(self, thread: Thread) -> Generator[Call, Any, int]:
        """For `yield from` in a job."""
        while len(thread.slot.held) < len(thread.prompt.tokens) - 1:
            yield Call(self._read_chunk, thread)
        token: int = yield Call(self._advance, thread)
        if token == _OVERFLOW:
            raise self._cache.overflowed(thread.slot)
        return token

    @torch.inference_mode()
    def _read_chunk(self, thread: Thread) -> None:
        prompt, start = thread.prompt, len(thread.slot.held)
        stop = min(start + self._reader.chunk, len(prompt.tokens) - 1)
        hidden = self._decoder.embed(torch.tensor(prompt.tokens[start:stop], device=self._device))
        for medium in prompt.media:
            first, last = max(medium.start, start), min(medium.start + len(medium.embeddings), stop)
            if first < last:
                hidden[first - start : last - start] = medium.embeddings[
                    first - medium.start : last - medium.start
                ]
        self._reader(thread.slot.index, start, hidden)
        thread.slot.held += prompt.keys[start:stop]

    def _advance_all(self, threads: list[Thread]) -> list[int]:
        chosen: list[int] = self._stepper(
            [thread.slot.index for thread in threads],
            [len(thread.slot.held) for thread in threads],
            torch.tensor([[thread.token] for thread in threads]),
            torch.tensor([thread.sampling.row(thread.written) for thread in threads]),
        ).tolist()  # the batch's one copy to the host
        for thread, token in zip(threads, chosen, strict=True):
            thread.slot.held.append(thread.token if thread.written else thread.prompt.keys[-1])
            thread.token, thread.written = token, thread.written + 1
        return chosen

    def _step(self, batch: CachedBatch, tokens: Tensor, settings: Tensor) -> Tensor:
        hidden = self._decoder(self._decoder.embed(tokens), batch)[:, 0]
        return self._sampler(self._head(hidden), batch.slots, settings).masked_fill_(
            hidden.isnan().any(-1), _OVERFLOW
        )
