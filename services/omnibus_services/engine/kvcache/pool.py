"""The keys and values of every sequence, in one preallocated pool, and attention over them."""

import math
import mmap

import torch
from torch import Tensor

from omnibus.errors import OmnibusError
from omnibus_services.engine.kvcache.prefix_cache import Slot
from omnibus_services.engine.loading.device import Placement, overflow


def pool(placement: Placement, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros. On a CPU, they take memory only once they are written."""
    dtype = dtype or placement.dtype
    if placement.device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=placement.device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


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
