"""One step of many sequences: as they are, or padded to buckets and replayed as a graph."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omnibus_services.engine.cache import KVCache, LiveBatch, PaddedBatch
from omnibus_services.engine.devices import Placement
from omnibus_services.engine.graphs import Replayed

_SHORTEST_BUCKET = 256


class Stepper:
    def __init__(
        self, step: Callable[..., Tensor], cache: KVCache, placement: Placement, padding: Sequence[Tensor]
    ) -> None:
        """`step(batch, *inputs)` reads no value back from the device. `padding` is one row of each input."""
        self._step = step
        self._cache = cache
        self._device = placement.device
        self._replayed: dict[int, Replayed] = {}
        if placement.graphs:
            row = [tensor.to(self._device) for tensor in (*_places([cache.spare_slot], [0]), *padding)]
            sizes, pool = _doubling(1, cache.spare_slot), None
            for length in reversed(_doubling(_SHORTEST_BUCKET, cache.context)):
                self._replayed[length] = Replayed(partial(self._padded, length), row, sizes, pool)
                pool = self._replayed[length].pool

    @torch.inference_mode()
    def __call__(self, slots: list[int], positions: list[int], *inputs: Tensor) -> Tensor:
        if not self._replayed:
            order = np.argsort(slots)  # which puts neighbours together
            batch = LiveBatch(self._cache, sorted(slots), [positions[row] for row in order])
            return self._step(batch, *(tensor[order].to(self._device) for tensor in inputs))[order.argsort()]
        length = min(length for length in self._replayed if length > max(positions))
        return self._replayed[length](*_places(slots, positions), *inputs)

    def _padded(self, length: int, slots: Tensor, positions: Tensor, *inputs: Tensor) -> Tensor:
        return self._step(PaddedBatch(self._cache, slots, positions, length), *inputs)


def _places(slots: list[int], positions: list[int]) -> tuple[Tensor, Tensor]:
    return torch.tensor(slots), torch.tensor(positions)[:, None]


def _doubling(first: int, last: int) -> list[int]:
    return [*(first << power for power in range(last.bit_length()) if first << power < last), last]
