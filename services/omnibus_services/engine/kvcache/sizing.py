"""Sizes the KV cache to what a model needs and its device can spare."""

from dataclasses import dataclass
from typing import Protocol

from omnibus.errors import SetupError
from omnibus_services.engine.loading.device import Placement

GPU_PAGE_SIZE = 64


class CacheShape(Protocol):
    @property
    def num_layers(self) -> int: ...

    @property
    def num_kv_heads(self) -> int: ...

    @property
    def head_dim(self) -> int: ...


@dataclass(frozen=True)
class CacheSize:
    slots: int  # This many sequences can run at once, if the pages suffice.
    context: int  # One sequence has at most this many tokens.
    pages: int
    page_size: int

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


def bytes_per_token(shape: CacheShape, placement: Placement) -> int:
    return shape.num_layers * 2 * shape.num_kv_heads * shape.head_dim * placement.dtype.itemsize


def size_kv_cache(
    placement: Placement, slots: int, context: int, tokens: int, shrink: bool = False
) -> CacheSize:
    """Divide at most `tokens` into pages. With `shrink`, a context that does not fit is shortened."""
    page_size = GPU_PAGE_SIZE
    if placement.can_sync:  # A CPU reads one long page fastest, and commits its memory only as it is written.
        page_size = min(context, max(tokens // slots, page_size))
    pages = min(tokens // page_size, slots * -(-context // page_size))
    if (room := pages * page_size) < (1 if shrink else context):
        advice = f"Set max_context to {room} or less, or give" if room else "Give"
        raise SetupError(f"The memory for the KV cache holds {room:,} tokens. {advice} it more memory.")
    return CacheSize(slots, min(context, room), pages, page_size)
