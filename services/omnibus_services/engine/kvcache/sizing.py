"""How large a cache the device has room for."""

import os

import torch

from omnibus.errors import SetupError
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.transformer import Layout


def fitted(
    layout: Layout, placement: Placement, slots: int, context: int, megabytes: float | None, shrink: bool
) -> tuple[int, int]:
    """How many slots of how many tokens the memory holds. With `shrink`, the context gives way first."""
    budget = _spare_bytes(placement) if megabytes is None else megabytes * 1e6
    tokens = int(budget) // (
        layout.layers * 2 * layout.shared_heads * layout.head_size * placement.dtype.itemsize
    )
    while shrink and context > 4096 and tokens // context <= min(slots, 8):
        context //= 2
    if (room := tokens // context - 1) < 1:  # one is the spare
        raise SetupError(
            f"The memory for the cache holds {tokens // 2:,} tokens. Set max_context to that or less."
        )
    return min(slots, room), context


def _spare_bytes(placement: Placement) -> float:
    if placement.device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 4
    free, total = torch.cuda.mem_get_info(placement.device)
    allowed = (
        total * torch.cuda.get_per_process_memory_fraction(placement.device) - torch.cuda.memory_reserved()
    )
    return 0.6 * float(min(free, allowed))  # the rest is for steps, and for a worker that shares the GPU
