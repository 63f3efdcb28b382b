"""Implements the paged KV cache: the keys and values of every sequence, in one preallocated tensor."""

import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from omnibus_services.engine.kvcache.sizing import CacheShape, CacheSize
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.transfer import upload


def allocate_pool(placement: Placement, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate zeros. On a CPU, they take memory only once they are written."""
    dtype = dtype or placement.dtype
    if placement.device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=placement.device)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class KVCache:
    """The page table lists the pages of the sequence in each slot. Padding has its own slot and page."""

    def __init__(self, placement: Placement, shape: CacheShape, size: CacheSize) -> None:
        self.placement = placement
        self.page_size = size.page_size
        self.padding_slot, self.padding_page = size.slots, size.pages
        self.tensor = allocate_pool(
            placement, shape.num_layers, size.pages + 1, 2, shape.num_kv_heads, size.page_size, shape.head_dim
        )
        self.layers = self.tensor.unbind()
        self.page_table = torch.full(
            (size.slots + 1, size.pages_for(size.context)),
            self.padding_page,
            dtype=torch.int32,
            device=placement.device,
        )

    def assign(self, slot: int, pages: Sequence[int]) -> None:
        self.placement.group.send("assign", slot, pages)
        row = np.full(self.page_table.shape[1], self.padding_page, np.int32)
        row[: len(pages)] = pages
        self.page_table[slot] = upload(row, self.tensor.device)

    def copy(self, source: int, target: int, length: int) -> None:
        self.placement.group.send("copy", source, target, length)
        self.tensor[:, target, :, :, :length] = self.tensor[:, source, :, :, :length]

    def clear(self, page: int) -> None:
        self.placement.group.send("clear", page)
        self.tensor[:, page].zero_()
