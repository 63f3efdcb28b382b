"""Writes a causal transformer's layers as an ONNX graph. `quantized_transformer.py` feeds its inputs."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from omnibus_services.engine.cpu.graph import Graph
from omnibus_services.engine.cpu.quantized_linear import add_linear, smoothing_gains
from omnibus_services.engine.loading.weights import Weights

if TYPE_CHECKING:
    from omnibus_services.engine.transformer import TransformerConfig

_GROUP_QUERY_ATTENTION = "com.microsoft.GroupQueryAttention"


class TransformerGraph:
    """Every value is [tokens, width]. Only attention sees the tokens by sequence, with padding."""

    def __init__(self, config: "TransformerConfig", weights: Weights, prefix: str) -> None:
        self._config, self._weights = config, weights
        self.graph = graph = Graph()
        self.caches: list[str] = []  # These outputs are the layers' keys and values, which change in place.
        self.cross_queries: list[str] = []
        self._hidden = graph.input("hidden")
        self._residual: str | None = None
        for index in range(config.num_layers):
            name = f"{prefix}.layers.{index}"
            self._self_attention(name, index)
            if f"{name}.encoder_attn.q_proj.weight" in weights:
                self._cross_attention(name, index)
            self._mlp(name)
        if config.final_norm:
            self.output = self._add_norm(f"{prefix}.norm")
        else:
            self.output = graph("Add", self._hidden, self._residual or "")

    def _self_attention(self, layer: str, index: int) -> None:
        graph, config, name = self.graph, self._config, f"{layer}.self_attn"
        parts = ["qkv"] if f"{name}.qkv_proj.weight" in self._weights else "qkv"
        qkv = self._norm_and_project(f"{layer}.input_layernorm", *(f"{name}.{part}_proj" for part in parts))
        if f"{name}.q_norm.weight" in self._weights:
            qkv = self._normalise_heads(name, qkv)
        rotates = config.frequencies is not None
        inputs = [
            self._pad(qkv, "self"),
            "",
            "",
            graph.input(f"keys_{index}"),
            graph.input(f"values_{index}"),
        ]
        inputs += self._lengths("self")
        inputs += [graph.input("cos"), graph.input("sin")] if rotates else ["", ""]
        inputs += [""] * 7 + [graph.input("new_tokens", TensorProto.INT32)]
        attended, *caches = graph.node(
            _GROUP_QUERY_ATTENTION,
            inputs,
            [None, f"new_keys_{index}", f"new_values_{index}"],
            num_heads=config.num_heads,
            kv_num_heads=config.num_kv_heads,
            local_window_size=config.windows.get(index) or -1,
            do_rotary=rotates,
            rotary_interleaved=config.interleaved,
        )
        self.caches += caches
        self._project_attention(attended, "self", name, f"{layer}.self_attn_layer_scale.scale")

    def _cross_attention(self, layer: str, index: int) -> None:
        """The encoder's keys and values are a cache to which no token is added."""
        graph, config, name = self.graph, self._config, f"{layer}.encoder_attn"
        queries = self._norm_and_project(f"{name}_layer_norm", f"{name}.q_proj")
        memory = [graph.input(f"cross_keys_{index}"), graph.input(f"cross_values_{index}")]
        attended, *caches = graph.node(
            _GROUP_QUERY_ATTENTION,
            [self._pad(queries, "cross"), *[graph.input("no_tokens")] * 2, *memory, *self._lengths("cross")],
            [None, *(f"new_{each}" for each in memory)],
            num_heads=config.num_heads,
            kv_num_heads=config.num_kv_heads,
            causal=0,
        )
        self.caches += caches
        self.cross_queries.append(queries)
        self._project_attention(attended, "cross", name)

    def _mlp(self, layer: str) -> None:
        graph, name = self.graph, f"{layer}.mlp"
        gated = f"{name}.gate_proj.weight" in self._weights
        inner = self._norm_and_project(
            f"{layer}.post_attention_layernorm", *[f"{name}.gate_proj"] * gated, f"{name}.up_proj"
        )
        if gated:
            gate, up = graph.node("Split", [inner], [None, None], axis=1, num_outputs=2)
            inner = graph("Mul", self._activate(gate), up)
        else:
            inner = self._activate(inner)
        self._project(inner, f"{name}.down_proj", f"{layer}.mlp_layer_scale.scale")

    def _activate(self, inner: str) -> str:
        graph = self.graph
        match self._config.activation:
            case "silu":
                return graph("com.microsoft.QuickGelu", inner, alpha=1.0)
            case "gelu":
                return graph("Gelu", inner)
            case "gelu_new":
                return graph("Gelu", inner, approximate="tanh")
            case "relu2":
                return graph("Mul", graph("Relu", inner), inner)

    def _normalise_heads(self, name: str, qkv: str) -> str:
        graph, config = self.graph, self._config
        widths = np.array([config.num_heads, config.num_kv_heads, config.num_kv_heads]) * config.head_dim
        parts = graph.node("Split", [qkv, graph.constant(widths)], [None] * 3, axis=1)
        for index, part in enumerate("qk"):
            # A weight that is longer than one head normalises over all heads together.
            weight = self._weights.take(f"{name}.{part}_norm.weight").float().flatten()
            normed = graph(
                "SimplifiedLayerNormalization",
                graph.reshape(parts[index], -1, len(weight)),
                graph.weight(weight),
                epsilon=config.qk_norm_eps or config.norm_eps,
            )
            parts[index] = graph.reshape(normed, -1, widths[index])
        return graph("Concat", *parts, axis=1)

    def _pad(self, tokens: str, attention: str) -> str:
        return self.graph("Gather", tokens, self.graph.input(f"{attention}_padded", TensorProto.INT64))

    def _project_attention(self, padded: str, attention: str, name: str, layer_scale: str = "") -> None:
        """Attention's outputs are averages, and have too few outliers to repay a rotation."""
        tokens = self.graph("GatherND", padded, self.graph.input(f"{attention}_places", TensorProto.INT64))
        self._project(tokens, f"{name}.o_proj", layer_scale, rotate=False)

    def _lengths(self, attention: str) -> list[str]:
        return [self.graph.input(f"{attention}_{name}", TensorProto.INT32) for name in ("last", "longest")]

    def _norm_and_project(self, norm: str, *names: str) -> str:
        """The norm's weights apply the smoothing, so it costs no time."""
        weight, bias = self._weights.fuse(*names)
        gains = smoothing_gains(weight)
        return add_linear(self.graph, self._add_norm(norm, gains), weight, bias, gains)

    def _project(self, inner: str, name: str, layer_scale: str, rotate: bool = True) -> None:
        scale = self._weights.take(layer_scale) if layer_scale in self._weights else None
        weight, bias = self._weights.fuse(name, scale=scale)
        self._hidden = add_linear(self.graph, inner, weight, bias, rotate=rotate)

    def _add_norm(self, name: str, gain: Tensor | None = None) -> str:
        """Add the last branch to the residual stream, and normalise that. A bias makes it a layer norm."""
        graph, eps = self.graph, self._config.norm_eps
        names = [f"{name}.weight"] + [f"{name}.bias"] * (f"{name}.bias" in self._weights)
        gain = torch.ones(1) if gain is None else gain
        parameters = [graph.weight(self._weights.take(each).float() * gain) for each in names]
        op = "LayerNormalization" if len(parameters) == 2 else "SimplifiedLayerNormalization"
        if self._residual is None:
            self._residual = self._hidden
            return graph(op, self._hidden, *parameters, epsilon=eps)
        normed, _, _, self._residual = graph.node(
            f"com.microsoft.Skip{op}",
            [self._hidden, self._residual, *parameters],
            [None, "", "", None],
            epsilon=eps,
        )
        return normed
