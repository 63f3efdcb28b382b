"""Implements `paged_attention` in Triton, with an online softmax.

A program takes one row, one KV head and a tile of the queries that share it, so it reads each key once. In a
decode step that leaves too few programs for a GPU, so each row's keys are split and a second kernel merges.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnibus_services.engine.kernels.pages import Pages

_PROGRAMS = 1024  # About this many programs keep a large GPU busy.
_MIN_SPLITS, _MAX_SPLITS = 4, 16  # Even in a large batch, one long row should not be left to run alone.
_SPLIT_KEYS = 128  # A split has a multiple of this many keys, so a short row leaves most splits empty.


def paged_attention(queries: Tensor, pages: Pages, window: int | None = None) -> Tensor:
    rows, tokens, num_heads, head_dim = queries.shape
    _, _, num_kv_heads, page_size, _ = pages.kv.shape
    group, block_dim = num_heads // num_kv_heads, max(triton.next_power_of_2(head_dim), 16)
    # Products in float32 do not use tensor cores, and need more registers.
    is_wide = queries.dtype == torch.float32 or block_dim > 128
    block_queries = 16 if tokens == 1 or is_wide else min(16 * triton.next_power_of_2(group), 64)
    tiles = triton.cdiv(tokens * group, block_queries)
    output = partial = queries.new_empty(rows, tokens, num_heads * head_dim)
    splits, log_sums = 1, None
    if tokens == 1 and pages.capacity > 2 * _SPLIT_KEYS:
        wanted = max(_PROGRAMS // (rows * num_kv_heads), _MIN_SPLITS)
        splits = min(wanted, _MAX_SPLITS, triton.cdiv(pages.capacity, _SPLIT_KEYS))
        partial = queries.new_empty(rows, num_heads, splits, head_dim, dtype=torch.float32)
        log_sums = partial.new_empty(rows, num_heads, splits)
    _attend[(rows * tiles, num_kv_heads, splits)](
        queries,
        *pages,
        partial,
        log_sums,
        *queries.stride()[:3],
        0 if pages.table is None else pages.table.stride(0),
        pages.slots.stride(0),
        *pages.positions.stride(),
        tokens,
        window or pages.capacity,
        *pages.kv.stride()[:4],
        SCALE=math.log2(math.e) / math.sqrt(head_dim),
        PAGE_SIZE=page_size,
        GROUP=group,
        HEAD_DIM=head_dim,
        SPLIT_KEYS=_SPLIT_KEYS,
        BLOCK_QUERIES=block_queries,
        BLOCK_KEYS=32 if is_wide or block_queries == 64 else 64,
        BLOCK_DIM=block_dim,
        num_warps=8 if is_wide else 4,
        num_stages=2,
        maxnreg=255,  # Without a stated limit, ptxas spills a few registers to fit more programs at once.
    )
    if log_sums is not None:
        _merge[(rows * num_heads,)](partial, log_sums, output, splits, head_dim, _MAX_SPLITS, block_dim)
    return output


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
        "window",
    ]
)
def _attend(
    queries,
    kv,
    table,
    slots,
    positions,
    output,
    log_sums,
    row_stride,
    token_stride,
    head_stride,
    table_stride,
    slots_stride,
    positions_row_stride,
    positions_token_stride,
    tokens,
    window,
    PAGE_STRIDE: tl.constexpr,
    VALUES_OFFSET: tl.constexpr,
    KV_HEAD_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    tiles = tl.cdiv(tokens * GROUP, BLOCK_QUERIES)
    row, kv_head, split = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(1), tl.program_id(2)
    tile = tl.program_id(0) % tiles * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    token, head = tile // GROUP, kv_head * GROUP + tile % GROUP
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    is_query, in_head = token < tokens, dims < HEAD_DIM
    offsets = row * row_stride + token * token_stride + head * head_stride
    query = tl.load(queries + offsets[:, None] + dims, is_query[:, None] & in_head, 0.0)
    offsets = row * positions_row_stride + token * positions_token_stride
    position = tl.load(positions + offsets, is_query, -1).to(tl.int32)
    slot = tl.load(slots + row * slots_stride).to(tl.int64)

    end = tl.max(position, 0) + 1
    start = tl.maximum(tl.min(tl.where(position >= 0, position, end), 0) - window + 1, 0)
    if log_sums is not None:
        share = tl.cdiv(end - start, tl.num_programs(2) * SPLIT_KEYS) * SPLIT_KEYS
        start += split * share
        end = tl.minimum(end, start + share)

    peak = tl.full([BLOCK_QUERIES], -1e30, tl.float32)  # With -inf, a query that sees no key would get NaN.
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    attended = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    for first in range(start, end, BLOCK_KEYS):
        key = first + tl.arange(0, BLOCK_KEYS)
        page = slot
        if table is not None:
            page = tl.load(table + slot * table_stride + key // PAGE_SIZE, key < end, 0).to(tl.int64)
        places = page * PAGE_STRIDE + kv_head * KV_HEAD_STRIDE + key % PAGE_SIZE * KEY_STRIDE
        pointers, is_stored = kv + places[:, None] + dims, (key < end)[:, None] & in_head
        scores = tl.dot(query, tl.trans(tl.load(pointers, is_stored, 0.0)), input_precision="ieee") * SCALE
        distance = position[:, None] - key[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(pointers + VALUES_OFFSET, is_stored, 0.0)
        attended = tl.dot(weights.to(values.dtype), values, attended * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    index = ((row * tokens + token) * tl.num_programs(1) * GROUP + head) * tl.num_programs(2) + split
    if log_sums is not None:
        tl.store(log_sums + index, tl.where(is_empty, -float("inf"), peak + tl.log2(total)), is_query)
        is_query &= ~is_empty
    tl.store(
        output + index[:, None] * HEAD_DIM + dims, attended / total[:, None], is_query[:, None] & in_head
    )


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partial,
    log_sums,
    output,
    splits,
    HEAD_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    head = tl.program_id(0).to(tl.int64)
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_DIM)
    index = head * splits + split
    log_sum = tl.load(log_sums + index, split < splits, -float("inf"))
    is_stored = (log_sum != -float("inf"))[:, None] & (dims < HEAD_DIM)[None, :]
    parts = tl.load(partial + index[:, None] * HEAD_DIM + dims[None, :], is_stored, 0.0)
    weights = tl.exp2(log_sum - tl.maximum(tl.max(log_sum, 0), -1e30))
    total = tl.sum(weights, 0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(output + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)
