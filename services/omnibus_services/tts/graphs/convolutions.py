"""Rewrites a graph's convolutions for onnxruntime's faster kernels.

Its direct, cache-blocked kernels exist only for 2-D convolutions; 1-D and transposed ones go through a matrix
product. The direct ones are faster, and they sum in the same order at any length, so on x86 the samples are
bit-identical for any chunk sizes.
"""

from collections import Counter

import numpy as np
from onnx import NodeProto

from omnibus_services.tts.graphs.graph import Graph, attribute

_HEIGHT = [2]


def use_direct_kernels(graph: Graph) -> Graph:
    return graph.rewrite(_Rule(graph))


class _Rule:
    """Makes each 1-D convolution a 2-D one of height one.

    The kernels have a blocked layout of their own. Sums and activations between them are made 2-D too, so
    that onnxruntime fuses them and does not convert the layout there and back.
    """

    def __init__(self, graph: Graph) -> None:
        self._uses = Counter(name for node in graph.nodes for name in node.input)
        self._planes: dict[str, tuple[str, int]] = {}  # A 1-D tensor has this 2-D form, and these channels.

    def __call__(self, graph: Graph, node: NodeProto) -> str | None:
        if not (result := self._rewrite(graph, node)):
            return None
        self._planes[node.output[0]] = result
        return graph.add("Squeeze", result[0], _HEIGHT)

    def _rewrite(self, graph: Graph, node: NodeProto) -> tuple[str, int] | None:
        if node.op_type in ("Conv", "ConvTranspose") and graph.weights.keys() >= set(node.input[1:]):
            signal = node.input[0]
            planes = (
                self._planes[signal][0] if signal in self._planes else graph.add("Unsqueeze", signal, _HEIGHT)
            )
            return (_conv if node.op_type == "Conv" else _conv_transpose)(graph, node, planes)
        if not node.input or node.input[0] not in self._planes:
            return None
        planes, channels = self._planes[node.input[0]]
        if node.op_type == "Add" and node.input[1] in self._planes:
            other, other_channels = self._planes[node.input[1]]
            return graph.add("Add", planes, other), max(channels, other_channels)
        if node.op_type == "Div" and (divisor := graph.weights.get(node.input[1])) is not None:
            return None if divisor.ndim else (_scale(graph, planes, channels, 1 / float(divisor)), channels)
        if node.op_type == "Relu":
            return graph.add("Relu", planes), channels
        if node.op_type == "LeakyRelu":  # Only as a convolution's activation does this keep the layout.
            if self._uses[node.input[0]] > 1 or not graph.producer(planes, "Conv"):
                planes = _scale(graph, planes, channels, 1)
            return graph.add("LeakyRelu", planes, alpha=attribute(node, "alpha", 0.01)), channels
        return None


def _scale(graph: Graph, planes: str, channels: int, factor: float) -> str:
    return graph.add("Conv", planes, np.full((channels, 1, 1, 1), factor, np.float32), group=channels)


def _conv(graph: Graph, node: NodeProto, planes: str) -> tuple[str, int]:
    weight, (left, right) = graph.weights[node.input[1]], attribute(node, "pads", [0, 0])
    result = graph.add(
        "Conv",
        planes,
        weight[:, :, None],
        *node.input[2:],
        pads=[0, left, 0, right],
        dilations=[1, *attribute(node, "dilations", [1])],
        strides=[1, *attribute(node, "strides", [1])],
        group=attribute(node, "group", 1),
    )
    return result, len(weight)


def _conv_transpose(graph: Graph, node: NodeProto, planes: str) -> tuple[str, int] | None:
    """A transposed convolution is a plain one for each phase of its stride, interleaved."""
    (stride,), (left, right) = attribute(node, "strides"), attribute(node, "pads")
    inputs, outputs, kernel = graph.weights[node.input[1]].shape
    taps, rest = divmod(kernel, stride)
    if rest or not right or attribute(node, "group", 1) > 1 or any(attribute(node, "output_padding", [])):
        return None
    weight, *bias = (graph.weights[name] for name in node.input[1:])
    by_phase = weight.reshape(inputs, outputs, taps, stride)[:, :, ::-1].transpose(1, 3, 0, 2)
    phases = graph.add(
        "Conv",
        planes,
        by_phase.reshape(outputs * stride, inputs, 1, taps),
        *(np.repeat(each, stride) for each in bias),
        pads=[0, taps - 1, 0, taps - 1],
    )
    phases = graph.add("Transpose", graph.add("Reshape", phases, [1, outputs, stride, -1]), perm=[0, 1, 3, 2])
    result = graph.add("Slice", graph.add("Reshape", phases, [1, outputs, 1, -1]), [left], [-right], [3])
    return _scale(graph, result, outputs, 1), outputs  # This brings it into the blocked layout.
