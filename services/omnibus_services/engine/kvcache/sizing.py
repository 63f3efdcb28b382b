"""Sizes the KV cache to the memory of its device."""

from omnibus.errors import SetupError
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.memory import cache_budget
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
    budget = cache_budget(placement) if megabytes is None else megabytes * 1e6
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
