"""Implements streaming layers for causal codecs.

Each takes a signal, [rows, time, channels], and the slot of each row.

Convolutions run as matrix products, so their weights are packed on a CPU and a single frame is cheap.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm

from omnibus_services.engine.codec.conv_state import ConvState, prepend_state
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.layers.snake import snake_activation
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights

Layer = Callable[[Tensor, Tensor], Tensor]


def convolution(
    conv_state: ConvState,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int = 1,
    stride: int = 1,
    pad_start: Callable[[Tensor, int], Tensor] | None = None,
) -> Layer:
    """`weight` is [out, in, taps], as torch saves it. `pad_start` replaces the zeros before a stream."""
    _, channels, taps = weight.shape
    product = linear(weight.transpose(1, 2).flatten(1), bias, conv_state.placement)
    if taps == stride:
        return stateless(lambda signal: product(signal.reshape(len(signal), -1, taps * channels)))
    span = (taps - 1) * dilation + 1
    buffer = conv_state.add_buffer(span - stride, channels)
    started = conv_state.add_buffer(1, 1) if pad_start else buffer

    def run(signal: Tensor, slots: Tensor) -> Tensor:
        if pad_start:
            buffer[slots] = torch.where(started[slots] > 0, buffer[slots], pad_start(signal, buffer.shape[1]))
            started.index_fill_(0, slots, 1)
        windows = prepend_state(buffer, slots, signal).unfold(1, span, stride)[..., ::dilation]
        return product(windows.transpose(2, 3).flatten(2).contiguous())

    return run


def upsampling(conv_state: ConvState, weight: Tensor, bias: Tensor | None, stride: int) -> Layer:
    """Build a transposed convolution from [in, out, taps]. It is trimmed on the right, so it is causal."""
    by_phase = torch.unflatten(weight, 2, (-1, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
    phases, channels = (
        convolution(conv_state, by_phase, None if bias is None else bias.repeat(stride)),
        weight.shape[1],
    )
    return lambda signal, slots: phases(signal, slots).view(len(signal), -1, channels)


def depthwise(conv_state: ConvState, weight: Tensor, bias: Tensor, dilation: int = 1) -> Layer:
    """`weight` is [channels, 1, taps]."""
    first, *others = conv_state.placement.put(weight[:, 0].T).contiguous()
    offset = conv_state.placement.put(bias)
    buffer = conv_state.add_buffer(len(others) * dilation, len(weight))

    def run(signal: Tensor, slots: Tensor) -> Tensor:
        whole, length = prepend_state(buffer, slots, signal), signal.shape[1]
        total = torch.addcmul(offset, whole[:, :length], first)
        for index, tap in enumerate(others, 1):
            total.addcmul_(whole.narrow(1, index * dilation, length), tap)
        return total

    return run


def convnext(conv_state: ConvState, weights: Weights, name: str) -> Layer:
    gain, offset = map(weights.placement.put, weights.pair(f"{name}.norm"))
    up_proj = weights.linear(f"{name}.pwconv1")
    down_proj = weights.linear(f"{name}.pwconv2", scale=weights.take(f"{name}.gamma"))
    return residual(
        depthwise(conv_state, *weights.pair(f"{name}.dwconv.conv")),
        stateless(
            lambda signal: down_proj(gelu(up_proj(layer_norm(signal, gain.shape, gain, offset, 1e-6))))
        ),
    )


def stateless(run: Linear) -> Layer:
    return lambda signal, slots: run(signal)


def snake(placement: Placement, alpha: Tensor, beta: Tensor) -> Layer:
    return stateless(snake_activation(placement, alpha.flatten(), beta.flatten()))


def chain(*layers: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Run layers in turn. Each gets the arguments after the signal, such as the slots, unchanged."""

    def run(signal: Tensor, *state: Tensor) -> Tensor:
        for layer in layers:
            signal = layer(signal, *state)
        return signal

    return run


def residual(*layers: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Add a skip connection around a chain of layers."""
    branch = chain(*layers)
    return lambda signal, *state: branch(signal, *state).add_(signal)
