"""Rewrites a graph's convolutions for onnxruntime's faster kernels.

Its direct, cache-blocked kernels exist only for 2-D convolutions; 1-D and transposed ones go through a matrix
product. The direct ones are faster, and they sum in the same order at any length, so on x86 the samples are
bit-identical for any chunk sizes.
"""

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, helper, numpy_helper

from omnibus_services.tts.piper.graph_split import int_list_attribute


class _Rewriter:
    def __init__(self, model: ModelProto) -> None:
        self.nodes: list[NodeProto] = []
        self.weights = {weight.name: weight for weight in model.graph.initializer}

    def constant(self, value: ArrayLike) -> str:
        name = f"omnibus/constant{len(self.weights)}"
        self.weights[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def add(self, operator: str, *inputs: str, **attributes: list[int]) -> str:
        output = f"omnibus/{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output]))
        self.nodes[-1].attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        return output

    def convolve(
        self, signal: str, weight: ArrayLike, bias: list[str], pads: list[int], dilation: int
    ) -> str:
        """Add a 1-D convolution as a 2-D one of height one."""
        height = self.constant([2])
        planes = self.add(
            "Conv",
            self.add("Unsqueeze", signal, height),
            self.constant(np.expand_dims(weight, 2)),
            *bias,
            pads=[0, pads[0], 0, pads[1]],
            dilations=[1, dilation],
        )
        return self.add("Squeeze", planes, height)

    def rewrite_conv(self, node: NodeProto) -> str:
        weight = numpy_helper.to_array(self.weights[node.input[1]])
        pads, (dilation,) = int_list_attribute(node, "pads"), int_list_attribute(node, "dilations")
        return self.convolve(node.input[0], weight, node.input[2:], pads, dilation)

    def rewrite_conv_transpose(self, node: NodeProto) -> str:
        """A transposed convolution is a plain one for each phase of its stride, interleaved."""
        weight, bias = (numpy_helper.to_array(self.weights[name]) for name in node.input[1:])
        (stride,), (left, right) = int_list_attribute(node, "strides"), int_list_attribute(node, "pads")
        inputs, outputs, kernel = weight.shape
        taps = kernel // stride
        by_phase = weight.reshape(inputs, outputs, taps, stride)[:, :, ::-1].transpose(1, 3, 0, 2)
        phases = self.convolve(
            node.input[0],
            by_phase.reshape(outputs * stride, inputs, taps),
            [self.constant(np.repeat(bias, stride))],
            pads=[taps - 1, taps - 1],
            dilation=1,
        )
        phases = self.add("Reshape", phases, self.constant([1, outputs, stride, -1]))
        interleaved = self.add(
            "Reshape", self.add("Transpose", phases, perm=[0, 1, 3, 2]), self.constant([1, outputs, -1])
        )
        return self.add(
            "Slice", interleaved, self.constant([left]), self.constant([-right]), self.constant([2])
        )


def use_direct_kernels(model: ModelProto) -> ModelProto:
    """Rewrite the flow or the decoder, whose convolutions are neither grouped nor strided."""
    rewriter = _Rewriter(model)
    rewrites = {"Conv": rewriter.rewrite_conv, "ConvTranspose": rewriter.rewrite_conv_transpose}
    for node in model.graph.node:
        if node.op_type in rewrites and rewriter.weights.keys() >= set(node.input[1:]):
            result = rewrites[node.op_type](node)
            rewriter.nodes.append(helper.make_node("Identity", [result], node.output))
        else:
            rewriter.nodes.append(node)
    used = {name for node in rewriter.nodes for name in node.input}
    weights = [weight for name, weight in rewriter.weights.items() if name in used]
    graph = helper.make_graph(
        rewriter.nodes, model.graph.name, model.graph.input, model.graph.output, weights
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
