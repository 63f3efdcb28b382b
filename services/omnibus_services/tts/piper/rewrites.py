"""Removes the work that a Piper export does in vain. A pattern that an export lacks is left as it is."""

import numpy as np
from onnx import NodeProto, TensorProto
from onnx.numpy_helper import to_array

from omnibus_services.tts.graphs.graph import Graph, attribute

# These operators only move values about.
_LAYOUT = ("Identity", "Pad", "Reshape", "Slice", "Transpose", "Unsqueeze")


def simplify(graph: Graph) -> Graph:
    for rule in (_band_attention, _drop_masks, _fuse_layer_norm, _gather_prior):
        graph = graph.rewrite(rule)
    return graph


def _drop_masks(graph: Graph, node: NodeProto) -> str | None:
    """A lone sentence has no padding, so its masks are all ones. A lone speaker adds zeros to the flow."""

    def is_mask(name: str) -> bool:
        cast = graph.producer(name, "Cast")
        unsqueeze = cast and graph.producer(cast.input[0], "Unsqueeze")
        return bool(unsqueeze and graph.producer(unsqueeze.input[0], "Less"))

    def is_zeros(name: str) -> bool:
        fill = graph.producer(name, "ConstantOfShape")
        return bool(fill and (value := attribute(fill, "value")) and not to_array(value).any())

    if node.op_type == "Mul" and is_mask(node.input[1]):
        return str(node.input[0])
    if node.op_type == "Where" and (pairs := graph.producer(node.input[0], "Mul", ("Cast", "Equal"))):
        return (
            str(node.input[2]) if all(is_mask(graph.origin(each, _LAYOUT)) for each in pairs.input) else None
        )
    if node.op_type == "Add" and graph.producer(node.input[0], "Conv") and is_zeros(node.input[1]):
        return str(node.input[0])
    return None


def _fuse_layer_norm(graph: Graph, node: NodeProto) -> str | None:
    """Replace the nine operators that the export has for each layer norm."""
    if node.op_type != "Add" or node.input[1] not in graph.weights:
        return None
    if not (
        (scaled := graph.producer(node.input[0], "Mul"))
        and (divided := graph.producer(scaled.input[0], "Div"))
        and (centred := graph.producer(divided.input[0], "Sub"))
        and (variance := graph.producer(divided.input[1], "Add", ["Sqrt"]))
        and (mean := graph.producer(centred.input[1], "ReduceMean"))
        and attribute(mean, "axes") == [-1]
    ):
        return None
    epsilon = float(graph.weights[variance.input[1]])
    return graph.add("LayerNormalization", centred.input[0], scaled.input[1], node.input[1], epsilon=epsilon)


def _band_attention(graph: Graph, node: NodeProto) -> str | None:
    """Apply the embeddings of relative positions to the band that they cover.

    They reach four phonemes each way. The export pads them with zeros to twice the sentence's length.
    """
    if node.op_type != "Add" or not (product := graph.producer(node.input[1], "MatMul", _LAYOUT)):
        return None
    embeddings = graph.weights.get(graph.origin(product.input[1], _LAYOUT))
    if embeddings is None or not graph.producer(product.input[1], "Pad", set(_LAYOUT) - {"Pad"}):
        return None
    if softmax := graph.producer(product.input[0], "Softmax", _LAYOUT):
        columns, exists = _band(graph, softmax.output[0], embeddings.shape[1])
        weights = graph.add("Mul", graph.add("GatherElements", softmax.output[0], columns, axis=3), exists)
        return graph.add("Add", node.input[0], graph.add("MatMul", weights, embeddings))
    columns, exists = _band(graph, node.input[0], embeddings.shape[1])
    scores = graph.add("Mul", graph.add("MatMul", product.input[0], embeddings.swapaxes(1, 2)), exists)
    return graph.add("ScatterElements", node.input[0], columns, scores, axis=3, reduction="add")


def _gather_prior(graph: Graph, node: NodeProto) -> str | None:
    """Repeat each phoneme's prior for its frames. The export multiplies by a matrix of ones and zeros."""
    if not (
        node.op_type == "MatMul"
        and (path := graph.producer(node.input[0], "Sub", (*_LAYOUT, "Squeeze", "Mul")))
        and (less := graph.producer(path.input[0], "Less", (*_LAYOUT, "Cast")))
        and (ends := graph.producer(less.input[1], "CumSum", _LAYOUT))
    ):
        return None
    edges = graph.add("Cast", graph.add("Reshape", ends.output[0], [-1]), to=TensorProto.INT64)
    zeros = graph.add("Expand", 0, graph.add("Add", graph.add("Gather", edges, [-1]), 1))
    ones = graph.add("Expand", 1, graph.add("Shape", edges))
    passed = graph.add("CumSum", graph.add("ScatterElements", zeros, edges, ones, reduction="add"), 0)
    return graph.add("Gather", node.input[1], graph.add("Slice", passed, [0], [-1]), axis=1)


def _band(graph: Graph, scores: str, width: int) -> tuple[str, str]:
    """Return the columns around the diagonal of [1, heads, length, length], and 1 for those that exist."""
    shape = graph.add("Shape", scores)
    length = graph.add("Gather", shape, 2)
    rows = graph.add("Unsqueeze", graph.add("Range", 0, length, 1), [1])
    wanted = graph.add("Add", rows, np.arange(width) - width // 2)
    columns = graph.add("Clip", wanted, 0, graph.add("Sub", length, 1))
    exists = graph.add("Cast", graph.add("Equal", wanted, columns), to=TensorProto.FLOAT)
    each_head = graph.add("Concat", graph.add("Slice", shape, [0], [3]), [width], axis=0)
    return graph.add("Expand", columns, each_head), exists
