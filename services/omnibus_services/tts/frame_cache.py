"""Sizes and allocates a frame model's KV cache from its options."""

from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.sizing import fitted
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.transformer import Layout
from omnibus_services.tts.frame_options import FrameOptions

CPU_SLOTS, GPU_SLOTS = 8, 64


def most_slots(placement: Placement, options: FrameOptions) -> int:
    return options.max_batch or (CPU_SLOTS if placement.device.type == "cpu" else GPU_SLOTS)


def cache_size(layout: Layout, placement: Placement, options: FrameOptions) -> tuple[int, int]:
    """Its slots, and the positions of each."""
    slots = most_slots(placement, options)
    return fitted(layout, placement, slots, options.max_context, options.cache_megabytes, shrink=False)


def new_cache(layout: Layout, placement: Placement, options: FrameOptions) -> KVCache:
    slots, context = cache_size(layout, placement, options)
    return KVCache(placement, slots, layout.layers, layout.shared_heads, context, layout.head_size)
