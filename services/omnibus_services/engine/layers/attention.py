"""Attention for the stacks that keep nothing in the cache of sequences: heads, encoders and codecs."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Whole:
    """Every token sees every other, and nothing is kept."""

    def __init__(self, hidden: Tensor) -> None:
        self.positions = torch.arange(hidden.shape[1], device=hidden.device)[None]

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        keys, values = new.permute(2, 0, 3, 1, 4)
        return attended(queries, keys, values)


class Scratch:
    """A few tokens, one pass after another, that are forgotten at the end of the step."""

    def __init__(self, device: torch.device, tokens: int) -> None:
        self._all_positions = torch.arange(tokens, device=device)[None]
        self._kept: dict[int, Tensor] = {}
        self._span = slice(0, 0)

    def next(self, tokens: int) -> "Scratch":
        self._span = slice(self._span.stop, self._span.stop + tokens)
        self.positions = self._all_positions[:, self._span]
        return self

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        rows, tokens, _, heads, size = new.shape
        if layer not in self._kept:
            self._kept[layer] = new.new_empty(2, rows, heads, self._all_positions.shape[1], size)
        self._kept[layer][:, :, :, self._span] = new.permute(2, 0, 3, 1, 4)
        length, mask = self._span.stop, None
        if tokens > 1:
            mask = causal_mask(self.positions, length, new.dtype, window, queries.shape[2] // heads)
        keys, values = self._kept[layer][:, :, :, :length]
        return attended(queries, keys, values, mask)


class Batch(Protocol):
    """Where the tokens of a pass stand, and what they attend to."""

    positions: Tensor  # [rows, tokens]

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        """Keep `new`, the keys and values of these tokens, and attend to all so far, or to the last `window`.

        `queries` is [rows, tokens, heads, size], and `new` is [rows, tokens, 2, shared heads, size].
        The result is [rows, tokens, heads x size].
        """


def attended(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """`keys` and `values` are [rows, shared heads, length, size]."""
    grouped = group_queries(queries, keys.shape[1])
    return ungroup_output([scaled_dot_product_attention(grouped, keys, values, mask)], queries)


def group_queries(queries: Tensor, shared_heads: int) -> Tensor:
    """The heads that share keys become more queries of one head, so that the keys are read once."""
    rows, _, _, size = queries.shape
    return queries.transpose(1, 2).reshape(rows, shared_heads, -1, size)


def ungroup_output(parts: list[Tensor], queries: Tensor) -> Tensor:
    rows, tokens, heads, size = queries.shape
    joined = torch.cat(parts) if len(parts) > 1 else parts[0]
    return joined.reshape(rows, heads, tokens, size).transpose(1, 2).reshape(rows, tokens, -1)


def causal_mask(positions: Tensor, length: int, dtype: torch.dtype, window: int | None, group: int) -> Tensor:
    """To add to the scores. Attention would make this of a mask of booleans again in every layer."""
    ago = positions.repeat(1, group)[:, None, :, None] - torch.arange(length, device=positions.device)
    return torch.where((ago >= 0) & (ago < (window or length)), 0, -torch.inf).to(dtype)
