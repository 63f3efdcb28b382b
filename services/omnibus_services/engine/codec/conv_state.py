"""What the layers of a codec saw last, kept by slot, so that a stream goes on exactly where it stopped."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.pool import pool
from omnibus_services.engine.loading.device import Placement


class History:
    def __init__(self, placement: Placement, slots: int) -> None:
        self.placement = placement
        self.spare_slot = slots  # for padding, and for work that is over within one call
        self._tails: list[Tensor] = []

    def tail(self, length: int, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Room for each stream's last `length` inputs to one layer."""
        self._tails.append(pool(self.placement, self.spare_slot + 1, length, *shape, dtype=dtype))
        return self._tails[-1]

    def saved(self, slot: int) -> list[Tensor]:
        return [tail[slot].clone() for tail in self._tails]

    def restore(self, slot: int, saved: Sequence[Tensor] = ()) -> None:
        """With nothing saved, the stream starts from silence."""
        for index, tail in enumerate(self._tails):
            tail[slot] = saved[index] if saved else 0


def continued(tail: Tensor, slots: Tensor, new: Tensor) -> Tensor:
    """`new`, [rows, time, ...], behind what came before it. Its end is kept for the next call."""
    whole = torch.cat([tail[slots], new], 1)
    tail[slots] = whole[:, new.shape[1] :]
    return whole
