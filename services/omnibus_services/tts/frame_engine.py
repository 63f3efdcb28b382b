"""Builds a frame model's engine, with a KV cache that is sized from its options."""

from omnibus.errors import SetupError
from omnibus_services.engine.codec.decoder import Decoder
from omnibus_services.engine.kvcache.sizing import bytes_per_token, check_context, size_kv_cache, whole_blocks
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.memory import cache_budget
from omnibus_services.engine.runner.speech_engine import FrameModel, SpeechEngine
from omnibus_services.engine.transformer import TransformerConfig
from omnibus_services.tts.frame_options import FrameOptions

CPU_SLOTS, GPU_SLOTS = 8, 64


def max_slots(placement: Placement, options: FrameOptions) -> int:
    return options.max_batch or (CPU_SLOTS if placement.device.type == "cpu" else GPU_SLOTS)


def build_engine(
    model: FrameModel, decoder: Decoder, placement: Placement, options: FrameOptions
) -> SpeechEngine:
    """Call this once all weights are loaded, since the KV cache may take the memory that is left."""
    if "max_context" in options.model_fields_set and isinstance(model.cache_shape, TransformerConfig):
        check_context(options.max_context, model.cache_shape.max_positions)
    tokens = _cache_bytes(placement, options) // bytes_per_token(model.cache_shape, placement)
    rows = 2 if model.has_twins else 1
    size = size_kv_cache(placement, rows * max_slots(placement, options), options.max_context, tokens)
    if size.tokens < rows * whole_blocks(size.context):  # A long request would wait for pages forever.
        raise SetupError(
            f"The memory for the KV cache holds {size.tokens:,} tokens, and a guided request "
            "can take twice max_context. Lower that, or give it more memory."
        )
    return SpeechEngine(model, decoder, placement, size)


def set_aside(
    codec_bytes: int, model: FrameModel, placement: Placement, options: FrameOptions
) -> FrameOptions:
    """Return options whose KV cache leaves `codec_bytes` for each slot of a codec with a large state.

    Unless `max_batch` is set, there are only as many slots as the memory holds at their full length.
    """
    budget = _cache_bytes(placement, options)
    full_slot = codec_bytes + options.max_context * bytes_per_token(model.cache_shape, placement)
    slots = options.max_batch or min(max_slots(placement, options), max(budget // full_slot, 1))
    if (left := budget - slots * codec_bytes) <= 0:
        raise SetupError(
            f"The codec needs {codec_bytes / 1e6:,.0f} MB for each of {slots} requests, and the caches have "
            f"{budget / 1e6:,.0f} MB. Lower max_batch or max_context, or give them more memory."
        )
    return options.model_copy(update={"max_batch": slots, "cache_megabytes": left / 1e6})


def _cache_bytes(placement: Placement, options: FrameOptions) -> int:
    return int(options.cache_megabytes * 1e6 if options.cache_megabytes else cache_budget(placement))
