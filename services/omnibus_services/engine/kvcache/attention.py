"""Defines how a forward pass reads and writes the KV cache, and implements that for a CPU."""

from collections.abc import Iterator, Sequence
from functools import cache as memoize
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.layers.attention import AttentionBackend, causal_mask

# On a CPU, attending to this many masked positions costs about as much as one more SDPA call.
_MAX_LENGTH_GAP = 128


class CachedAttention(AttentionBackend, Protocol):
    """Each token continues the sequence in one slot of the KV cache."""

    slots: Tensor  # A decode step has one for each row.

    def cross_attend(self, memory: Tensor, lengths: Tensor, queries: Tensor) -> Tensor:
        """Attend to an encoder's keys and values, which are [slots, 2, num_kv_heads, length, head_dim].

        `lengths` says how many of them each slot has.
        """


class Span(NamedTuple):
    """A pass computes the positions of one sequence from `start` to `stop`."""

    slot: int
    pages: Sequence[int]
    start: int
    stop: int


class CpuAttention:
    """Reads the pages in place with torch's own operations, and computes no padding.

    The spans' tokens follow each other in the pass, which has the given number of `rows`.
    """

    def __init__(self, cache: KVCache, spans: Sequence[Span], rows: int) -> None:
        size = cache.page_size
        tokens = [(span.pages[at // size], at) for span in spans for at in range(span.start, span.stop)]
        self._pages, positions = torch.from_numpy(np.array(tokens).T.copy())
        self._offsets = positions % size
        self._cache = cache
        self.slots = torch.tensor([span.slot for span in spans])
        self.positions = positions.view(rows, -1)
        self._runs = list(_split_into_runs(cache, spans, positions))

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        self._cache.layers[layer][self._pages, :, :, self._offsets] = new_kv.flatten(0, 1)
        rows, tokens, _, head_dim = queries.shape
        grouped = queries.reshape(rows * tokens, new_kv.shape[3], -1, head_dim)
        parts = [run.attend(layer, grouped, window) for run in self._runs]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).reshape(rows, tokens, -1)

    def cross_attend(self, memory: Tensor, lengths: Tensor, queries: Tensor) -> Tensor:
        rows, tokens, _, head_dim = queries.shape
        grouped = queries.reshape(rows * tokens, memory.shape[2], -1, head_dim)
        parts = [run.cross_attend(memory, lengths.tolist(), grouped) for run in self._runs]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).reshape(rows, tokens, -1)


class _Run:
    """A run is one span, or several of one token each whose pages are adjacent and so form one view."""

    def __init__(self, cache: KVCache, spans: Sequence[Span], tokens: slice, positions: Tensor) -> None:
        self._tokens = tokens
        self._slots = [span.slot for span in spans]
        self._is_prefill = tokens.stop - tokens.start > len(spans)
        length, size = max(span.stop for span in spans), cache.page_size
        views = [
            cache.tensor[:, page : page + len(spans), :, :, : length - start]
            for page, start in zip(spans[0].pages, range(0, length, size), strict=False)
        ]
        # These are indexed by layer and then by page.
        self._keys, self._values = (
            list(zip(*(view[:, :, half].unbind() for view in views), strict=True)) for half in (0, 1)
        )
        by_row = positions[tokens].view(len(spans), -1)
        self._mask = memoize(
            lambda window, group: causal_mask(
                by_row.repeat_interleave(group, 1), length, cache.tensor.dtype, window, 1
            )
        )

    def attend(self, layer: int, grouped: Tensor, window: int | None) -> Tensor:
        """`grouped` and the result are [tokens, num_kv_heads, group, head_dim]."""
        queries, keys, values = self._queries(grouped), self._keys[layer], self._values[layer]
        mask = self._mask(window, grouped.shape[2])
        if len(keys) == 1:
            return self._by_token(scaled_dot_product_attention(queries, keys[0], values[0], mask))
        queries = queries * queries.shape[-1] ** -0.5
        weights = torch.cat([queries @ page.mT for page in keys], -1).add_(mask).softmax(-1)
        parts = zip(torch.split(weights, keys[0].shape[2], -1), values, strict=True)
        return self._by_token(torch.stack([part @ page for part, page in parts]).sum(0))

    def cross_attend(self, memory: Tensor, lengths: Sequence[int], grouped: Tensor) -> Tensor:
        queries, first = self._queries(grouped), self._slots[0]
        parts = [(queries, memory[first : first + len(queries), :, :, : lengths[first]])]
        if any(
            (slot, lengths[slot]) != (first + row, lengths[first]) for row, slot in enumerate(self._slots)
        ):
            parts = [
                (queries[row, None], memory[slot, None, :, :, : lengths[slot]])
                for row, slot in enumerate(self._slots)
            ]
        attended = [scaled_dot_product_attention(own, kv[:, 0], kv[:, 1]) for own, kv in parts]
        return self._by_token(torch.cat(attended))

    def _queries(self, grouped: Tensor) -> Tensor:
        """Heads that share a KV head are more queries of that head, so that its keys are read once."""
        own = grouped[self._tokens]
        return own.transpose(0, 1).flatten(1, 2)[None] if self._is_prefill else own

    def _by_token(self, attended: Tensor) -> Tensor:
        count = self._tokens.stop - self._tokens.start
        return torch.unflatten(attended[0], 1, (count, -1)).transpose(0, 1) if self._is_prefill else attended


def _split_into_runs(cache: KVCache, spans: Sequence[Span], positions: Tensor) -> Iterator[_Run]:
    def is_one_token_in_one_page(span: Span) -> bool:
        return span.start + 1 == span.stop <= cache.page_size

    groups: list[list[Span]] = []
    for span in spans:
        if (
            groups
            and is_one_token_in_one_page(span)
            and is_one_token_in_one_page(first := groups[-1][0])
            and span.pages[0] == first.pages[0] + len(groups[-1])
            and abs(span.start - first.start) <= _MAX_LENGTH_GAP
        ):
            groups[-1].append(span)
        else:
            groups.append([span])
    start = 0
    for group in groups:
        stop = start + sum(span.stop - span.start for span in group)
        yield _Run(cache, group, slice(start, stop), positions)
        start = stop
