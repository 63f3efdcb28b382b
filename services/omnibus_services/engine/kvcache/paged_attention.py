"""Implements attention through the page table, for passes of static shape that a CUDA graph can replay."""

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.layers.attention import causal_mask, grouped_attention


class PagedAttention:
    """Each row has consecutive positions of one slot's sequence. A position of -1 is padding."""

    def __init__(self, cache: KVCache, slots: Tensor, positions: Tensor, length: int | None = None) -> None:
        """Outside a graph, `length` says how many keys the longest row has."""
        self.slots = slots
        self.positions = positions
        self._cache = cache
        self._table = cache.page_table[slots, : length and -(-length // cache.page_size)].long()
        self._live = positions.clamp(min=0)
        pages = self._table.gather(1, self._live // cache.page_size)
        self._pages = torch.where(positions < 0, cache.padding_page, pages)

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        stored = self._cache.layers[layer]
        stored[self._pages, :, :, self._live % self._cache.page_size] = new_kv
        both = stored[self._table].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)
        written = torch.arange(both.shape[3], device=both.device) <= self.positions.amax(1, keepdim=True)
        keys, values = torch.where(written[:, None, :, None], both, 0)
        mask = causal_mask(self._live, both.shape[3], both.dtype, window, queries.shape[2] // new_kv.shape[3])
        return grouped_attention(queries, keys, values, mask)

    def cross_attend(self, memory: Tensor, queries: Tensor) -> Tensor:
        keys, values = memory[self.slots].unbind(1)
        return grouped_attention(queries, keys, values)
