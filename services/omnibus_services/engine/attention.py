"""Attention for the stacks that keep nothing in the cache of sequences: heads, encoders and codecs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnibus_services.engine.cache import attended, causal_mask
from omnibus_services.engine.history import continued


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


class Sliding:
    """Streams of any length, of which each layer keeps the last keys and values in a tail of `History`."""

    def __init__(self, tails: Sequence[Tensor], slots: Tensor, positions: Tensor) -> None:
        self.positions = positions
        self._tails = tails
        self._slots = slots
        self._mask: Tensor | None = None

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        keys, values = continued(self._tails[layer], self._slots, new).permute(2, 0, 3, 1, 4)
        if self._mask is None:
            length, kept = keys.shape[2], self._tails[layer].shape[1]
            places = torch.arange(length, device=new.device)
            mask = causal_mask(
                places[None, kept:], length, new.dtype, window, queries.shape[2] // new.shape[3]
            )
            before_the_start = places < kept - self.positions[:, :1]
            self._mask = torch.where(before_the_start[:, None, None], -torch.inf, mask)
        return attended(queries, keys, values, self._mask)
