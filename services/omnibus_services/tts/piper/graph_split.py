"""Cuts a Piper graph into three: text encoder, flow and waveform decoder.

The encoder needs a whole sentence. The other two are convolutions over time, so they can run on
a window of it, with enough context on each side, and give the same samples. Tensor names differ
between exports, so the cuts are found from the graph's shape.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

DURATION_NOISE = "duration_noise"
LATENT_NOISE = "latent_noise"


@dataclass(frozen=True)
class Cuts:
    encoder: ModelProto  # phoneme ids to the prior: tensors of [1, channels, frames]
    flow: ModelProto  # the prior and noise to the latent
    decoder: ModelProto  # the latent to samples
    latent: str
    latent_channels: int
    flow_context: int  # in frames, on each side
    decoder_context: int
    samples_per_frame: int


def attribute(node: NodeProto, name: str) -> list[int]:
    return next((list(found.ints) for found in node.attribute if found.name == name), [])


def take_noise_as_input(model: ModelProto) -> None:
    """The graph draws its own noise, in two places. A seed needs that noise as inputs."""
    draws = [node for node in model.graph.node if node.op_type == "RandomNormalLike"]
    if len(draws) != 2:
        raise ValueError(f"it draws noise {len(draws)} times, where a Piper voice does twice")
    for node, name in zip(draws, (DURATION_NOISE, LATENT_NOISE), strict=True):
        node.CopyFrom(helper.make_node("Identity", [name], node.output))
        model.graph.input.append(_sequence(name))


def cut(model: ModelProto) -> Cuts:
    take_noise_as_input(model)
    nodes = list(model.graph.node)  # in topological order, as ONNX requires
    from_text = _downstream(nodes, ["input", "input_lengths", DURATION_NOISE])
    from_noise = _downstream(nodes, [LATENT_NOISE])
    noisy = [node for node in nodes if node.output[0] in from_noise]

    # The decoder opens with the last convolution before the first upsampling.
    upsamplings = [node for node in noisy if node.op_type == "ConvTranspose"]
    if not upsamplings:
        raise ValueError("it has no waveform decoder")
    opening = [node for node in noisy[: noisy.index(upsamplings[0])] if node.op_type == "Conv"][-1]
    latent = opening.input[0]
    prior = sorted({name for node in noisy for name in node.input if name in from_text} - from_noise)

    flow = _subgraph(model, prior, [latent])
    decoder = _subgraph(model, [latent], [model.graph.output[0].name])
    return Cuts(
        encoder=_subgraph(model, [], prior),
        flow=flow,
        decoder=decoder,
        latent=latent,
        latent_channels=next(w.dims[1] for w in model.graph.initializer if w.name == opening.input[1]),
        flow_context=_context(flow, LATENT_NOISE),
        decoder_context=_context(decoder, latent),
        samples_per_frame=math.prod(attribute(node, "strides")[0] for node in upsamplings),
    )


def _sequence(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, None])


def _downstream(nodes: Iterable[NodeProto], sources: Iterable[str]) -> set[str]:
    reached = set(sources)
    for node in nodes:
        if reached.intersection(node.input):
            reached.update(node.output)
    return reached


def _subgraph(model: ModelProto, cut_at: Sequence[str], outputs: Sequence[str]) -> ModelProto:
    """What computes `outputs` from `cut_at`, and from those of the graph's own inputs that it needs."""
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output).difference(cut_at):
            needed.update(node.input)
            nodes.append(node)
    graph = helper.make_graph(
        nodes[::-1],
        model.graph.name,
        inputs=[*map(_sequence, cut_at), *(value for value in model.graph.input if value.name in needed)],
        outputs=[helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        initializer=[weight for weight in model.graph.initializer if weight.name in needed],
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _context(part: ModelProto, source: str) -> int:
    """How many frames of `source`, to either side, reach one frame of the output."""
    reach = {source: (0.0, 1)}  # for each tensor: that many frames, and its own steps a frame
    for node in part.graph.node:
        if not (inputs := [reach[name] for name in node.input if name in reach]):
            continue
        frames, steps = max(inputs)
        if node.op_type == "Conv":
            frames += (attribute(node, "kernel_shape")[0] - 1) * attribute(node, "dilations")[0] / 2 / steps
        elif node.op_type == "ConvTranspose":
            stride = attribute(node, "strides")[0]
            frames += math.ceil(attribute(node, "pads")[0] / stride) / steps
            steps *= stride
        reach.update(dict.fromkeys(node.output, (frames, steps)))
    return math.ceil(reach[part.graph.output[0].name][0])
