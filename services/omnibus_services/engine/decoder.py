"""The decoder of the Llama, Mistral, Qwen2 and Qwen3 layouts: embeddings in, hidden states out."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, rms_norm, silu
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from omnibus.errors import SetupError
from omnibus_services.engine.cache import Batch
from omnibus_services.engine.weights import Weights


class Decoder:
    """`config` is transformers'. The tensors tell whether there are biases, and norms of heads."""

    def __init__(self, config: Any, weights: Weights, prefix: str = "model") -> None:
        if config.hidden_act != "silu":
            raise SetupError(f"The activation {config.hidden_act!r} is not served, only silu.")
        self._placement = placement = weights.placement
        self.head_size: int = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self.shared_heads: int = config.num_key_value_heads
        table = weights.take(f"{prefix}.embed_tokens.weight")
        # Looking a row up is exact in the file's own dtype, which may be the narrower.
        self.embeddings = table if placement.device.type == "cpu" else placement.put(table)
        self.layers = [
            _Layer(config, weights, f"{prefix}.layers.{index}", index, self.head_size)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = _Norm(weights, f"{prefix}.norm", config.rms_norm_eps)
        frequencies, self._rotary_scale = _frequencies(config, self.head_size)
        self._frequencies = frequencies.to(placement.device)

    def embed(self, tokens: Tensor) -> Tensor:
        return embedding(tokens, self.embeddings).to(self._placement.dtype)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[rows, tokens, width], in and out."""
        angles = batch.positions[..., None, None] * self._frequencies
        cos, sin = ((wave(angles) * self._rotary_scale).to(hidden.dtype) for wave in (torch.cos, torch.sin))
        rotation = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        for layer in self.layers:
            hidden = layer(hidden, rotation, batch)
        return self._norm(hidden)


class _Norm:
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        self._weight = weights.placement.put(weights.take(f"{name}.weight"))
        self._epsilon = epsilon

    def __call__(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self._weight.shape, self._weight, self._epsilon)


class _Layer:
    def __init__(self, config: Any, weights: Weights, name: str, index: int, head_size: int) -> None:
        attention, epsilon = f"{name}.self_attn", config.rms_norm_eps
        self._index = index
        self._heads, self._shared_heads, self._size = (
            config.num_attention_heads,
            config.num_key_value_heads,
            head_size,
        )
        kinds = getattr(config, "layer_types", None)
        slides = not kinds or kinds[index] == "sliding_attention"
        self._window = getattr(config, "sliding_window", None) if slides else None
        self._attention_norm = _Norm(weights, f"{name}.input_layernorm", epsilon)
        self._project = weights.linear(*(f"{attention}.{part}_proj" for part in "qkv"))
        self._head_norms = [
            _Norm(weights, f"{attention}.{part}_norm", epsilon)
            for part in "qk"
            if f"{attention}.q_norm.weight" in weights
        ]
        self._merge = weights.linear(f"{attention}.o_proj")
        self._mlp_norm = _Norm(weights, f"{name}.post_attention_layernorm", epsilon)
        self._up = weights.linear(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")
        self._down = weights.linear(f"{name}.mlp.down_proj")

    def __call__(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], batch: Batch) -> Tensor:
        rows, tokens, _ = hidden.shape
        heads, (cos, sin) = self._heads, rotation
        projected = self._project(self._attention_norm(hidden)).view(rows, tokens, -1, self._size)
        turning = projected[:, :, : heads + self._shared_heads]  # the queries and the keys
        if self._head_norms:
            for norm, part in zip(self._head_norms, turning.tensor_split([heads], 2), strict=True):
                part.copy_(norm(part))
        torch.addcmul(turning * cos, turning.roll(self._size // 2, -1), sin, out=turning)
        new = projected[:, :, heads:].view(rows, tokens, 2, -1, self._size)
        hidden = self._merge(batch.attend(self._index, projected[:, :, :heads], new, self._window)).add_(
            hidden
        )
        gate, up = self._up(self._mlp_norm(hidden)).chunk(2, -1)
        return self._down(silu(gate).mul_(up)).add_(hidden)


def _frequencies(config: Any, head_size: int) -> tuple[Tensor, float]:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        return 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size), 1.0
    if kind == "longrope":  # its frequencies change with the length, which would void the cache
        raise SetupError("The rope_type longrope is not served.")
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, scale
