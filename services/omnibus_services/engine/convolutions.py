"""The layers of causal codecs, for many streams at once. Each maps [rows, time, channels] and the slots.

Convolutions are matrix products here, so they have packed weights on a CPU, and one frame is cheap.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm

from omnibus_services.engine.codec.conv_state import History, continued
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights

Layer = Callable[[Tensor, Tensor], Tensor]


def convolution(
    history: History,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int = 1,
    stride: int = 1,
    opening: Callable[[Tensor, int], Tensor] | None = None,
) -> Layer:
    """`weight` is [out, in, taps], as torch saves it. `opening` pads a stream's start, if zeros do not."""
    _, channels, taps = weight.shape
    product = linear(weight.transpose(1, 2).flatten(1), bias, history.placement)
    if taps == stride:
        return stateless(lambda signal: product(signal.reshape(len(signal), -1, taps * channels)))
    span = (taps - 1) * dilation + 1
    tail = history.tail(span - stride, channels)
    begun = history.tail(1, 1) if opening else tail

    def run(signal: Tensor, slots: Tensor) -> Tensor:
        if opening:
            tail[slots] = torch.where(begun[slots] > 0, tail[slots], opening(signal, tail.shape[1]))
            begun.index_fill_(0, slots, 1)
        windows = continued(tail, slots, signal).unfold(1, span, stride)[..., ::dilation]
        return product(windows.transpose(2, 3).flatten(2).contiguous())

    return run


def upsampling(history: History, weight: Tensor, bias: Tensor | None, stride: int) -> Layer:
    """A transposed convolution, [in, out, taps], trimmed on the right: each input makes `stride` outputs."""
    by_phase = torch.unflatten(weight, 2, (-1, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
    phases, channels = (
        convolution(history, by_phase, None if bias is None else bias.repeat(stride)),
        weight.shape[1],
    )
    return lambda signal, slots: phases(signal, slots).view(len(signal), -1, channels)


def depthwise(history: History, weight: Tensor, bias: Tensor, dilation: int = 1) -> Layer:
    """`weight` is [channels, 1, taps]."""
    first, *others = history.placement.put(weight[:, 0].T).contiguous()
    offset, tail = history.placement.put(bias), history.tail(len(others) * dilation, len(weight))

    def run(signal: Tensor, slots: Tensor) -> Tensor:
        whole, length = continued(tail, slots, signal), signal.shape[1]
        total = torch.addcmul(offset, whole[:, :length], first)
        for index, tap in enumerate(others, 1):
            total.addcmul_(whole.narrow(1, index * dilation, length), tap)
        return total

    return run


def convnext(history: History, weights: Weights, name: str) -> Layer:
    gain, offset = map(weights.placement.put, weights.pair(f"{name}.norm"))
    widen = weights.linear(f"{name}.pwconv1")
    narrow = weights.linear(f"{name}.pwconv2", scale=weights.take(f"{name}.gamma"))
    return residual(
        depthwise(history, *weights.pair(f"{name}.dwconv.conv")),
        stateless(lambda signal: narrow(gelu(widen(layer_norm(signal, gain.shape, gain, offset, 1e-6))))),
    )


def stateless(run: Linear) -> Layer:
    return lambda signal, slots: run(signal)


def snake(placement: Placement, frequency: Tensor, divisor: Tensor) -> Layer:
    frequency, gain = placement.put(frequency.flatten()), placement.put(1 / (divisor.flatten() + 1e-9))
    return lambda signal, slots: torch.addcmul(signal, (signal * frequency).sin_().square_(), gain)


def chain(*layers: Layer) -> Layer:
    def run(signal: Tensor, slots: Tensor) -> Tensor:
        for layer in layers:
            signal = layer(signal, slots)
        return signal

    return run


def residual(*layers: Layer) -> Layer:
    branch = chain(*layers)
    return lambda signal, slots: branch(signal, slots).add_(signal)
