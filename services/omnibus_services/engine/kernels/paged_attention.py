"""Attends to keys and values where they lie in the KV cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omnibus_services.engine.kernels.kernel import Kernel, RandomTensors
from omnibus_services.engine.kernels.pages import Pages, example_pages


def paged_attention(queries: Tensor, pages: Pages, window: int | None = None) -> Tensor:
    """Attend to the keys up to each query's position, or to the last `window` of them. Padding gets zeros.

    `queries` is [rows, tokens, num_heads, head_dim], and the result is [rows, tokens, num_heads x head_dim].
    """
    keys_and_values = pages.kv[pages.by_row()].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)
    distance = pages.positions[:, None, :, None] - torch.arange(pages.capacity, device=queries.device)
    visible = (distance >= 0) & (distance < (window or pages.capacity))
    # A mask would not hide a NaN that another sequence left in a page.
    keys, values = keys_and_values.masked_fill_(~visible.any(2)[..., None], 0)
    is_padding = pages.positions[..., None] < 0
    attended = scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, visible | is_padding[:, None], enable_gqa=True
    )
    return attended.transpose(1, 2).flatten(2).masked_fill(is_padding, 0)


def _examples(random: RandomTensors) -> Iterator[tuple[Any, ...]]:
    decode, prefill = [[600], [-1], [3]], [range(120, 136), [*range(9), *[-1] * 7]]
    yield random(3, 1, 4, 128), example_pages(random, 2, 128, decode), None
    yield random(2, 16, 7, 64), example_pages(random, 1, 64, prefill), 70
    yield random(3, 1, 4, 128), example_pages(random, 2, 128, [[9], [0], [63]])._replace(table=None), None


PAGED_ATTENTION = Kernel(paged_attention, _examples)
