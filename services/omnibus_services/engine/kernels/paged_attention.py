"""Attends to keys and values where they lie in the KV cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.kernels.kernel import Kernel, RandomTensors
from omnibus_services.engine.kernels.pages import Pages, example_pages
from omnibus_services.engine.layers.attention import causal_mask, grouped_attention

_MAX_COPIED_KEYS = 32_768  # The reference copies its rows' keys, so it takes only a few long rows at a time.


def paged_attention(queries: Tensor, pages: Pages, window: int | None = None) -> Tensor:
    """Attend to the keys up to each query's position, or to the last `window` of them. Padding gets zeros.

    `queries` is [rows, tokens, num_heads, head_dim], and the result is [rows, tokens, num_heads x head_dim].
    """
    table, count = pages.by_row(), max(_MAX_COPIED_KEYS // pages.capacity, 1)
    groups = (slice(first, first + count) for first in range(0, len(queries), count))
    return torch.cat(
        [
            _attend_to_copy(pages.kv, queries[rows], table[rows], pages.positions[rows], window)
            for rows in groups
        ]
    )


def _attend_to_copy(
    kv: Tensor, queries: Tensor, table: Tensor, positions: Tensor, window: int | None
) -> Tensor:
    copy = kv[table].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)
    _, _, num_kv_heads, length, _ = copy.shape
    # A mask would not hide a NaN that another sequence left in a page.
    is_unwritten = torch.arange(length, device=kv.device) > positions.amax(1, keepdim=True)
    keys, values = copy.masked_fill_(is_unwritten[:, None, :, None], 0)
    mask = causal_mask(positions.clamp(min=0), length, kv.dtype, window, queries.shape[2] // num_kv_heads)
    return grouped_attention(queries, keys, values, mask).masked_fill(positions[..., None] < 0, 0)


def _examples(random: RandomTensors) -> Iterator[tuple[Any, ...]]:
    decode, prefill = [[600], [-1], [3]], [range(120, 136), [*range(9), *[-1] * 7]]
    yield random(3, 1, 4, 128), example_pages(random, 2, 128, decode), None
    yield random(2, 16, 7, 64), example_pages(random, 1, 64, prefill), 70
    yield random(3, 1, 4, 128), example_pages(random, 2, 128, [[9], [0], [63]])._replace(table=None), None


PAGED_ATTENTION = Kernel(paged_attention, _examples)
