"""Runs Whisper's encoder on a CPU as one onnxruntime graph, whose linear layers multiply 8-bit integers.

A run holds one window, so the rounding of its activations depends on no other request.
"""

from collections.abc import Sequence
from typing import Any

import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnxruntime import OrtValue
from torch import Tensor

from omnibus_services.engine.loading.onnx_session import open_session
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.transcriber.whisper.config import ModelConfig

_CONTRIB = "com.microsoft"
_GELU_MINIMUM = -0.17


class QuantizedEncoder:
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self._heads = config.decoder_attention_heads
        self._positions = weights.put("encoder.embed_positions.weight").numpy()
        graph = _EncoderGraph(weights)
        hidden = graph.convolve(graph.convolve("spectrogram", "encoder.conv1", 1), "encoder.conv2", 2)
        hidden = graph.add("Add", graph.add("Transpose", hidden, perm=[0, 2, 1]), "positions")
        for index in range(config.encoder_layers):
            hidden = graph.layer(hidden, f"encoder.layers.{index}", config.encoder_attention_heads)
        names = [
            f"decoder.layers.{index}.encoder_attn.{part}_proj"
            for index in range(config.decoder_layers)
            for part in "kv"
        ]
        outputs = graph.linears(graph.norm(hidden, "encoder.layer_norm"), names)
        self._session = open_session(
            graph.serialize(["spectrogram", "positions"], outputs),
            torch.get_num_threads(),
            {"session.force_spinning_stop": "1"},  # The decoder needs the cores next.
            graph.matrices,
        )

    def __call__(self, spectrogram: Tensor) -> list[Tensor]:
        """Turn [mels, 2 * frames] into each decoder layer's [2, heads, frames, head_dim]."""
        frames = spectrogram.shape[1] // 2
        inputs = {"spectrogram": spectrogram[None].numpy(), "positions": self._positions[:frames]}
        outputs = [
            torch.from_numpy(each).view(frames, self._heads, -1) for each in self._session.run(None, inputs)
        ]
        return [torch.stack(outputs[at : at + 2]).transpose(1, 2) for at in range(0, len(outputs), 2)]


class _EncoderGraph:
    """Each method adds nodes, and returns the names of their results."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self.matrices: dict[str, OrtValue] = {}  # A session would keep a second copy of any in the graph.

    def layer(self, hidden: str, name: str, num_heads: int) -> str:
        normed = self.norm(hidden, f"{name}.self_attn_layer_norm")
        qkv = self.linears(normed, [f"{name}.self_attn.{part}_proj" for part in "qkv"])
        attended = self.add("MultiHeadAttention", *qkv, num_heads=num_heads, domain=_CONTRIB)
        hidden = self.add("Add", *self.linears(attended, [f"{name}.self_attn.out_proj"]), hidden)
        inner = self.linears(self.norm(hidden, f"{name}.final_layer_norm"), [f"{name}.fc1"])
        activated = self.add("Gelu", *inner, domain=_CONTRIB)
        return self.add("Add", *self.linears(activated, [f"{name}.fc2"], after_gelu=True), hidden)

    def convolve(self, hidden: str, name: str, stride: int) -> str:
        weight, bias = (each.float() for each in self._weights.pair(name))
        convolved = self.add("Conv", hidden, self._matrix(weight), bias, pads=[1, 1], strides=[stride])
        return self.add("Gelu", convolved, domain=_CONTRIB)

    def norm(self, hidden: str, name: str) -> str:
        return self.add("LayerNormalization", hidden, *(each.float() for each in self._weights.pair(name)))

    def linears(self, hidden: str, names: Sequence[str], after_gelu: bool = False) -> list[str]:
        """Each frame is scaled by its own peak, since a few frames have values far above the others'."""
        lowest, min_peak = (_GELU_MINIMUM, 1.0) if after_gelu else (-1.0, 1e-6)
        peaks = self.add("ReduceMax", hidden if after_gelu else self.add("Abs", hidden), torch.tensor([-1]))
        peaks = self.add("Max", peaks, torch.tensor(min_peak))
        step = torch.tensor((1 - lowest) / 254)
        zero, weight_zero = (-lowest / step).round().to(torch.uint8), torch.tensor(128, dtype=torch.uint8)
        rounded = self.add("QuantizeLinear", self.add("Div", hidden, peaks), step, zero)
        outputs = []
        for name in names:
            weight = self._weights.take(f"{name}.weight").float()
            scales = weight.abs().amax(1).clamp(min=1e-12) / 127
            # With signed weights, sums would saturate on a CPU that has AVX2 but not VNNI.
            matrix = self._matrix((weight / scales[:, None]).round_().add_(weight_zero).to(torch.uint8).T)
            product = self.add(
                "MatMulIntegerToFloat", rounded, matrix, step, scales, zero, weight_zero, domain=_CONTRIB
            )
            output = self.add("Mul", product, peaks)
            if not name.endswith("k_proj"):
                output = self.add("Add", output, self._weights.put(f"{name}.bias"))
            outputs.append(output)
        return outputs

    def add(self, kind: str, *inputs: str | Tensor, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self._nodes.append(helper.make_node(kind, names, [output := f"node{len(self._nodes)}"], **attributes))
        return output

    def _constant(self, tensor: Tensor) -> str:
        self._constants.append(
            numpy_helper.from_array(tensor.numpy(), name := f"constant{len(self._constants)}")
        )
        return name

    def _matrix(self, tensor: Tensor) -> str:
        name, array = f"matrix{len(self.matrices)}", tensor.contiguous().numpy()
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        entry = TensorProto(name=name, data_type=kind, dims=array.shape, data_location=TensorProto.EXTERNAL)
        entry.external_data.add(key="location", value="memory")
        self._constants.append(entry)
        self.matrices[name] = OrtValue.ortvalue_from_numpy(array)
        return name

    def serialize(self, inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
        ends = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
            for names in (inputs, outputs)
        )
        graph = helper.make_graph(self._nodes, "encoder", next(ends), next(ends), self._constants)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid(_CONTRIB, 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString())
