"""Describes where one layer's keys and values lie, for the kernels that write and read them in place."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnibus_services.engine.kernels.kernel import RandomTensors


class Pages(NamedTuple):
    kv: Tensor  # [pages, 2, num_kv_heads, page_size, head_dim]
    table: Tensor | None  # [slots, max_pages]. Without it, a sequence has one page, whose index is its slot.
    slots: Tensor  # [rows]
    positions: Tensor  # [rows, tokens], with -1 for padding.

    @property
    def capacity(self) -> int:
        """A sequence can have this many keys."""
        return self.kv.shape[3] * (1 if self.table is None else self.table.shape[1])

    def by_row(self) -> Tensor:
        """Return the indexes of each row's pages."""
        return self.slots[:, None] if self.table is None else self.table[self.slots].long()


def example_pages(
    random: RandomTensors, num_kv_heads: int, head_dim: int, positions: Sequence[Sequence[int]]
) -> Pages:
    """Give each row a slot, and pages of 64 random keys that are out of order."""
    rows, max_pages = len(positions), max(map(max, positions)) // 64 + 1
    table = torch.arange(rows * max_pages, dtype=torch.int32).view(max_pages, rows).T.flip(1).contiguous()
    indexes = (table, torch.arange(rows).flip(0), torch.tensor(positions))
    kv = random(table.numel() + 1, 2, num_kv_heads, 64, head_dim)
    return Pages(kv, *(tensor.to(random.device) for tensor in indexes))
