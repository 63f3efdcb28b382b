"""Runs Whisper's encoder on a CPU as one onnxruntime graph, whose linear layers multiply 8-bit integers.

A run holds one window, so the rounding of its activations depends on no other request. Its linear layers
are not the decoder's: they leave out the rotation, and use the whole range for GELU's one-sided outputs.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from omnibus_services.engine.cpu.graph import Graph
from omnibus_services.engine.cpu.graph_cache import open_cached
from omnibus_services.engine.loading.onnx_session import RunOptions
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.transcriber.whisper.config import ModelConfig
from omnibus_services.transcriber.whisper.padding import sample_padding

_GELU_MINIMUM = -0.17
# Weights are stored unsigned, since signed ones make sums saturate on a CPU that has AVX2 but not VNNI.
_WEIGHT_ZERO = 128


class QuantizedEncoder:
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self._heads = config.decoder_attention_heads
        self._positions = weights.put("encoder.embed_positions.weight").numpy()
        self._session = open_cached(weights, config, lambda: _write(weights, config))

    def __call__(self, spectrogram: Tensor, options: RunOptions | None = None) -> list[Tensor]:
        """Turn [mels, 2 * frames] into each decoder layer's [2, heads, frames, head_dim]."""
        positions, counts = sample_padding(spectrogram.numpy())
        is_sampled = bool(counts.max() > 1)
        inputs = {
            # All frames of the padding are equal, so only their positions tell which ones are kept.
            "spectrogram": spectrogram[None, :, : 2 * len(positions)].numpy(),
            "positions": self._positions[positions],
            "is_sampled": np.array(is_sampled),
            "bias": np.tile(np.log(counts, dtype=np.float32), (1, 1, len(positions) * is_sampled, 1)),
        }
        outputs = self._session.run(None, inputs, options)
        return [
            torch.from_numpy(output.repeat(counts, 1) if is_sampled else output)
            .view(int(counts.sum()), 2, self._heads, -1)
            .permute(1, 2, 0, 3)
            for output in outputs
        ]


class _Quantized(NamedTuple):
    """Names the parts of an activation, which equals `(values - zero) * step * peaks`."""

    values: str
    zero: str
    step: str
    peaks: str


class _Layers:
    """Each method adds a layer to the graph, and returns the name of its result."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self._graph, self._weights = graph, weights

    def block(self, hidden: str, name: str, num_heads: int) -> str:
        graph, normed = self._graph, self.quantize(self.norm(hidden, f"{name}.self_attn_layer_norm"))
        qkv = [self.linear(normed, f"{name}.self_attn.{part}_proj") for part in "qkv"]
        attended = self.quantize(self.attend(qkv, num_heads))
        hidden = graph("Add", self.linear(attended, f"{name}.self_attn.out_proj"), hidden)
        inner = self.linear(self.quantize(self.norm(hidden, f"{name}.final_layer_norm")), f"{name}.fc1")
        activated = self.quantize(graph("com.microsoft.Gelu", inner), after_gelu=True)
        return graph("Add", self.linear(activated, f"{name}.fc2"), hidden)

    def attend(self, qkv: list[str], num_heads: int) -> str:
        """With a bias onnxruntime has no flash attention, and a whole window would take twice as long."""
        graph = self._graph
        attention = partial(graph, "com.microsoft.MultiHeadAttention", *qkv, num_heads=num_heads)
        with_bias = partial(attention, "", "", graph.input("bias"))
        return graph.choose(graph.input("is_sampled", TensorProto.BOOL), with_bias, attention)

    def convolve(self, hidden: str, name: str, stride: int) -> str:
        weight, bias = (self._graph.weight(each.float()) for each in self._weights.pair(name))
        convolved = self._graph("Conv", hidden, weight, bias, pads=[1, 1], strides=[stride])
        return self._graph("com.microsoft.Gelu", convolved)

    def norm(self, hidden: str, name: str) -> str:
        gain, offset = (self._graph.constant(each.float()) for each in self._weights.pair(name))
        return self._graph("LayerNormalization", hidden, gain, offset)

    def quantize(self, hidden: str, after_gelu: bool = False) -> _Quantized:
        """Each frame is divided by its own peak, since a few frames have values far above the others'."""
        graph, constant = self._graph, self._graph.constant
        lowest, min_peak = (_GELU_MINIMUM, 1.0) if after_gelu else (-1.0, 1e-6)
        peaks = graph("ReduceMax", hidden if after_gelu else graph("Abs", hidden), constant([-1]))
        peaks = graph("Max", peaks, constant(np.float32(min_peak)))
        size = (1 - lowest) / 254
        step, zero = constant(np.float32(size)), constant(np.uint8(round(-lowest / size)))
        return _Quantized(graph("QuantizeLinear", graph("Div", hidden, peaks), step, zero), zero, step, peaks)

    def linear(self, hidden: _Quantized, *names: str) -> str:
        graph, (weight, bias) = self._graph, self._weights.fuse(*names)
        scales = weight.abs().amax(1).float().clamp(min=1e-12) / 127
        matrix = graph.weight((weight / scales[:, None]).round_().add_(_WEIGHT_ZERO).to(torch.uint8).T)
        rounding = hidden.step, graph.constant(scales), hidden.zero, graph.constant(np.uint8(_WEIGHT_ZERO))
        product = graph("com.microsoft.MatMulIntegerToFloat", hidden.values, matrix, *rounding)
        output = graph("Mul", product, hidden.peaks)
        return output if bias is None else graph("Add", output, graph.constant(bias.float()))


def _write(weights: Weights, config: ModelConfig) -> tuple[Graph, list[str]]:
    layers = _Layers(graph := Graph(), weights)
    hidden = layers.convolve(graph.input("spectrogram"), "encoder.conv1", stride=1)
    hidden = layers.convolve(hidden, "encoder.conv2", stride=2)
    hidden = graph("Add", graph("Transpose", hidden, perm=[0, 2, 1]), graph.input("positions"))
    for index in range(config.encoder_layers):
        hidden = layers.block(hidden, f"encoder.layers.{index}", config.encoder_attention_heads)
    normed = layers.quantize(layers.norm(hidden, "encoder.layer_norm"))
    return graph, [
        layers.linear(normed, *(f"decoder.layers.{index}.encoder_attn.{part}_proj" for part in "kv"))
        for index in range(config.decoder_layers)
    ]
