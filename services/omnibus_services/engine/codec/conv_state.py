"""Keeps the last inputs of a codec's layers by slot, so that a stream resumes exactly where it stopped."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.engine.kvcache.pool import allocate_pool
from omnibus_services.engine.loading.device import Placement


@dataclass(frozen=True)
class SavedConvState(CodecState):
    buffers: Sequence[Tensor] = ()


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

    def save(self, slot: int, frames: int) -> SavedConvState:
        """`frames` is how many the slot has decoded."""
        return SavedConvState(frames, [buffer[slot].clone() for buffer in self._buffers])

    def restore(self, slot: int, saved: CodecState | None = None) -> None:
        """With nothing saved, the stream starts from silence."""
        for index, buffer in enumerate(self._buffers):
            buffer[slot] = saved.buffers[index] if isinstance(saved, SavedConvState) else 0


def prepend_state(buffer: Tensor, slots: Tensor, new: Tensor) -> Tensor:
    """Return the buffered inputs followed by `new`, [rows, time, ...], and buffer the end of the result."""
    whole = torch.cat([buffer[slots], new], 1)
    buffer[slots] = whole[:, new.shape[1] :]
    return whole
