"""Implements the KV cache: the keys and values of every sequence, in one preallocated tensor."""

import math
import mmap

import torch
from torch import Tensor

from omnibus.errors import OmnibusError
from omnibus_services.engine.kvcache.prefix_cache import CacheSlot
from omnibus_services.engine.loading.device import Placement, overflow_error


def allocate_pool(placement: Placement, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate zeros. On a CPU, a page takes memory only once it is written."""
    dtype = dtype or placement.dtype
    if placement.device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=placement.device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


class KVCache:
    """Each sequence has one slot, with room for `context` tokens."""

    def __init__(
        self,
        placement: Placement,
        num_slots: int,
        num_layers: int,
        num_kv_heads: int,
        context: int,
        head_dim: int,
    ) -> None:
        self.context = context
        self.num_slots = num_slots
        self.padding_slot = num_slots  # The padding rows of a batch write to this extra slot.
        self.tensor = allocate_pool(placement, num_layers, num_slots + 1, 2, num_kv_heads, context, head_dim)
        self.layers = self.tensor.unbind()

    def clear_overflow(self, slot: CacheSlot) -> OmnibusError:
        """Empty the slot and return the error to raise. No mask would hide a NaN from the next sequence."""
        self.tensor[:, slot.index], slot.cached_keys = 0, []
        return overflow_error("Serve it in a wider --dtype.")

    def copy(self, source: int, target: int, length: int) -> None:
        self.tensor[:, target, :, :, :length] = self.tensor[:, source, :, :, :length]
