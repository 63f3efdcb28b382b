"""The keys and values of every sequence, in one preallocated pool, and attention over them."""

import math
import mmap
from collections.abc import Iterator, Sequence
from functools import cache as memoized
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omnibus.errors import OmnibusError
from omnibus_services.engine.kvcache.prefix_cache import Slot
from omnibus_services.engine.loading.device import Placement, overflow

_LIKE_LENGTH = 128  # attending to this many places too many costs a CPU about what another call would


def pool(placement: Placement, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros. On a CPU, they take memory only once they are written."""
    dtype = dtype or placement.dtype
    if placement.device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=placement.device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class Batch(Protocol):
    """Where the tokens of a pass stand, and what they attend to."""

    positions: Tensor  # [rows, tokens]

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        """Keep `new`, the keys and values of these tokens, and attend to all so far, or to the last `window`.

        `queries` is [rows, tokens, heads, size], and `new` is [rows, tokens, 2, shared heads, size].
        The result is [rows, tokens, heads x size].
        """


class CachedBatch(Batch, Protocol):
    """Each row continues a sequence of the cache."""

    slots: Tensor  # [rows]

    def recall(self, memory: Tensor, queries: Tensor) -> Tensor:
        """Attend to all of each row's part of another pool, [slots, 2, heads, length, size]."""


class KVCache:
    def __init__(
        self, placement: Placement, slots: int, layers: int, heads: int, context: int, size: int
    ) -> None:
        self.context = context
        self.spare_slot = slots  # takes what the padding of a batch writes
        self.tensor = pool(placement, layers, slots + 1, 2, heads, context, size)
        self.layers = self.tensor.unbind()

    def overflowed(self, slot: Slot) -> OmnibusError:
        """The error to raise. It empties the slot, since no mask hides a NaN from the next sequence."""
        self.tensor[:, slot.index], slot.held = 0, []
        return overflow("Serve it in a wider --dtype.")

    def copy(self, source: int, target: int, length: int) -> None:
        self.tensor[:, target, :, :, :length] = self.tensor[:, source, :, :, :length]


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
        grouped, group = _grouped(queries, new.shape[3]), queries.shape[2] // new.shape[3]
        return _ungrouped([run.attend(layer, grouped, window, group) for run in self._runs], queries)

    def recall(self, memory: Tensor, queries: Tensor) -> Tensor:
        grouped, parts = _grouped(queries, memory.shape[2]), []
        for run in self._runs:
            keys, values = memory[run.slots].unbind(1)
            parts.append(scaled_dot_product_attention(grouped[run.rows], keys, values))
        return _ungrouped(parts, queries)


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


def attended(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """`keys` and `values` are [rows, shared heads, length, size]."""
    grouped = _grouped(queries, keys.shape[1])
    return _ungrouped([scaled_dot_product_attention(grouped, keys, values, mask)], queries)


def _grouped(queries: Tensor, shared_heads: int) -> Tensor:
    """The heads that share keys become more queries of one head, so that the keys are read once."""
    rows, _, _, size = queries.shape
    return queries.transpose(1, 2).reshape(rows, shared_heads, -1, size)


def _ungrouped(parts: list[Tensor], queries: Tensor) -> Tensor:
    rows, tokens, heads, size = queries.shape
    joined = torch.cat(parts) if len(parts) > 1 else parts[0]
    return joined.reshape(rows, heads, tokens, size).transpose(1, 2).reshape(rows, tokens, -1)


def causal_mask(positions: Tensor, length: int, dtype: torch.dtype, window: int | None, group: int) -> Tensor:
    """To add to the scores. Attention would make this of a mask of booleans again in every layer."""
    ago = positions.repeat(1, group)[:, None, :, None] - torch.arange(length, device=positions.device)
    return torch.where((ago >= 0) & (ago < (window or length)), 0, -torch.inf).to(dtype)
