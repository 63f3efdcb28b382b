"""Implements `penalise` in Triton. A program takes one block of one row, and reads only the state it uses."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnibus_services.engine.kernels.penalise import TokenState

_BLOCK = 1024


def penalise(
    logits: Tensor, slots: Tensor, penalties: Tensor, state: TokenState, can_sync: bool = False
) -> Tensor:
    rows, vocab_size = logits.shape
    output = logits.new_empty(logits.shape, dtype=torch.float32)
    _penalise[(rows, triton.cdiv(vocab_size, _BLOCK))](
        logits.contiguous(),
        slots,
        penalties,
        *state,
        output,
        slots.stride(0),
        *penalties.stride(),
        vocab_size,
        _BLOCK,
    )
    return output


@triton.jit(do_not_specialize=["slots", "penalties", "slots_stride", "row_stride", "column_stride"])
def _penalise(
    logits,
    slots,
    penalties,
    output_counts,
    in_prompt,
    bias,
    banned,
    has_bias_or_mask,
    output,
    slots_stride,
    row_stride,
    column_stride,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, inside = tl.load(slots + row * slots_stride).to(tl.int64), token < VOCAB
    penalties += row * row_stride
    frequency, presence = tl.load(penalties), tl.load(penalties + column_stride)
    repetition = tl.load(penalties + 2 * column_stride)
    values, in_state = tl.load(logits + row * VOCAB + token, inside).to(tl.float32), slot * VOCAB + token
    if (frequency != 0) | (presence != 0) | (repetition != 1):
        counts = tl.load(output_counts + in_state, inside)
        penalised = tl.where(values > 0, values / repetition, values * repetition)
        values = tl.where((counts > 0) | tl.load(in_prompt + in_state, inside), penalised, values)
        values = values - frequency * counts - tl.where(counts > 0, presence, 0.0)
    if tl.load(has_bias_or_mask + slot):
        values += tl.load(bias + in_state, inside)
        values = tl.where(tl.load(banned + in_state, inside), -float("inf"), values)
    tl.store(output + row * VOCAB + token, values, inside)
