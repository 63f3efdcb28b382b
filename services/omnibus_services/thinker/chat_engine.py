"""Builds a chat model's engine, with a KV cache that is sized from its options."""

import copy
from pathlib import Path
from typing import Any

import torch

from omnibus.errors import SetupError
from omnibus_services.engine.kvcache.sizing import CacheSize, bytes_per_token, check_context, size_kv_cache
from omnibus_services.engine.layers.backbone import Backbone, convert_config
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.layers.lm_head import load_lm_head
from omnibus_services.engine.loading.device import Placement, choose_placement
from omnibus_services.engine.loading.memory import cache_budget
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.parallel.leader import start_followers
from omnibus_services.engine.parallel.shards import ShardedWeights, heads_per_rank
from omnibus_services.engine.runner.llm_engine import LLMEngine
from omnibus_services.engine.transformer import TransformerConfig
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.options import ThinkerOptions

CPU_SLOTS, MIN_GPU_SLOTS, MAX_GPU_SLOTS = 16, 64, 256
_TYPICAL_CHAT_TOKENS = 1024  # A GPU has a slot for this much of its KV cache.
# By default a GPU's KV cache is at most this many times the model's weights, so a small model leaves room.
_MAX_CACHE_TO_WEIGHTS = 4
_ATTENTION_COST = 5  # On a CPU, a head's dimension of one cached token takes as long as this many weights.
_UNUSED = ("lm_head.weight", "rotary_emb.inv_freq")  # A checkpoint may have these without a need for them.


def open_weights(spec: ModelSpec, folder: Path) -> Weights:
    """Place a chat model, on several ranks if the spec has them."""
    return Weights(folder, start_followers(spec, choose_placement(spec, gpu_dtype=torch.bfloat16)))


def build_engine(config: Any, weights: Weights, options: ThinkerOptions, prefix: str = "") -> LLMEngine:
    """Build the LLM engine. Call this last, since its KV cache takes a share of the memory that is left."""
    if getattr(config, "quantization_config", None):
        raise SetupError(
            "The checkpoint is quantized. Serve the plain one, or forward to a server that runs it."
        )
    check_context(options.max_context or 0, config.max_position_embeddings)
    placement = weights.placement
    backbone, head = (_load_shard if placement.group.size > 1 else _load_whole)(config, weights, prefix)
    weights.check_all_taken(*_UNUSED)
    size = size_cache(config, backbone.config, placement, options)
    placement.group.send(size)
    return LLMEngine(backbone, head, placement, size)


def _load_whole(config: Any, weights: Weights, prefix: str) -> tuple[Backbone, Linear]:
    backbone = Backbone(config, weights, f"{prefix}model")
    if config.tie_word_embeddings:
        return backbone, load_lm_head(weights, f"{prefix}model.embed_tokens.weight", backbone.embed.rows)
    return backbone, load_lm_head(weights, f"{prefix}lm_head.weight")


def _load_shard(config: Any, weights: Weights, prefix: str) -> tuple[Backbone, Linear]:
    """Load rank 0's slices, while the followers load theirs. Only this rank has the embedding table."""
    group, whole, own = weights.placement.group, convert_config(config), copy.copy(config)
    own.head_dim = whole.head_dim
    own.num_attention_heads, own.num_key_value_heads = heads_per_rank(
        whole.num_heads, whole.num_kv_heads, group.size
    )
    head_name = prefix + ("model.embed_tokens" if config.tie_word_embeddings else "lm_head")
    group.send(weights.source, f"{prefix}model", whole.num_kv_heads, convert_config(own), head_name)
    shard = ShardedWeights(weights.source, weights.placement, whole.num_kv_heads)
    backbone, head = Backbone(own, shard, f"{prefix}model"), shard.head(head_name)
    shard.check_all_taken(*_UNUSED, under=prefix)
    weights.skip(prefix)
    return backbone, head


def size_cache(
    config: Any, shape: TransformerConfig, placement: Placement, options: ThinkerOptions
) -> CacheSize:
    """`shape` is one rank's. Every rank's cache has the same pages, so the fullest device decides."""
    group = placement.group
    context = options.max_context or config.max_position_embeddings
    token_bytes, on_cpu = bytes_per_token(shape, placement), placement.device.type == "cpu"
    spare = group.least(cache_budget(placement), placement.device)
    budget = options.cache_megabytes * 1e6 if options.cache_megabytes else spare
    if not (on_cpu or options.cache_megabytes):
        weights = _count_parameters(config, shape, group.size) * placement.dtype.itemsize
        budget = min(budget, max(_MAX_CACHE_TO_WEIGHTS * weights, 2 * context * token_bytes))
    tokens = int(budget) // token_bytes
    gpu_slots = min(max(tokens // _TYPICAL_CHAT_TOKENS, MIN_GPU_SLOTS), MAX_GPU_SLOTS)
    slots = options.max_batch or (CPU_SLOTS if on_cpu else gpu_slots)
    return size_kv_cache(placement, slots, context, tokens, shrink=not options.max_context)


def fast_context(config: Any) -> int:
    """Return the length at which attention makes a CPU's decode step about twice as long."""
    shape = convert_config(config)
    attended = shape.num_layers * shape.num_heads * shape.head_dim
    return _count_parameters(config, shape) // (_ATTENTION_COST * attended)


def _count_parameters(config: Any, shape: TransformerConfig, ranks: int = 1) -> int:
    """Count the weights that one rank multiplies in a step."""
    layer_rows = (
        3 * config.intermediate_size // ranks + 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_dim
    )
    return int(config.hidden_size * (config.vocab_size // ranks + shape.num_layers * layer_rows))
