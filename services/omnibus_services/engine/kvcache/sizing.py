"""Sizes the KV cache to what a model needs and its device can spare."""

from dataclasses import dataclass

from omnibus.errors import SetupError
from omnibus_services.engine.kvcache.layout import CacheShape
from omnibus_services.engine.loading.device import Placement

GPU_PAGE_SIZE = 64


@dataclass(frozen=True)
class CacheSize:
    slots: int  # This many sequences can run at once, if the pages suffice.
    context: int  # One sequence has at most this many tokens.
    pages: int
    page_size: int
    tokens: int  # The memory holds this many. A CPU's pages are address space, and can add up to more.

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


def whole_blocks(tokens: int) -> int:
    """Round up, since memory is set aside by a GPU's pages on every device."""
    return tokens + -tokens % GPU_PAGE_SIZE


def bytes_per_token(shape: CacheShape, placement: Placement) -> int:
    return shape.num_layers * 2 * shape.num_kv_heads * shape.head_dim * placement.dtype.itemsize


def check_context(context: int, limit: int | None) -> None:
    """Refuse a context beyond the positions that the model has, since its output there is nonsense."""
    if limit and context > limit:
        raise SetupError(
            f"max_context (--max-model-len) is {context:,}, and the model takes at most {limit:,} tokens. "
            f"Set it to {limit} or less, or leave it out."
        )


def size_kv_cache(
    placement: Placement, slots: int, context: int, tokens: int, shrink: bool = False
) -> CacheSize:
    """Divide at most `tokens` into pages. With `shrink`, a context that does not fit is shortened."""
    room = min(tokens - tokens % GPU_PAGE_SIZE, slots * whole_blocks(context))
    if room < (1 if shrink else context):
        advice = f"Set max_context to {room} or less, or give" if room else "Give"
        raise SetupError(f"The memory for the KV cache holds {room:,} tokens. {advice} it more memory.")
    context = min(context, room)
    if placement.can_sync:  # A CPU reads a sequence fastest in one piece, and uses a spare position after it.
        return CacheSize(slots, context, slots, context + 1, room)
    return CacheSize(slots, context, room // GPU_PAGE_SIZE, GPU_PAGE_SIZE, room)
