"""Continuous batching: a job reads its prompt in chunks, and then each of its tokens is a shared step."""

import os
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omnibus.errors import SetupError
from omnibus_services.engine.cache import Batch, KVCache, LiveBatch
from omnibus_services.engine.decoder import Decoder
from omnibus_services.engine.devices import Placement
from omnibus_services.engine.linear import Linear
from omnibus_services.engine.sampling import Sampler, Sampling
from omnibus_services.engine.slots import Slot, Slots
from omnibus_services.engine.steps import Stepper
from omnibus_services.runtime.jobs import Batched, Call

# In tokens. The other sequences wait for a chunk, so it is as short as is still efficient.
CPU_CHUNK, GPU_CHUNK = 128, 1024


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
        self.vocabulary = len(decoder.embeddings)
        self._decoder = decoder
        self._head = head
        self._device = placement.device
        self._chunk = CPU_CHUNK if placement.device.type == "cpu" else GPU_CHUNK
        self._slots = Slots(slots)
        self._cache = KVCache(
            placement, slots, len(decoder.layers), decoder.shared_heads, context, decoder.head_size
        )
        self._sampler = Sampler(placement, slots, self.vocabulary)
        padding = torch.tensor([[0]]), torch.tensor([Sampling().row(0)])
        self._stepper = Stepper(self._step, self._cache, placement, padding)
        self._advance = Batched(self._advance_all, max_batch=slots, stateless=False)

    @contextmanager
    def thread(self, prompt: Prompt, sampling: Sampling) -> Iterator[Thread]:
        """For a job, so on the device's thread. What it leaves in the cache serves later prompts."""
        slot, source = self._slots.take(prompt.keys[:-1])
        try:
            if source is not slot:
                shared, slot.held = slot.held, []  # not held until it is copied
                self._cache.copy(source.index, slot.index, len(shared))
                slot.held = shared
            self._sampler.begin(slot.index, sampling, prompt.tokens)
            yield Thread(slot, prompt, sampling, reused=len(slot.held), token=prompt.tokens[-1])
        finally:
            self._slots.give_back(slot)

    def restrict(self, thread: Thread, allowed: Tensor | None) -> None:
        """A mask over the vocabulary, for its next tokens."""
        self._sampler.restrict(thread.slot.index, allowed)

    def next_token(self, thread: Thread) -> Generator[Call, Any, int]:
        """For `yield from` in a job."""
        while len(thread.slot.held) < len(thread.prompt.tokens) - 1:
            yield Call(self._read_chunk, thread)
        token: int = yield Call(self._advance, thread)
        return token

    @torch.inference_mode()
    def _read_chunk(self, thread: Thread) -> None:
        prompt, start = thread.prompt, len(thread.slot.held)
        stop = min(start + self._chunk, len(prompt.tokens) - 1)
        hidden = self._decoder.embed(torch.tensor(prompt.tokens[start:stop], device=self._device))
        for medium in prompt.media:
            first, last = max(medium.start, start), min(medium.start + len(medium.embeddings), stop)
            if first < last:
                hidden[first - start : last - start] = medium.embeddings[
                    first - medium.start : last - medium.start
                ]
        self._decoder(hidden[None], LiveBatch(self._cache, [thread.slot.index], [start], stop - start))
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

    def _step(self, batch: Batch, tokens: Tensor, settings: Tensor) -> Tensor:
        hidden = self._decoder(self._decoder.embed(tokens), batch)
        return self._sampler(self._head(hidden[:, 0]), batch.slots, settings)


def fitted(
    decoder: Decoder, placement: Placement, slots: int, context: int, megabytes: float | None, shrink: bool
) -> tuple[int, int]:
    """How many slots of how many tokens the memory holds. With `shrink`, the context gives way first."""
    budget = _spare_bytes(placement) if megabytes is None else megabytes * 1e6
    tokens = int(budget) // (
        len(decoder.layers) * 2 * decoder.shared_heads * decoder.head_size * placement.dtype.itemsize
    )
    while shrink and context > 4096 and tokens // context <= min(slots, 8):
        context //= 2
    if (room := tokens // context - 1) < 1:  # one is the spare
        raise SetupError(
            f"The memory for the cache holds {tokens // 2:,} tokens. Set max_context to that or less."
        )
    return min(slots, room), context


def _spare_bytes(placement: Placement) -> float:
    if placement.device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 4
    free, total = torch.cuda.mem_get_info(placement.device)
    allowed = (
        total * torch.cuda.get_per_process_memory_fraction(placement.device) - torch.cuda.memory_reserved()
    )
    return 0.6 * float(min(free, allowed))  # the rest is for steps, and for a worker that shares the GPU
