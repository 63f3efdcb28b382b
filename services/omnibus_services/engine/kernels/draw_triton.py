"""Implements `draw` in Triton. A program takes one row, and finds its cutoffs by bisection, with no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnibus_services.engine.kernels.draw import MIN_TEMPERATURE

_MAX_BLOCK = 4096


def draw(logits: Tensor, params: Tensor, uniform: Tensor, can_sync: bool = False) -> Tensor:
    rows, vocab_size = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.long)
    block = min(max(triton.next_power_of_2(vocab_size), 32), _MAX_BLOCK)
    _draw[(rows,)](
        logits.contiguous(),
        params,
        uniform,
        tokens,
        *params.stride(),
        uniform.stride(0),
        MIN_TEMPERATURE,
        VOCAB=vocab_size,
        BLOCK=block,
        num_warps=max(block // 256, 1),
        maxnreg=128,  # Without a stated limit, ptxas spills a few registers to fit more programs at once.
    )
    return tokens


# Triton's launcher fails on a parameter that is named `params`.
@triton.jit(do_not_specialize=["settings", "uniform", "row_stride", "column_stride", "uniform_stride"])
def _draw(
    logits,
    settings,
    uniform,
    tokens,
    row_stride,
    column_stride,
    uniform_stride,
    min_temperature,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    settings += row * row_stride
    temperature, top_k = tl.load(settings), tl.load(settings + column_stride)
    top_p, min_p = tl.load(settings + 2 * column_stride), tl.load(settings + 3 * column_stride)
    best, token = _argmax(logits, VOCAB, BLOCK)
    if temperature >= min_temperature:
        cutoff = tl.zeros([], tl.float32)
        has_top_k = (top_k > 0) & (top_k < VOCAB)
        if has_top_k:
            cutoff = _bisect(logits, best, temperature, cutoff, top_k, True, VOCAB, BLOCK)
        if top_p < 1:
            mass, count = _kept(logits, best, temperature, cutoff, VOCAB, BLOCK)
            if has_top_k:  # Of the tokens that tie for the last place, only those within k count.
                mass -= (count - top_k) * cutoff
            cutoff = _bisect(logits, best, temperature, cutoff, top_p * mass, False, VOCAB, BLOCK)
        cutoff = tl.maximum(cutoff, min_p)
        mass, count = _kept(logits, best, temperature, cutoff, VOCAB, BLOCK)
        target = tl.load(uniform + row * uniform_stride).to(tl.float32) * mass
        token = _search(logits, best, temperature, cutoff, target, VOCAB, BLOCK)
    tl.store(tokens + row, token)


@triton.jit
def _argmax(logits, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Return the largest logit and its first index, which is in range even if all are NaN."""
    peaks, places = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values = tl.load(logits + index, index < VOCAB, -float("inf")).to(tl.float32)
        peaks, places = tl.where(values > peaks, values, peaks), tl.where(values > peaks, index, places)
    best = tl.max(peaks, 0)
    return best, tl.min(tl.where(peaks == best, places, VOCAB - 1), 0)


@triton.jit
def _probabilities(logits, index, best, temperature, cutoff, VOCAB: tl.constexpr):
    """Return probabilities relative to the best token's, with 0 for NaN and for those under `cutoff`."""
    values = tl.load(logits + index, index < VOCAB, -float("inf")).to(tl.float32)
    probs = tl.exp((values - best) / temperature)
    return tl.where(probs >= cutoff, probs, 0.0)


@triton.jit
def _kept(logits, best, temperature, cutoff, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Return the sum and the number of the probabilities that reach `cutoff`."""
    mass, count = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        probs = _probabilities(logits, start + tl.arange(0, BLOCK), best, temperature, cutoff, VOCAB)
        mass, count = mass + probs, count + tl.where(probs > 0, 1.0, 0.0)
    return tl.sum(mass, 0), tl.sum(count, 0)


@triton.jit
def _bisect(
    logits,
    best,
    temperature,
    cutoff,
    target,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Return the highest cutoff, from `cutoff` up, that keeps a count or a sum of at least `target`.

    Positive floats are ordered as their bits are, so this takes at most 30 rounds. Each bound moves on to the
    nearest probability that occurs, which makes it about ten.
    """
    low, high = cutoff.to(tl.int32, bitcast=True), tl.full([], 1.0, tl.float32).to(tl.int32, bitcast=True)
    while low < high:
        middle = high - (high - low) // 2
        amount = tl.zeros([BLOCK], tl.float32)
        above, below = tl.zeros([BLOCK], tl.int32) + high, tl.zeros([BLOCK], tl.int32) + low
        for start in range(0, VOCAB, BLOCK):
            probs = _probabilities(logits, start + tl.arange(0, BLOCK), best, temperature, cutoff, VOCAB)
            bits = probs.to(tl.int32, bitcast=True)
            amount += tl.where(bits >= middle, 1.0 if BY_COUNT else probs, 0.0)
            above = tl.minimum(above, tl.where(bits >= middle, bits, high))
            below = tl.maximum(below, tl.where(bits >= middle, low, bits))
        if tl.sum(amount, 0) >= target:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _search(logits, best, temperature, cutoff, target, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Return the first kept token whose cumulative probability passes `target`, or else the last one."""
    passed, last = tl.full([BLOCK], VOCAB, tl.int32), tl.zeros([BLOCK], tl.int32)
    earlier = tl.zeros([], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        index = start + tl.arange(0, BLOCK)
        probs = _probabilities(logits, index, best, temperature, cutoff, VOCAB)
        has_passed = (probs > 0) & (earlier + tl.cumsum(probs, 0) > target)
        passed, last = (
            tl.minimum(passed, tl.where(has_passed, index, VOCAB)),
            tl.where(probs > 0, index, last),
        )
        earlier += tl.sum(probs, 0)
    return tl.minimum(tl.min(passed, 0), tl.max(last, 0))
