"""Implements `add_norm` in Triton. A program computes one token."""

import triton
import triton.language as tl
from torch import Tensor


def add_norm(
    hidden: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    hidden, width = hidden.contiguous(), len(weight)
    normed, block = hidden.new_empty(hidden.shape), triton.next_power_of_2(width)
    _add_norm[(hidden.numel() // width,)](
        hidden,
        None if residual is None else residual.contiguous(),
        weight,
        bias,
        normed,
        eps,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 16),
    )
    return normed, hidden


@triton.jit
def _add_norm(hidden, residual, weight, bias, normed, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(hidden + offsets, inside, 0.0).to(tl.float32)
    if residual is not None:
        total = (values + tl.load(residual + offsets, inside, 0.0).to(tl.float32)).to(hidden.dtype.element_ty)
        tl.debug_barrier()  # Several threads may load an element, and all must do so before it changes.
        tl.store(hidden + offsets, total, inside)
        values = total.to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 0) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    values *= tl.load(weight + columns, inside).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(normed + offsets, values, inside)
