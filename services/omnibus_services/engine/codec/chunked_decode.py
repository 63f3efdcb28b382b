"""Runs a convolutional decoder on a window of its input, with the result that the whole would give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass
class Layer:
    """It keeps its input's length, or multiplies it by `stride`."""

    run: Callable[[Tensor], Tensor]
    behind: int  # inputs before its own that an output depends on, at most
    ahead: int
    stride: int = 1


def layer_of(*modules: nn.Module) -> Layer:
    """For centred convolutions, of which one may be transposed."""
    run, stride, reach = nn.Sequential(*modules), 1, 0
    for module in run.modules():
        if isinstance(module, nn.Conv1d):
            reach += module.dilation[0] * (module.kernel_size[0] // 2)
        elif isinstance(module, nn.ConvTranspose1d):
            stride = module.stride[0]
            reach += module.kernel_size[0] // stride // 2
    return Layer(run, reach, reach, stride)


def needed(layers: Sequence[Layer], start: int, stop: int) -> list[tuple[int, int]]:
    """The span of each layer's input that the outputs from `start` to `stop` depend on."""
    needs = [(start, stop)]
    for layer in reversed(layers):
        first, last = needs[0]
        needs.insert(
            0, (max(first // layer.stride - layer.behind, 0), -(-last // layer.stride) + layer.ahead)
        )
    return needs[:-1]


@torch.inference_mode()
def decode_window(layers: Sequence[Layer], latents: Tensor, start: int, stop: int) -> Tensor:
    """The outputs from `start` to `stop`.

    Each layer gets only the context that the layers after it need. The late ones, which cost the
    most, need next to none, so small windows waste little.
    """
    hidden, offset = latents, 0
    for layer, (first, last) in zip(layers, needed(layers, start, stop), strict=True):
        hidden = layer.run(hidden[..., first - offset : last - offset])
        offset = first * layer.stride
    return hidden[..., start - offset : stop - offset]
