"""Splits a Piper graph into its text encoder and a chain of blocks, and rewrites them to run faster.

The encoder needs a whole sentence. The rest is convolutions over time, so it gives the same samples on a
window, given enough context on each side. Short blocks need little context: they are the flow's couplings,
the waveform decoder's first upsampling, and the rest of it. Tensor names differ between exports, so the split
points are found from the graph's structure.
"""

import math
from itertools import pairwise
from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto, helper

from omnibus_services.tts.graphs.convolutions import use_direct_kernels
from omnibus_services.tts.graphs.graph import Graph, attribute
from omnibus_services.tts.piper.layout import (
    DURATION_NOISE,
    ENCODER_FILE,
    LATENT_NOISE,
    LAYOUT_FILE,
    ZEROS_FILE,
    Block,
    Layout,
)
from omnibus_services.tts.piper.rewrites import simplify

# The arena of scratch memory is filled and shrunk by running this.
_ZEROS = """
<ir_version: 8, opset_import: ["": 15]>
zeros (int64[1] count) => (float[N] filled) { filled = ConstantOfShape(count) }
"""


def take_noise_as_input(model: ModelProto) -> None:
    """Turn the graph's two random nodes into inputs, so that a seed can control them."""
    random_nodes = [node for node in model.graph.node if node.op_type == "RandomNormalLike"]
    if len(random_nodes) != 2:
        raise ValueError(f"it draws noise {len(random_nodes)} times, where a Piper voice does twice")
    for node, name in zip(random_nodes, (DURATION_NOISE, LATENT_NOISE), strict=True):
        node.CopyFrom(helper.make_node("Identity", [name], node.output))
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, None]))


def split_graph(source: Path, folder: Path) -> None:
    """Write the parts and their layout into `folder`."""
    model = onnx.load(source)
    take_noise_as_input(model)
    graph = simplify(Graph.of(model))
    from_text = graph.downstream(["input", "input_lengths", DURATION_NOISE])
    from_noise = graph.downstream([LATENT_NOISE])
    noisy = [node for node in graph.nodes if node.output[0] in from_noise]

    # The decoder starts at the last convolution before the first upsampling.
    upsamplings = [node for node in noisy if node.op_type == "ConvTranspose"]
    if len(upsamplings) < 2:
        raise ValueError("it has no waveform decoder")
    first_conv = [node for node in noisy[: noisy.index(upsamplings[0])] if node.op_type == "Conv"][-1]
    latent, features = first_conv.input[0], upsamplings[1].input[0]
    prior = sorted({name for node in noisy for name in node.input if name in from_text} - from_noise)

    # The durations are the first thing that is rounded up, to whole frames.
    from_duration_noise = graph.downstream([DURATION_NOISE])
    rounded = [
        node for node in graph.nodes if node.op_type == "Ceil" and node.output[0] in from_duration_noise
    ]
    if not rounded:
        raise ValueError("it has no durations of phonemes")

    # A coupling ends by joining its two halves. The last one's output is the latent.
    joins = [node for node in noisy[: noisy.index(first_conv)] if node.op_type == "Concat"]
    couplings = [node.output[0] for node in joins if attribute(node, "axis") == 1][:-1]
    strides = [attribute(node, "strides")[0] for node in upsamplings]
    channels = graph.weights[first_conv.input[1]].shape[1]
    cuts = [  # Each is a tensor, its steps per frame and its channels.
        *((name, 1, channels) for name in (LATENT_NOISE, *couplings, latent)),
        (features, strides[0], len(graph.weights[upsamplings[1].input[1]])),
        (graph.outputs[0], math.prod(strides), 1),
    ]
    parts, blocks = {ENCODER_FILE: graph.part([], [rounded[0].output[0], *prior])}, list[Block]()
    for (start, input_steps, _), (end, steps, channels) in pairwise(cuts):
        part = graph.part(prior if start == LATENT_NOISE else [*prior, start], [end])
        parts[file := f"block{len(blocks)}.onnx"] = part
        context = _receptive_field(part, start)
        blocks.append(
            Block(
                file=file,
                context=context,
                input_steps=input_steps,
                output_steps=steps,
                output_channels=channels,
            )
        )
    for file, part in parts.items():
        (folder / file).write_bytes(use_direct_kernels(part).serialize())
    onnx.save(onnx.parser.parse_model(_ZEROS), folder / ZEROS_FILE)
    (folder / LAYOUT_FILE).write_text(Layout(blocks=blocks).model_dump_json())


def _receptive_field(part: Graph, source: str) -> int:
    """Return how many steps of `source`, on either side, affect one step of the output."""
    reach = {source: (0.0, 1)}  # Each tensor has that reach, and its own steps for each of the source's.
    for node in part.nodes:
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
    return math.ceil(reach[part.outputs[0]][0])
