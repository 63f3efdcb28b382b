"""Runs a convolutional decoder on a window of its input, with the result that the whole would give."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Layer:
    """Modules that keep the length, or of which one transposed convolution multiplies it."""

    def __init__(self, *modules: nn.Module) -> None:
        self.run = nn.Sequential(*modules)
        self.stride = 1
        self.reach = 0  # inputs to each side that an output depends on, at most
        for module in self.run.modules():
            if isinstance(module, nn.Conv1d):
                self.reach += module.dilation[0] * (module.kernel_size[0] // 2)
            elif isinstance(module, nn.ConvTranspose1d):
                self.stride = module.stride[0]
                self.reach += module.kernel_size[0] // self.stride // 2


@torch.inference_mode()
def decode_window(layers: Sequence[Layer], latents: Tensor, start: int, stop: int) -> Tensor:
    """The outputs from `start` to `stop`.

    Each layer gets only the context that the layers after it need. The late ones, which cost the
    most, need next to none, so small windows waste little.
    """
    needs = [(start, stop)]
    for layer in reversed(layers):
        first, last = needs[0]
        needs.insert(0, (max(first // layer.stride - layer.reach, 0), -(-last // layer.stride) + layer.reach))
    hidden, offset = latents, 0
    for layer, (first, last) in zip(layers, needs, strict=False):
        hidden = layer.run(hidden[..., first - offset : last - offset])
        offset = first * layer.stride
    return hidden[..., start - offset : stop - offset]
