"""Implements the attention backends that read and write the KV cache: one eager, and one for CUDA graphs."""

from collections.abc import Iterator, Sequence
from functools import cache as memoize
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.layers.attention import (
    AttentionBackend,
    causal_mask,
    group_queries,
    grouped_attention,
    ungroup_output,
)

# On a CPU, attending to this many masked positions costs about as much as one more SDPA call.
_MAX_LENGTH_GAP = 128


class CachedAttention(AttentionBackend, Protocol):
    """Each row continues the sequence in one slot of the KV cache."""

    slots: Tensor  # [rows]

    def cross_attend(self, memory: Tensor, queries: Tensor) -> Tensor:
        """Attend to an encoder's keys and values, which are [slots, 2, num_kv_heads, length, head_dim]."""


class EagerAttention:
    """Reads the KV cache in place. Rows in adjacent slots and of similar length share one SDPA call."""

    def __init__(self, cache: KVCache, slots: Sequence[int], starts: Sequence[int], tokens: int = 1) -> None:
        device = cache.tensor.device
        self.slots = torch.tensor(slots, device=device)
        self.positions = torch.tensor(np.add.outer(starts, range(tokens)), device=device)
        self._cache = cache
        self._slot_column = self.slots[:, None]
        self._runs = [
            _SlotRun(cache, rows, slots[rows.start], self.positions[rows], max(starts[rows]) + tokens)
            for rows in _split_into_runs(slots, starts)
        ]

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        self._cache.layers[layer][self._slot_column, :, :, self.positions] = new_kv
        grouped, group = group_queries(queries, new_kv.shape[3]), queries.shape[2] // new_kv.shape[3]
        return ungroup_output([run.attend(layer, grouped, window, group) for run in self._runs], queries)

    def cross_attend(self, memory: Tensor, queries: Tensor) -> Tensor:
        grouped, parts = group_queries(queries, memory.shape[2]), []
        for run in self._runs:
            keys, values = memory[run.slots].unbind(1)
            parts.append(scaled_dot_product_attention(grouped[run.rows], keys, values))
        return ungroup_output(parts, queries)


class _SlotRun:
    """These rows have consecutive slots, so their keys are one view of the KV cache."""

    def __init__(self, cache: KVCache, rows: slice, slot: int, positions: Tensor, length: int) -> None:
        self.rows = rows
        self.slots = slice(slot, slot + len(positions))
        keys, values = cache.tensor[:, self.slots, :, :, :length].unbind(2)
        self._keys, self._values = keys.unbind(), values.unbind()
        self._mask = memoize(partial(causal_mask, positions, length, keys.dtype))

    def attend(self, layer: int, grouped: Tensor, window: int | None, group: int) -> Tensor:
        mask = self._mask(window, group)
        return scaled_dot_product_attention(grouped[self.rows], self._keys[layer], self._values[layer], mask)


def _split_into_runs(slots: Sequence[int], starts: Sequence[int]) -> Iterator[slice]:
    first = 0
    for row in range(1, len(slots)):
        if slots[row] != slots[row - 1] + 1 or abs(starts[row] - starts[first]) > _MAX_LENGTH_GAP:
            yield slice(first, row)
            first = row
    yield slice(first, len(slots))


class CudaGraphAttention:
    """Every row attends to `length` positions under a mask, because a CUDA graph needs static shapes."""

    def __init__(self, cache: KVCache, slots: Tensor, positions: Tensor, length: int) -> None:
        self.slots = slots
        self.positions = positions
        self._cache = cache
        self._length = length
        self._mask = memoize(partial(causal_mask, positions, length, cache.tensor.dtype))

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        stored = self._cache.layers[layer]
        stored[self.slots[:, None], :, :, self.positions] = new_kv
        mask = self._mask(window, queries.shape[2] // new_kv.shape[3])
        return self.cross_attend(stored[:, :, :, : self._length], queries, mask)

    def cross_attend(self, memory: Tensor, queries: Tensor, mask: Tensor | None = None) -> Tensor:
        keys, values = memory[self.slots].unbind(1)
        return grouped_attention(queries, keys, values, mask)
