"""The attention backends that read and write the KV cache."""

from collections.abc import Iterator, Sequence
from functools import cache as memoized
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.layers.attention import (
    Batch,
    attended,
    causal_mask,
    group_queries,
    ungroup_output,
)

_LIKE_LENGTH = 128  # attending to this many places too many costs a CPU about what another call would


class CachedBatch(Batch, Protocol):
    """Each row continues a sequence of the cache."""

    slots: Tensor  # [rows]

    def recall(self, memory: Tensor, queries: Tensor) -> Tensor:
        """Attend to all of each row's part of another pool, [slots, 2, heads, length, size]."""


class LiveBatch:
    """Rows attend where they lie, so nothing is copied. Neighbours of like length do so in one call."""

    def __init__(self, cache: KVCache, slots: Sequence[int], starts: Sequence[int], tokens: int = 1) -> None:
        device = cache.tensor.device
        self.slots = torch.tensor(slots, device=device)
        self.positions = torch.tensor(np.add.outer(starts, range(tokens)), device=device)
        self._cache = cache
        self._places = self.slots[:, None]
        self._runs = [
            _Run(cache, rows, slots[rows.start], self.positions[rows], max(starts[rows]) + tokens)
            for rows in _neighbours(slots, starts)
        ]

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        self._cache.layers[layer][self._places, :, :, self.positions] = new
        grouped, group = group_queries(queries, new.shape[3]), queries.shape[2] // new.shape[3]
        return ungroup_output([run.attend(layer, grouped, window, group) for run in self._runs], queries)

    def recall(self, memory: Tensor, queries: Tensor) -> Tensor:
        grouped, parts = group_queries(queries, memory.shape[2]), []
        for run in self._runs:
            keys, values = memory[run.slots].unbind(1)
            parts.append(scaled_dot_product_attention(grouped[run.rows], keys, values))
        return ungroup_output(parts, queries)


class _Run:
    """Rows of a batch whose slots follow each other, so that their keys are one view."""

    def __init__(self, cache: KVCache, rows: slice, slot: int, positions: Tensor, length: int) -> None:
        self.rows = rows
        self.slots = slice(slot, slot + len(positions))
        keys, values = cache.tensor[:, self.slots, :, :, :length].unbind(2)
        self._keys, self._values = keys.unbind(), values.unbind()
        self._mask = memoized(partial(causal_mask, positions, length, keys.dtype))

    def attend(self, layer: int, grouped: Tensor, window: int | None, group: int) -> Tensor:
        mask = self._mask(window, group)
        return scaled_dot_product_attention(grouped[self.rows], self._keys[layer], self._values[layer], mask)


def _neighbours(slots: Sequence[int], starts: Sequence[int]) -> Iterator[slice]:
    first = 0
    for row in range(1, len(slots)):
        if slots[row] != slots[row - 1] + 1 or abs(starts[row] - starts[first]) > _LIKE_LENGTH:
            yield slice(first, row)
            first = row
    yield slice(first, len(slots))


class PaddedBatch:
    """Every row attends to `length` places under a mask. No shape depends on a value, as a graph needs."""

    def __init__(self, cache: KVCache, slots: Tensor, positions: Tensor, length: int) -> None:
        self.slots = slots
        self.positions = positions
        self._cache = cache
        self._length = length
        self._mask = memoized(partial(causal_mask, positions, length, cache.tensor.dtype))

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        stored = self._cache.layers[layer]
        stored[self.slots[:, None], :, :, self.positions] = new
        mask = self._mask(window, queries.shape[2] // new.shape[3])
        return self.recall(stored[:, :, :, : self._length], queries, mask)

    def recall(self, memory: Tensor, queries: Tensor, mask: Tensor | None = None) -> Tensor:
        keys, values = memory[self.slots].unbind(1)
        return attended(queries, keys, values, mask)
