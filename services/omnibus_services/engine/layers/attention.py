"""Implements the attention backend interface, and the backends that need no KV cache."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omnibus_services.engine.kernels.pages import Pages
from omnibus_services.engine.kvcache.layout import CacheShape, ContiguousBackend, Span, by_page


class AttentionBackend(Protocol):
    """Gives one forward pass its token positions, and decides which keys its queries see."""

    positions: Tensor  # [rows, tokens]

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        """Store `new_kv`, then attend to all keys so far, or to the last `window` of them.

        `queries` is [rows, tokens, num_heads, head_dim], and `new_kv` is
        [rows, tokens, 2, num_kv_heads, head_dim]. The result is [rows, tokens, num_heads x head_dim].
        """


class PagedBackend(ABC):
    """Lets a layer's kernels write and read the backend's keys in place, instead of calling `attend`."""

    @abstractmethod
    def pages(self, layer: int, new_kv: Tensor) -> Pages:
        """Return where `new_kv` belongs, without storing it."""


class BidirectionalAttention:
    """Every token sees every other token, and nothing is stored."""

    def __init__(self, hidden: Tensor) -> None:
        self.positions = torch.arange(hidden.shape[1], device=hidden.device)[None]

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        keys, values = new_kv.permute(2, 0, 3, 1, 4)
        return grouped_attention(queries, keys, values)


class DepthCache(PagedBackend, ContiguousBackend):
    """Holds a depth transformer's keys and values while it predicts the codebooks of one frame."""

    def __init__(self, rows: Tensor, tokens: int) -> None:
        """`rows` is any tensor that has the frame's rows first, and is on its device."""
        self._all_positions = torch.arange(tokens, device=rows.device)[None]
        self._num_rows = len(rows)
        self._pool: Tensor | None = None
        self._slots: Tensor | None = None
        self._kv: dict[int, Tensor] = {}
        self._span = slice(0, 0)

    def advance(self, tokens: int) -> "DepthCache":
        self._span = slice(self._span.stop, self._span.stop + tokens)
        self.positions = self._all_positions[:, self._span]
        self.spans = [Span(row, [row], self._span.start, self._span.stop) for row in range(self._num_rows)]
        return self

    def pool(self, shape: CacheShape) -> Tensor:
        if self._pool is None:
            page = (shape.num_kv_heads, self._all_positions.shape[1] + 1, shape.head_dim)
            self._pool = by_page(torch.empty(shape.num_layers, 2, self._num_rows, *page))
        return self._pool

    def pages(self, layer: int, new_kv: Tensor) -> Pages:
        """Each row has one page."""
        if self._slots is None:
            self._slots = torch.arange(len(new_kv), device=new_kv.device)
        return Pages(self._layer(layer, new_kv), None, self._slots, self.positions.expand(len(new_kv), -1))

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        _, tokens, _, num_kv_heads, _ = new_kv.shape
        kv, length, mask = self._layer(layer, new_kv), self._span.stop, None
        kv[:, :, :, self._span] = new_kv.permute(0, 2, 3, 1, 4)
        if tokens > 1 or window:
            mask = causal_mask(self.positions, length, new_kv.dtype, window, queries.shape[2] // num_kv_heads)
        keys, values = kv[:, :, :, :length].unbind(1)
        return grouped_attention(queries, keys, values, mask)

    def _layer(self, layer: int, new_kv: Tensor) -> Tensor:
        if layer not in self._kv:
            rows, _, _, num_kv_heads, head_dim = new_kv.shape
            self._kv[layer] = new_kv.new_empty(rows, 2, num_kv_heads, self._all_positions.shape[1], head_dim)
        return self._kv[layer]


def grouped_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute grouped-query attention. `keys` and `values` are [rows, num_kv_heads, length, head_dim]."""
    grouped = group_queries(queries, keys.shape[1])
    return ungroup_output([scaled_dot_product_attention(grouped, keys, values, mask)], queries)


def group_queries(queries: Tensor, num_kv_heads: int) -> Tensor:
    """Treat the heads that share a KV head as more queries of that head, so that its keys are read once."""
    rows, _, _, head_dim = queries.shape
    return queries.transpose(1, 2).reshape(rows, num_kv_heads, -1, head_dim)


def ungroup_output(parts: list[Tensor], queries: Tensor) -> Tensor:
    rows, tokens, num_heads, head_dim = queries.shape
    joined = torch.cat(parts) if len(parts) > 1 else parts[0]
    return joined.reshape(rows, num_heads, tokens, head_dim).transpose(1, 2).reshape(rows, tokens, -1)


def causal_mask(positions: Tensor, length: int, dtype: torch.dtype, window: int | None, group: int) -> Tensor:
    """Build an additive mask, because SDPA would convert a boolean one again in every layer."""
    distance = positions.repeat(1, group)[:, None, :, None] - torch.arange(length, device=positions.device)
    return torch.where((distance >= 0) & (distance < (window or length)), 0, -torch.inf).to(dtype)
