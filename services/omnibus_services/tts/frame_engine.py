"""Builds a frame model's engine, with a KV cache that is sized from its options."""

from omnibus_services.engine.codec.decoder import Decoder
from omnibus_services.engine.kvcache.sizing import bytes_per_token, size_kv_cache
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.memory import cache_budget
from omnibus_services.engine.runner.speech_engine import FrameModel, SpeechEngine
from omnibus_services.tts.frame_options import FrameOptions

CPU_SLOTS, GPU_SLOTS = 8, 64


def max_slots(placement: Placement, options: FrameOptions) -> int:
    return options.max_batch or (CPU_SLOTS if placement.device.type == "cpu" else GPU_SLOTS)


def build_engine(
    model: FrameModel, decoder: Decoder, placement: Placement, options: FrameOptions
) -> SpeechEngine:
    """Call this once all weights are loaded, since the KV cache may take the memory that is left."""
    budget = options.cache_megabytes * 1e6 if options.cache_megabytes else cache_budget(placement)
    tokens = int(budget) // bytes_per_token(model.cache_shape, placement)
    size = size_kv_cache(placement, max_slots(placement, options), options.max_context, tokens)
    return SpeechEngine(model, decoder, placement, size)
