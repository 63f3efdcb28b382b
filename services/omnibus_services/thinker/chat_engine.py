"""Builds a chat model's engine, with a KV cache that is sized from its options."""

from typing import Any

from omnibus.errors import SetupError
from omnibus_services.engine.kvcache.sizing import CacheSize, bytes_per_token, size_kv_cache
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.memory import cache_budget
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.llm_engine import LLMEngine
from omnibus_services.engine.transformer import TransformerConfig
from omnibus_services.thinker.options import ThinkerOptions

CPU_SLOTS, MIN_GPU_SLOTS, MAX_GPU_SLOTS = 16, 64, 256
_TYPICAL_CHAT_TOKENS = 1024  # A GPU has a slot for this much of its KV cache.
# By default a GPU's KV cache is at most this many times the model's weights, so a small model leaves room.
_MAX_CACHE_TO_WEIGHTS = 4


def build_engine(config: Any, weights: Weights, options: ThinkerOptions, prefix: str = "") -> LLMEngine:
    """Build the LLM engine. Call this last, since its KV cache takes a share of the memory that is left."""
    if getattr(config, "quantization_config", None):
        raise SetupError(
            "The checkpoint is quantized. Serve the plain one, or forward to a server that runs it."
        )
    placement, backbone = weights.placement, Backbone(config, weights, f"{prefix}model")
    tied = config.tie_word_embeddings
    head = linear(backbone.embed.rows, None, placement) if tied else weights.linear(f"{prefix}lm_head")
    weights.check_all_taken("lm_head.weight", "rotary_emb.inv_freq")
    return LLMEngine(backbone, head, placement, size_cache(config, backbone.config, placement, options))


def size_cache(
    config: Any, shape: TransformerConfig, placement: Placement, options: ThinkerOptions
) -> CacheSize:
    context = min(options.max_context or config.max_position_embeddings, config.max_position_embeddings)
    token_bytes, on_cpu = bytes_per_token(shape, placement), placement.device.type == "cpu"
    budget = options.cache_megabytes * 1e6 if options.cache_megabytes else cache_budget(placement)
    if not (on_cpu or options.cache_megabytes):
        layer_rows = (
            3 * config.intermediate_size + 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_dim
        )
        parameters = config.hidden_size * (config.vocab_size + shape.num_layers * layer_rows)
        weights = parameters * placement.dtype.itemsize
        budget = min(budget, max(_MAX_CACHE_TO_WEIGHTS * weights, 2 * context * token_bytes))
    tokens = int(budget) // token_bytes
    gpu_slots = min(max(tokens // _TYPICAL_CHAT_TOKENS, MIN_GPU_SLOTS), MAX_GPU_SLOTS)
    slots = options.max_batch or (CPU_SLOTS if on_cpu else gpu_slots)
    return size_kv_cache(placement, slots, context, tokens, shrink=not options.max_context)
