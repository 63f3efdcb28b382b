"""Implements streaming layers for causal codecs.

Each takes a signal, [rows, time, channels], and the slot of each row.

On a CPU, a convolution is a matrix product with packed weights, so a single frame is cheap. On a GPU, a
kernel reads its inputs in place.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from omnibus_services.engine.codec.conv_state import ConvState, prepend_state
from omnibus_services.engine.kernels.causal_convolution import CAUSAL_CONVOLUTION, unfold_windows
from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.layers.snake import snake_activation
from omnibus_services.engine.layers.vocos import convnext_mlp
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
    placement, (_, channels, taps) = conv_state.placement, weight.shape
    matrix = weight.transpose(1, 2).flatten(1)
    if taps == stride:
        product = linear(matrix, bias, placement)
        return stateless(lambda signal: product(signal.reshape(len(signal), -1, taps * channels)))
    buffer = conv_state.add_buffer((taps - 1) * dilation + 1 - stride, channels)
    convolve = _convolve(placement, buffer, matrix, bias, dilation, stride)
    if not pad_start:
        return convolve
    started = conv_state.add_buffer(1, 1)

    def run(signal: Tensor, slots: Tensor) -> Tensor:
        buffer[slots] = torch.where(started[slots] > 0, buffer[slots], pad_start(signal, buffer.shape[1]))
        started.index_fill_(0, slots, 1)
        return convolve(signal, slots)

    return run


def _convolve(
    placement: Placement, buffer: Tensor, matrix: Tensor, bias: Tensor | None, dilation: int, stride: int
) -> Layer:
    if placement.packed:
        product = linear(matrix, bias, placement)
        return lambda signal, slots: product(unfold_windows(signal, buffer, slots, dilation, stride))
    run, weight = CAUSAL_CONVOLUTION.choose(placement), placement.put(matrix).contiguous()
    offset = weight.new_zeros(len(weight)) if bias is None else placement.put(bias).contiguous()
    return lambda signal, slots: run(signal, buffer, slots, weight, offset, dilation, stride)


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
    return residual(
        depthwise(conv_state, *weights.pair(f"{name}.dwconv.conv")), stateless(convnext_mlp(weights, name))
    )


def stateless(run: Linear) -> Layer:
    return lambda signal, slots: run(signal)


def snake(placement: Placement, alpha: Tensor, beta: Tensor) -> Layer:
    return stateless(snake_activation(placement, alpha.flatten(), beta.flatten()))


def load_snake(weights: Weights, name: str) -> Layer:
    """Load DAC's form of Snake, which has `alpha` alone."""
    alpha = weights.take(f"{name}.alpha").float()
    return snake(weights.placement, alpha, alpha)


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
