"""The keys and values of every sequence, in one preallocated pool, and attention over them."""

import math
import mmap
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omnibus_services.engine.devices import Placement


def pool(placement: Placement, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros. On a CPU, they take memory only once they are written."""
    dtype = dtype or placement.dtype
    if placement.device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=placement.device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class Batch(Protocol):
    """Which sequence each row of a pass continues, and from where."""

    slots: Tensor  # [rows]
    positions: Tensor  # [rows, tokens]

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        """Keep `new`, the keys and values of these tokens, and attend to all so far, or to the last `window`.

        `queries` is [rows, tokens, heads, size], and `new` is [rows, tokens, 2, shared heads, size].
        The result is [rows, tokens, heads x size].
        """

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

    def copy(self, source: int, target: int, length: int) -> None:
        self.tensor[:, target, :, :, :length] = self.tensor[:, source, :, :, :length]


class LiveBatch:
    """Each row attends to its own length where it lies, so nothing is padded or copied."""

    def __init__(self, cache: KVCache, slots: Sequence[int], starts: Sequence[int], tokens: int = 1) -> None:
        device = cache.tensor.device
        self.slots = torch.tensor(slots, device=device)
        self.positions = torch.tensor(np.add.outer(starts, range(tokens)), device=device)
        self._cache = cache
        self._slots = slots
        # For each row, the keys and then the values of each layer.
        self._pasts = [
            [part.unbind() for part in cache.tensor[:, slot, :, None, :, : start + tokens].unbind(1)]
            for slot, start in zip(slots, starts, strict=True)
        ]

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        self._cache.layers[layer][self.slots[:, None], :, :, self.positions] = new
        grouped, attended = torch.split(_grouped(queries, new.shape[3]), 1), []
        for row, (keys, values) in enumerate(self._pasts):
            length, mask = keys[layer].shape[2], None
            if queries.shape[1] > 1 or length > (window or length):
                mask = _visible(
                    self.positions[row : row + 1], length, window, queries.shape[2] // new.shape[3]
                )
            attended.append(scaled_dot_product_attention(grouped[row], keys[layer], values[layer], mask))
        return _ungrouped(torch.cat(attended), queries)

    def recall(self, memory: Tensor, queries: Tensor) -> Tensor:
        rows = zip(torch.split(_grouped(queries, memory.shape[2]), 1), self._slots, strict=True)
        attended = [
            scaled_dot_product_attention(row, memory[slot, :1], memory[slot, 1:]) for row, slot in rows
        ]
        return _ungrouped(torch.cat(attended), queries)


class PaddedBatch:
    """Every row attends to `length` places under a mask. No shape depends on a value, as a graph needs."""

    def __init__(self, cache: KVCache, slots: Tensor, positions: Tensor, length: int) -> None:
        self.slots = slots
        self.positions = positions
        self._cache = cache
        self._length = length
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        stored = self._cache.layers[layer]
        stored[self.slots[:, None], :, :, self.positions] = new
        if window not in self._masks:
            self._masks[window] = _visible(
                self.positions, self._length, window, queries.shape[2] // new.shape[3]
            )
        return self.recall(stored[:, :, :, : self._length], queries, self._masks[window])

    def recall(self, memory: Tensor, queries: Tensor, mask: Tensor | None = None) -> Tensor:
        keys, values = memory[self.slots].unbind(1)
        return _ungrouped(
            scaled_dot_product_attention(_grouped(queries, keys.shape[1]), keys, values, mask), queries
        )


def _grouped(queries: Tensor, shared_heads: int) -> Tensor:
    """The heads that share keys become more queries of one head, so that the keys are read once."""
    rows, _, _, size = queries.shape
    return queries.transpose(1, 2).reshape(rows, shared_heads, -1, size)


def _ungrouped(attended: Tensor, queries: Tensor) -> Tensor:
    rows, tokens, heads, size = queries.shape
    return attended.reshape(rows, heads, tokens, size).transpose(1, 2).reshape(rows, tokens, -1)


def _visible(positions: Tensor, length: int, window: int | None, group: int) -> Tensor:
    ago = positions.repeat(1, group)[:, None, :, None] - torch.arange(length, device=positions.device)
    return (ago >= 0) & (ago < (window or length))
