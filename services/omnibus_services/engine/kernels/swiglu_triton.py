"""Implements `swiglu` in Triton. A program computes one block of one token."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def swiglu(gate_and_up: Tensor) -> Tensor:
    width = gate_and_up.shape[-1] // 2
    output = gate_and_up.new_empty(*gate_and_up.shape[:-1], width)
    grid = (output.numel() // width, triton.cdiv(width, _BLOCK))
    _swiglu[grid](gate_and_up.contiguous(), output, width, _BLOCK)
    return output


@triton.jit
def _swiglu(gate_and_up, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = gate_and_up + token * 2 * WIDTH + columns
    gate = tl.load(gates, inside).to(tl.float32)
    up = tl.load(gates + WIDTH, inside).to(tl.float32)
    tl.store(output + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)
