"""Convolves the next part of each stream, and keeps its last inputs for the part after."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from omnibus_services.engine.kernels.kernel import Kernel, RandomTensors


def causal_convolution(
    signal: Tensor, state: Tensor, slots: Tensor, weight: Tensor, bias: Tensor, dilation: int, stride: int
) -> Tensor:
    """Map [rows, time, channels] to [rows, time / stride, out]. `weight` is [out, taps x channels].

    `state` is [slots, span - stride, channels], where a window spans (taps - 1) x dilation + 1 inputs.
    """
    return linear(unfold_windows(signal, state, slots, dilation, stride), weight, bias)


def unfold_windows(signal: Tensor, state: Tensor, slots: Tensor, dilation: int, stride: int) -> Tensor:
    """Return the inputs of each output, [rows, time / stride, taps x channels], and update `state`."""
    whole = torch.cat([state[slots], signal], 1)
    state[slots] = whole[:, signal.shape[1] :]
    windows = whole.unfold(1, state.shape[1] + stride, stride)[..., ::dilation]
    return windows.transpose(2, 3).flatten(2).contiguous()


def _examples(random: RandomTensors) -> Iterator[tuple[Any, ...]]:
    # The slots are a strided view, as they are in a pass's packed inputs.
    slots = torch.tensor([[3, 1], [0, 1], [2, 1]], device=random.device)[:, 0]
    for time, channels, out, taps, dilation, stride in (
        (50, 96, 96, 7, 3, 1),
        (4, 48, 144, 7, 9, 1),  # The signal is shorter than the state.
        (20, 1, 24, 4, 1, 2),
        (9, 32, 1, 2, 1, 1),
    ):
        state = random(5, (taps - 1) * dilation + 1 - stride, channels)
        weight = random(out, taps * channels) / (taps * channels) ** 0.5
        yield random(3, time, channels), state, slots, weight, random(out), dilation, stride


CAUSAL_CONVOLUTION = Kernel(causal_convolution, _examples)
