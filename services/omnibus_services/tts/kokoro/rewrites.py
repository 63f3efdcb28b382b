"""Fuses the decoder's norms and activations, for which the export makes twelve passes over each tensor."""

from onnx import NodeProto

from omnibus_services.tts.graphs.graph import Graph, attributes


def fuse_norms(graph: Graph) -> Graph:
    return graph.rewrite(_fuse_instance_norm).rewrite(_fuse_snake)


def _fuse_instance_norm(graph: Graph, node: NodeProto) -> str | None:
    """Replace an instance norm whose scale and shift come from the style."""
    if not (
        node.op_type == "Add"
        and (scaled := graph.producer(node.input[0], "Mul"))
        and (divided := graph.producer(scaled.input[1], "Div"))
        and (centred := graph.producer(divided.input[0], "Sub"))
        and (variance := graph.producer(divided.input[1], "Add", ["Sqrt"]))
        and graph.producer(centred.input[1], "ReduceMean")
    ):
        return None
    scale, shift = (graph.add("Reshape", name, [-1]) for name in (scaled.input[0], node.input[1]))
    epsilon = float(graph.weights[variance.input[1]])
    return graph.add("InstanceNormalization", centred.input[0], scale, shift, epsilon=epsilon)


def _fuse_snake(graph: Graph, node: NodeProto) -> str | None:
    """Snake is x + sin(ax)^2 / a. The norm before it takes the factor, and the convolution the divisor."""
    if not (
        node.op_type == "Conv"
        and (snake := graph.producer(node.input[0], "Add"))
        and (norm := graph.producer(snake.input[0], "InstanceNormalization", ["Identity"]))
        and (divided := graph.producer(snake.input[1], "Mul"))
        and (angle := graph.producer(divided.input[1], "Mul", ["Pow", "Sin"]))
        and graph.weights.keys() >= {angle.input[0], divided.input[0], node.input[1]}
    ):
        return None
    factor, weight = graph.weights[angle.input[0]], graph.weights[node.input[1]]
    scale, shift = (graph.add("Mul", name, factor.ravel()) for name in norm.input[1:])
    angles = graph.add("InstanceNormalization", norm.input[0], scale, shift, **attributes(norm))
    sines = graph.add("Sin", angles)
    activated = graph.add("Add", angles, graph.add("Mul", sines, sines))
    return graph.add(
        "Conv", activated, weight * graph.weights[divided.input[0]], *node.input[2:], **attributes(node)
    )
