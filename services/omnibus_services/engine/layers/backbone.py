"""The decoder of the Llama, Mistral, Qwen2 and Qwen3 layouts, from transformers' configs."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from omnibus.errors import SetupError
from omnibus_services.engine.layers.embedding import Table
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import Layout, Transformer, rotary_frequencies


class Decoder(Transformer):
    def __init__(
        self, config: Any, weights: Weights, prefix: str = "model", second: str | None = None
    ) -> None:
        super().__init__(replace(layout_of(config), second=second), weights, prefix)
        self.embed = Table(weights.take(f"{prefix}.embed_tokens.weight"), weights.placement)


def layout_of(config: Any) -> Layout:
    if config.hidden_act != "silu":
        raise SetupError(f"The activation {config.hidden_act!r} is not served, only silu.")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None)
    sliding = [n for n in range(config.num_hidden_layers) if not kinds or kinds[n] == "sliding_attention"]
    return Layout(
        config.num_hidden_layers,
        config.num_attention_heads,
        config.num_key_value_heads,
        head_size,
        config.rms_norm_eps,
        *_frequencies(config, head_size),
        windows=dict.fromkeys(sliding, getattr(config, "sliding_window", None)),
    )


def _frequencies(config: Any, head_size: int) -> tuple[Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        return rotary_frequencies(config.rope_parameters["rope_theta"], head_size), 1.0
    if kind == "longrope":  # its frequencies change with the length, which would void the cache
        raise SetupError("The rope_type longrope is not served.")
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, scale
