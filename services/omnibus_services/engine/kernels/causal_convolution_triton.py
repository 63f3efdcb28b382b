"""Implements `causal_convolution` in Triton, as an implicit GEMM.

A program computes one tile of outputs. It reads each tap from the state or from the signal, where it lies.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_DEPTH = 32  # One step of the sum covers this many channels of one tap.


def causal_convolution(
    signal: Tensor, state: Tensor, slots: Tensor, weight: Tensor, bias: Tensor, dilation: int, stride: int
) -> Tensor:
    (rows, time, channels), kept, width = signal.shape, state.shape[1], len(weight)
    output = signal.new_empty(rows, time // stride, width)
    height = rows * output.shape[1]
    # Float32 takes three products on the tensor cores to keep its precision, and so needs more registers.
    tile, warps = (64, 4) if signal.dtype == torch.float32 else (128, 8)
    _causal_convolution[(triton.cdiv(height, tile) * triton.cdiv(width, tile),)](
        signal.contiguous(),
        state,
        slots,
        weight,
        bias,
        output,
        slots.stride(0),
        height,
        time,
        kept,
        weight.shape[1] // channels,
        dilation,
        stride,
        channels,
        width,
        TILE=tile,
        DEPTH=_DEPTH,
        num_warps=warps,
    )
    # Other programs read the state that one would overwrite, so it is updated after the kernel.
    state[slots] = signal[:, -kept:] if time >= kept else torch.cat([state[slots, time:], signal], 1)
    return output


@triton.jit(
    do_not_specialize=["slots", "slot_stride", "height", "time", "kept", "taps", "dilation", "stride"]
)
def _causal_convolution(
    signal,
    state,
    slots,
    weight,
    bias,
    output,
    slot_stride,
    height,
    time,
    kept,
    taps,
    dilation,
    stride,
    channels,
    width,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    across = tl.cdiv(width, TILE)
    outputs = tl.program_id(0) // across * TILE + tl.arange(0, TILE)
    columns = tl.program_id(0) % across * TILE + tl.arange(0, TILE)
    # What lies beyond the edges repeats the last output, and is not stored.
    inside, filters = tl.minimum(outputs, height - 1), tl.minimum(columns, width - 1)
    row, first = inside // (time // stride), inside % (time // stride) * stride
    in_state = tl.load(slots + row * slot_stride) * kept
    in_signal = row.to(tl.int64) * time - kept
    weights = weight + filters.to(tl.int64) * taps * channels

    total = tl.zeros((TILE, TILE), tl.float32)
    steps = tl.cdiv(channels, DEPTH)
    for step in range(taps * steps):
        tap, channel = step // steps, step % steps * DEPTH + tl.arange(0, DEPTH)
        position = first + tap * dilation
        inputs = tl.where(
            position < kept,
            state + (in_state + position) * channels,
            signal + (in_signal + position) * channels,
        )
        values = tl.load(inputs[:, None] + channel[None, :], channel[None, :] < channels, 0.0)
        factors = tl.load(
            weights[None, :] + (tap * channels + channel)[:, None], channel[:, None] < channels, 0.0
        )
        total = tl.dot(values, factors, total, input_precision="tf32x3")

    total += tl.load(bias + filters).to(tl.float32)[None, :]
    targets = output + outputs.to(tl.int64)[:, None] * width + columns[None, :]
    tl.store(targets, total, (outputs < height)[:, None] & (columns < width)[None, :])
