"""Sizes the KV cache to the memory of its device."""

import os

import torch

from omnibus.errors import SetupError
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.transformer import TransformerConfig


def size_kv_cache(
    config: TransformerConfig,
    placement: Placement,
    slots: int,
    context: int,
    megabytes: float | None,
    shrink: bool,
) -> tuple[int, int]:
    """Return how many slots fit, and their context. With `shrink`, the context is reduced first."""
    budget = _available_bytes(placement) if megabytes is None else megabytes * 1e6
    tokens = int(budget) // (
        config.num_layers * 2 * config.num_kv_heads * config.head_dim * placement.dtype.itemsize
    )
    while shrink and context > 4096 and tokens // context <= min(slots, 8):
        context //= 2
    if (room := tokens // context - 1) < 1:  # One slot is for padding.
        raise SetupError(
            f"The memory for the cache holds {tokens // 2:,} tokens. Set max_context to that or less."
        )
    return min(slots, room), context


def _available_bytes(placement: Placement) -> float:
    if placement.device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 4
    free, total = torch.cuda.mem_get_info(placement.device)
    allowed = (
        total * torch.cuda.get_per_process_memory_fraction(placement.device) - torch.cuda.memory_reserved()
    )
    return 0.6 * float(min(free, allowed))  # The rest is for activations, and for other workers on the GPU.
