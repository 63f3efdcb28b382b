"""Implements `rotate_and_store` in Triton. A program takes one token's queries, keys or values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnibus_services.engine.kernels.pages import Pages
from omnibus_services.engine.kernels.rotate_and_store import HeadNorms, Rotation

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def rotate_and_store(
    heads: Tensor, num_heads: int, norms: HeadNorms | None, rotation: Rotation | None, pages: Pages | None
) -> None:
    if not (norms or rotation or pages):
        return
    rows, tokens, all_heads, head_dim = heads.shape
    num_kv_heads = (all_heads - num_heads) // 2
    kv, table, slots, positions = pages or (None, None, None, None)
    if rotation:
        positions = rotation.positions.expand(rows, tokens)
    block_heads, block_pairs = map(triton.next_power_of_2, (max(num_heads, num_kv_heads), head_dim // 2))
    _rotate_and_store[(rows * tokens, 3 if pages else 2)](
        heads,
        *(norms or (None, None, 0.0)),
        rotation and rotation.frequencies,
        rotation.scale if rotation else 1.0,
        kv,
        table,
        slots,
        positions,
        *heads.stride()[:2],
        0 if table is None else table.stride(0),
        0 if slots is None else slots.stride(0),
        *((0, 0) if positions is None else positions.stride()),
        tokens,
        *((0, 0, 0, 0) if kv is None else kv.stride()[:4]),
        PAGE_SIZE=0 if kv is None else kv.shape[3],
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        JOINT_QUERY_NORM=bool(norms and norms.queries.dim() == 2),
        JOINT_KEY_NORM=bool(norms and norms.keys.dim() == 2),
        INTERLEAVED=bool(rotation and rotation.interleaved),
        WAVE_DTYPE=_DTYPES[rotation.dtype if rotation else torch.float32],
        BLOCK_HEADS=block_heads,
        BLOCK_PAIRS=block_pairs,
        num_warps=min(max(block_heads * block_pairs // 128, 1), 16),
        maxnreg=128,  # Without a stated limit, ptxas spills a few registers to fit more programs at once.
    )


@triton.jit(
    do_not_specialize=[
        "table",
        "slots",
        "positions",
        "table_stride",
        "slots_stride",
        "positions_row_stride",
        "positions_token_stride",
        "tokens",
    ]
)
def _rotate_and_store(
    heads,
    query_weight,
    key_weight,
    eps,
    frequencies,
    scale,
    kv,
    table,
    slots,
    positions,
    row_stride,
    token_stride,
    table_stride,
    slots_stride,
    positions_row_stride,
    positions_token_stride,
    tokens,
    PAGE_STRIDE: tl.constexpr,
    VALUES_OFFSET: tl.constexpr,
    KV_HEAD_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    JOINT_QUERY_NORM: tl.constexpr,
    JOINT_KEY_NORM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WAVE_DTYPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
):
    row, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    part = tl.program_id(1)  # 0 is the queries, 1 the keys and 2 the values.
    head, pair = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_PAIRS)[None, :]
    inside = (head < tl.where(part == 0, NUM_HEADS, NUM_KV_HEADS)) & (pair < HEAD_DIM // 2)
    # The two values of a pair are rotated together. The first is at `dim`, and the second is GAP further.
    GAP: tl.constexpr = 1 if INTERLEAVED else HEAD_DIM // 2
    dim = pair * 2 if INTERLEAVED else pair
    first_head = tl.where(part == 0, 0, NUM_HEADS + (part - 1) * NUM_KV_HEADS)
    pointers = heads + row * row_stride + token * token_stride + (first_head + head) * HEAD_DIM + dim
    first = tl.load(pointers, inside, 0.0).to(tl.float32)
    second = tl.load(pointers + GAP, inside, 0.0).to(tl.float32)
    if positions is not None:
        position = tl.load(positions + row * positions_row_stride + token * positions_token_stride)

    if query_weight is not None:
        if part == 0:
            first, second = _normalise(
                first,
                second,
                query_weight + dim,
                head,
                inside,
                eps,
                NUM_HEADS,
                HEAD_DIM,
                GAP,
                JOINT_QUERY_NORM,
            )
        elif part == 1:
            first, second = _normalise(
                first,
                second,
                key_weight + dim,
                head,
                inside,
                eps,
                NUM_KV_HEADS,
                HEAD_DIM,
                GAP,
                JOINT_KEY_NORM,
            )
    if part < 2:
        if frequencies is not None:
            angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < HEAD_DIM // 2, 0.0)
            cos = (tl.cos(angle) * scale).to(WAVE_DTYPE).to(tl.float32)
            sin = (tl.sin(angle) * scale).to(WAVE_DTYPE).to(tl.float32)
            first, second = first * cos - second * sin, second * cos + first * sin
        tl.debug_barrier()  # Several threads may load an element, and all must do so before it changes.
        tl.store(pointers, first, inside)
        tl.store(pointers + GAP, second, inside)

    if kv is not None:  # noqa: SIM102 (this condition is decided at compile time, and the next is not)
        if (part > 0) & (position >= 0):
            page = tl.load(slots + row * slots_stride).to(tl.int64)
            if table is not None:
                page = tl.load(table + page * table_stride + position // PAGE_SIZE).to(tl.int64)
            place = page * PAGE_STRIDE + (part - 1) * VALUES_OFFSET + position % PAGE_SIZE * KEY_STRIDE
            targets = kv + place + head * KV_HEAD_STRIDE + dim
            tl.store(targets, first, inside)
            tl.store(targets + GAP, second, inside)


@triton.jit
def _normalise(
    first,
    second,
    weight,
    head,
    inside,
    eps,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GAP: tl.constexpr,
    JOINT: tl.constexpr,
):
    mean_square = tl.sum(first * first + second * second, 1, keep_dims=True) / HEAD_DIM
    if JOINT:
        mean_square = tl.sum(mean_square, 0, keep_dims=True) / HEADS
    factor = tl.rsqrt(mean_square + eps)
    weights = weight + head * (HEAD_DIM if JOINT else 0)
    return (
        first * factor * tl.load(weights, inside, 0.0).to(tl.float32),
        second * factor * tl.load(weights + GAP, inside, 0.0).to(tl.float32),
    )
