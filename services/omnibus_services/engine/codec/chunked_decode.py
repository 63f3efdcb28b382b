"""Runs a convolutional decoder on one chunk of its input, with enough context to match a whole pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass
class ChunkLayer:
    """A layer keeps the length of its input, or multiplies it by `stride`."""

    run: Callable[[Tensor], Tensor]
    # An output depends on at most this many inputs before and after its own position.
    left_context: int
    right_context: int
    stride: int = 1


def wrap_modules(*modules: nn.Module) -> ChunkLayer:
    """Work out the receptive field of some centred convolutions, of which one may be transposed."""
    run, stride, reach = nn.Sequential(*modules), 1, 0
    for module in run.modules():
        if isinstance(module, nn.Conv1d):
            reach += module.dilation[0] * (module.kernel_size[0] // 2)
        elif isinstance(module, nn.ConvTranspose1d):
            stride = module.stride[0]
            reach += module.kernel_size[0] // stride // 2
    return ChunkLayer(run, reach, reach, stride)


def input_spans(layers: Sequence[ChunkLayer], start: int, stop: int) -> list[tuple[int, int]]:
    """Return the span of each layer's input on which the outputs from `start` to `stop` depend."""
    needs = [(start, stop)]
    for layer in reversed(layers):
        first, last = needs[0]
        needs.insert(
            0,
            (
                max(first // layer.stride - layer.left_context, 0),
                -(-last // layer.stride) + layer.right_context,
            ),
        )
    return needs[:-1]


def input_context(layers: Sequence[ChunkLayer]) -> tuple[int, int]:
    """Return how many inputs before and after an input its outputs depend on."""
    left = right = 0
    for layer in reversed(layers):
        left = -(-left // layer.stride) + layer.left_context
        right = -(-right // layer.stride) + layer.right_context
    return left, right


@torch.inference_mode()
def decode_chunk(layers: Sequence[ChunkLayer], latents: Tensor, start: int, stop: int) -> Tensor:
    """Return the outputs from `start` to `stop`.

    Each layer gets only the context that the later layers need. The last layers cost the most and need
    almost none, so small chunks waste little.
    """
    hidden, offset = latents, 0
    for layer, (first, last) in zip(layers, input_spans(layers, start, stop), strict=True):
        hidden = layer.run(hidden[..., first - offset : last - offset])
        offset = first * layer.stride
    return hidden[..., start - offset : stop - offset]
