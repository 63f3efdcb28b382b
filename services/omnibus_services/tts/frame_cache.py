"""Sizes and allocates a frame model's KV cache from its options."""

from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.sizing import size_kv_cache
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.transformer import TransformerConfig
from omnibus_services.tts.frame_options import FrameOptions

CPU_SLOTS, GPU_SLOTS = 8, 64


def max_slots(placement: Placement, options: FrameOptions) -> int:
    return options.max_batch or (CPU_SLOTS if placement.device.type == "cpu" else GPU_SLOTS)


def kv_cache_size(
    transformer_config: TransformerConfig, placement: Placement, options: FrameOptions
) -> tuple[int, int]:
    """Return the number of slots, and the context length of each."""
    slots = max_slots(placement, options)
    return size_kv_cache(
        transformer_config, placement, slots, options.max_context, options.cache_megabytes, shrink=False
    )


def allocate_kv_cache(
    transformer_config: TransformerConfig, placement: Placement, options: FrameOptions
) -> KVCache:
    slots, context = kv_cache_size(transformer_config, placement, options)
    return KVCache(
        placement,
        slots,
        transformer_config.num_layers,
        transformer_config.num_kv_heads,
        context,
        transformer_config.head_dim,
    )
