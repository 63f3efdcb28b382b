"""Implements attention through the page table, for passes of static shape that a CUDA graph can replay."""

import torch
from torch import Tensor

from omnibus_services.engine.kernels.paged_attention import PAGED_ATTENTION
from omnibus_services.engine.kernels.pages import Pages
from omnibus_services.engine.kernels.rotate_and_store import ROTATE_AND_STORE
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.layers.attention import PagedBackend


class PagedAttention(PagedBackend):
    """Each row has consecutive positions of one slot's sequence. A position of -1 is padding."""

    def __init__(self, cache: KVCache, slots: Tensor, positions: Tensor, length: int | None = None) -> None:
        """Outside a graph, `length` says how many keys the longest row has."""
        self.slots = slots
        self.positions = positions
        self._layers, self._table = cache.layers, cache.page_table
        self._store = ROTATE_AND_STORE.choose(cache.placement)
        self._attend = PAGED_ATTENTION.choose(cache.placement)
        self._last_of_memory: Tensor | None = None
        if length and self._attend is PAGED_ATTENTION.reference:  # It copies every page in the table.
            self._table = self._table[:, : -(-length // cache.page_size)]

    def pages(self, layer: int, new_kv: Tensor) -> Pages:
        return Pages(self._layers[layer], self._table, self.slots, self.positions)

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        pages = self.pages(layer, new_kv)
        self._store(new_kv.flatten(2, 3), 0, None, None, pages)
        return self._attend(queries, pages, window)

    def cross_attend(self, memory: Tensor, lengths: Tensor, queries: Tensor) -> Tensor:
        if self._last_of_memory is None:  # A query at the memory's last position sees all of it.
            last = lengths[self.slots, None].to(self.positions.dtype) - 1
            self._last_of_memory = torch.where(self.positions < 0, self.positions, last)
        return self._attend(queries, Pages(memory, None, self.slots, self._last_of_memory), None)
