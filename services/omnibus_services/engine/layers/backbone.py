"""Implements the LLM backbone of Llama, Mistral, Qwen2 and Qwen3, built from transformers' configs."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from omnibus.errors import SetupError
from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.layers.experts import Routing
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import (
    Transformer,
    TransformerConfig,
    parse_activation,
    rotary_frequencies,
)


class Backbone(Transformer):
    def __init__(
        self, config: Any, weights: Weights, prefix: str = "model", dual_ffn_prefix: str | None = None
    ) -> None:
        super().__init__(
            replace(convert_config(config), dual_ffn_prefix=dual_ffn_prefix), weights, prefix, cached=True
        )
        self.embed = Embedding(weights.take(f"{prefix}.embed_tokens.weight"), weights.placement)


def take_head(config: Any, weights: Weights) -> Tensor:
    """Return the LM head's matrix. A tied one is the embedding table, of which a file may hold a copy."""
    weights.skip("lm_head.weight")
    return weights.take("model.embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight")


def convert_config(config: Any) -> TransformerConfig:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None)
    sliding = [n for n in range(config.num_hidden_layers) if not kinds or kinds[n] == "sliding_attention"]
    experts = getattr(config, "num_experts_per_tok", None)
    is_plain_rope = config.rope_parameters["rope_type"] == "default"
    return TransformerConfig(
        config.num_hidden_layers,
        config.num_attention_heads,
        config.num_key_value_heads,
        head_dim,
        getattr(config, "norm_eps", None) or config.rms_norm_eps,
        *_frequencies(config, head_dim),
        windows=dict.fromkeys(sliding, getattr(config, "sliding_window", None)),
        activation=parse_activation(config.hidden_act),
        routing=Routing(experts, config.norm_topk_prob) if experts else None,
        # A scaled RoPE may reach beyond the length in its config.
        max_positions=config.max_position_embeddings if is_plain_rope else None,
    )


def _frequencies(config: Any, head_dim: int) -> tuple[Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        return rotary_frequencies(config.rope_parameters["rope_theta"], head_dim), 1.0
    if kind == "longrope":  # Its frequencies change with the length, which invalidates the KV cache.
        raise SetupError("The rope_type longrope is not served.")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # Only a scaled RoPE pays for this.

    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, scale
