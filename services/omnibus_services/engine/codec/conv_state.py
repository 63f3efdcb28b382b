"""Keeps the last inputs of a codec's layers by slot, so that a stream resumes exactly where it stopped."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.pool import allocate_pool
from omnibus_services.engine.loading.device import Placement


class ConvState:
    def __init__(self, placement: Placement, num_slots: int) -> None:
        self.placement = placement
        self.num_slots = num_slots
        # This extra slot serves padding rows, and work that ends within one call.
        self.padding_slot = num_slots
        self._buffers: list[Tensor] = []

    def add_buffer(self, length: int, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate room for each stream's last `length` inputs to one layer."""
        self._buffers.append(allocate_pool(self.placement, self.num_slots + 1, length, *shape, dtype=dtype))
        return self._buffers[-1]

    def save(self, slot: int) -> list[Tensor]:
        return [buffer[slot].clone() for buffer in self._buffers]

    def restore(self, slot: int, saved: Sequence[Tensor] = ()) -> None:
        """With nothing saved, the stream starts from silence."""
        for index, buffer in enumerate(self._buffers):
            buffer[slot] = saved[index] if saved else 0


def prepend_state(buffer: Tensor, slots: Tensor, new: Tensor) -> Tensor:
    """Return the buffered inputs followed by `new`, [rows, time, ...], and buffer the end of the result."""
    whole = torch.cat([buffer[slots], new], 1)
    buffer[slots] = whole[:, new.shape[1] :]
    return whole
