"""Splits a Piper graph into three: the text encoder, the flow and the waveform decoder.

The encoder needs a whole sentence. The other two are convolutions over time, so they give the same samples on
a chunk of it, given enough context on each side. Tensor names differ between exports, so the split points are
found from the graph's structure.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

DURATION_NOISE = "duration_noise"
LATENT_NOISE = "latent_noise"


@dataclass(frozen=True)
class GraphParts:
    # This maps phoneme ids to their durations and to the prior, whose tensors are [1, channels, frames].
    encoder: ModelProto
    flow: ModelProto  # This maps the prior and noise to the latent.
    decoder: ModelProto  # This maps the latent to samples.
    durations: str
    latent: str
    latent_channels: int
    flow_context: int  # Both contexts are in frames, on each side.
    decoder_context: int
    samples_per_frame: int


def int_list_attribute(node: NodeProto, name: str) -> list[int]:
    return next((list(found.ints) for found in node.attribute if found.name == name), [])


def take_noise_as_input(model: ModelProto) -> None:
    """Turn the graph's two random nodes into inputs, so that a seed can control them."""
    random_nodes = [node for node in model.graph.node if node.op_type == "RandomNormalLike"]
    if len(random_nodes) != 2:
        raise ValueError(f"it draws noise {len(random_nodes)} times, where a Piper voice does twice")
    for node, name in zip(random_nodes, (DURATION_NOISE, LATENT_NOISE), strict=True):
        node.CopyFrom(helper.make_node("Identity", [name], node.output))
        model.graph.input.append(_float_input(name))


def split_graph(model: ModelProto) -> GraphParts:
    take_noise_as_input(model)
    nodes = list(model.graph.node)  # ONNX requires these to be in topological order.
    from_text = _downstream(nodes, ["input", "input_lengths", DURATION_NOISE])
    from_noise = _downstream(nodes, [LATENT_NOISE])
    noisy = [node for node in nodes if node.output[0] in from_noise]

    # The decoder starts at the last convolution before the first upsampling.
    upsamplings = [node for node in noisy if node.op_type == "ConvTranspose"]
    if not upsamplings:
        raise ValueError("it has no waveform decoder")
    first_conv = [node for node in noisy[: noisy.index(upsamplings[0])] if node.op_type == "Conv"][-1]
    latent = first_conv.input[0]
    prior = sorted({name for node in noisy for name in node.input if name in from_text} - from_noise)

    # The durations are the first thing that is rounded up, to whole frames.
    from_duration_noise = _downstream(nodes, [DURATION_NOISE])
    rounded = [node for node in nodes if node.op_type == "Ceil" and node.output[0] in from_duration_noise]
    if not rounded:
        raise ValueError("it has no durations of phonemes")
    durations = rounded[0].output[0]

    flow = _subgraph(model, prior, [latent])
    decoder = _subgraph(model, [latent], [model.graph.output[0].name])
    return GraphParts(
        encoder=_subgraph(model, [], [durations, *prior]),
        flow=flow,
        decoder=decoder,
        durations=durations,
        latent=latent,
        latent_channels=next(w.dims[1] for w in model.graph.initializer if w.name == first_conv.input[1]),
        flow_context=_receptive_field(flow, LATENT_NOISE),
        decoder_context=_receptive_field(decoder, latent),
        samples_per_frame=math.prod(int_list_attribute(node, "strides")[0] for node in upsamplings),
    )


def _float_input(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, None])


def _downstream(nodes: Iterable[NodeProto], sources: Iterable[str]) -> set[str]:
    reached = set(sources)
    for node in nodes:
        if reached.intersection(node.input):
            reached.update(node.output)
    return reached


def _subgraph(model: ModelProto, boundary: Sequence[str], outputs: Sequence[str]) -> ModelProto:
    """Extract the nodes that compute `outputs` from `boundary` and from the graph's own inputs."""
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output).difference(boundary):
            needed.update(node.input)
            nodes.append(node)
    graph = helper.make_graph(
        nodes[::-1],
        model.graph.name,
        inputs=[
            *map(_float_input, boundary),
            *(value for value in model.graph.input if value.name in needed),
        ],
        outputs=[helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        initializer=[weight for weight in model.graph.initializer if weight.name in needed],
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _receptive_field(part: ModelProto, source: str) -> int:
    """Return how many frames of `source`, on either side, affect one frame of the output."""
    reach = {source: (0.0, 1)}  # Each tensor has that many frames, and its own steps per frame.
    for node in part.graph.node:
        if not (inputs := [reach[name] for name in node.input if name in reach]):
            continue
        frames, steps = max(inputs)
        if node.op_type == "Conv":
            frames += (
                (int_list_attribute(node, "kernel_shape")[0] - 1)
                * int_list_attribute(node, "dilations")[0]
                / 2
                / steps
            )
        elif node.op_type == "ConvTranspose":
            stride = int_list_attribute(node, "strides")[0]
            frames += math.ceil(int_list_attribute(node, "pads")[0] / stride) / steps
            steps *= stride
        reach.update(dict.fromkeys(node.output, (frames, steps)))
    return math.ceil(reach[part.graph.output[0].name][0])
