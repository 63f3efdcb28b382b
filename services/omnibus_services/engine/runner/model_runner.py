"""Passes over the cache: as they are, or padded to buckets and replayed as graphs."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import LiveBatch, PaddedBatch
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.cuda_graph import Replayed, doubling

# In tokens. The other sequences wait for a chunk, so it is as short as is still efficient.
CPU_CHUNK, GPU_CHUNK = 128, 1024
_SHORTEST_CHUNK, _SHORTEST_LENGTH = 32, 256


class _Pass:
    def __init__(
        self, run: Callable[..., Tensor], cache: KVCache, placement: Placement, padding: Sequence[Tensor]
    ) -> None:
        """`run(batch, *inputs)` reads no value back from the device. `padding` is one row of each input."""
        self._run = run
        self._cache = cache
        self._device = placement.device
        self._replayed: dict[int, Replayed] = {}  # by the length that it attends to
        if placement.graphs:
            row = [tensor.to(self._device) for tensor in (*_places([cache.spare_slot], [0]), *padding)]
            pool = None
            for length in reversed(doubling(_SHORTEST_LENGTH, cache.context)):
                self._replayed[length] = Replayed(
                    partial(self._padded, length), row, self._buckets(length), pool
                )
                pool = self._replayed[length].pool

    def _replay(self, beyond: int, slots: list[int], positions: list[int], *inputs: Tensor) -> Tensor:
        length = min(length for length in self._replayed if length > beyond)
        return self._replayed[length](*_places(slots, positions), *inputs)

    def _buckets(self, length: int) -> list[int]:
        raise NotImplementedError

    def _padded(self, length: int, slots: Tensor, positions: Tensor, *inputs: Tensor) -> Tensor:
        raise NotImplementedError


class Stepper(_Pass):
    """One position of many sequences."""

    @torch.inference_mode()
    def __call__(self, slots: list[int], positions: list[int], *inputs: Tensor) -> Tensor:
        if self._replayed:
            return self._replay(max(positions), slots, positions, *inputs)
        order = np.argsort(slots)  # which puts neighbours together
        batch = LiveBatch(self._cache, sorted(slots), [positions[row] for row in order])
        return self._run(batch, *(tensor[order].to(self._device) for tensor in inputs))[order.argsort()]

    def _buckets(self, length: int) -> list[int]:
        return doubling(1, self._cache.spare_slot)

    def _padded(self, length: int, slots: Tensor, positions: Tensor, *inputs: Tensor) -> Tensor:
        return self._run(PaddedBatch(self._cache, slots, positions, length), *inputs)


class Reader(_Pass):
    """Many positions of one sequence: a `chunk` of its prompt, or less."""

    @property
    def chunk(self) -> int:
        return CPU_CHUNK if self._device.type == "cpu" else GPU_CHUNK

    @torch.inference_mode()
    def __call__(self, slot: int, start: int, *inputs: Tensor) -> None:
        tokens = len(inputs[0])
        if self._replayed:
            self._replay(start + tokens, [slot] * tokens, [start] * tokens, *inputs)
        else:
            batch = LiveBatch(self._cache, [slot], [start], tokens)
            self._run(batch, *(tensor[None].to(self._device) for tensor in inputs))

    def _buckets(self, length: int) -> list[int]:
        return doubling(_SHORTEST_CHUNK, min(self.chunk, length))

    def _padded(self, length: int, slots: Tensor, positions: Tensor, *inputs: Tensor) -> Tensor:
        # The padding is written behind the prompt, where each position is written again before it is read.
        positions = (positions[:1] + torch.arange(len(slots), device=self._device)).clamp(max=length - 1)
        batch = PaddedBatch(self._cache, slots[:1], positions, length)
        return self._run(batch, *(tensor[None] for tensor in inputs))[0]


def _places(slots: list[int], positions: list[int]) -> tuple[Tensor, Tensor]:
    return torch.tensor(slots), torch.tensor(positions)[:, None]
