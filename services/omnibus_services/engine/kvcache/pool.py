"""Implements the paged KV cache: the keys and values of every sequence, in one preallocated tensor."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from omnibus_services.engine.kvcache.layout import CacheShape, by_page
from omnibus_services.engine.kvcache.sizing import CacheSize
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.transfer import upload

# Without this, Linux refuses a mapping that is larger than its memory. Python 3.11 has no name for it.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def allocate_pool(placement: Placement, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate zeros. On a CPU, they take memory only once they are written."""
    dtype = dtype or placement.dtype
    if placement.device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=placement.device)
    return torch.frombuffer(_map(math.prod(shape) * dtype.itemsize), dtype=dtype).view(shape)


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    if sys.platform == "linux":  # Each head's first token would otherwise take a huge page.
        with suppress(OSError):  # The kernel may have no huge pages.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


def allocate_kv(placement: Placement, shape: CacheShape, pages: int, page_size: int) -> Tensor:
    """Allocate [layers, pages, 2, num_kv_heads, page_size, head_dim]."""
    page = (shape.num_kv_heads, page_size, shape.head_dim)
    if placement.can_sync:
        return by_page(allocate_pool(placement, shape.num_layers, 2, pages, *page))
    return allocate_pool(placement, shape.num_layers, pages, 2, *page)


class KVCache:
    """The page table lists the pages of the sequence in each slot. Padding has its own slot and page."""

    def __init__(self, placement: Placement, shape: CacheShape, size: CacheSize) -> None:
        self.placement = placement
        self.page_size = size.page_size
        self.padding_slot, self.padding_page = size.slots, size.pages
        self.tensor = allocate_kv(placement, shape, size.pages + 1, size.page_size)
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

    def clear(self, page: int, length: int) -> None:
        self.placement.group.send("clear", page, length)
        self.tensor[:, page, :, :, :length] = 0

    def discard(self, page: int, start: int, stop: int) -> None:
        """Give the memory of some positions of a CPU's page back to the system."""
        self.placement.group.send("discard", page, start, stop)
        madvise = ctypes.CDLL(None).madvise
        for head in (
            head for layer in self.tensor[:, page, :, :, start:stop] for half in layer for head in half
        ):
            first = head.data_ptr() + -head.data_ptr() % mmap.PAGESIZE
            size = max(head.data_ptr() + head.nbytes - first, 0) // mmap.PAGESIZE * mmap.PAGESIZE
            madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
