"""Defines how a forward pass reads and writes the KV cache, and implements that for a CPU."""

from collections.abc import Iterator, Sequence
from functools import cache as memoize
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from omnibus_services.engine.kvcache.layout import CacheShape, ContiguousBackend, Span
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.layers.attention import AttentionBackend, causal_mask
from omnibus_services.engine.loading.onnx_session import RunOptions

# On a CPU, attending to this many masked positions costs about as much as one more SDPA call.
_MAX_LENGTH_GAP = 128


class CachedAttention(AttentionBackend, Protocol):
    """Each token continues the sequence in one slot of the KV cache."""

    slots: Tensor  # A decode step has one for each row.

    def cross_attend(self, memory: Tensor, lengths: Tensor, queries: Tensor) -> Tensor:
        """Attend to an encoder's keys and values, which are [slots, 2, num_kv_heads, length, head_dim].

        `lengths` says how many of them each slot has.
        """


class CpuAttention(ContiguousBackend):
    """Reads the pages in place, and computes no padding. Only an unquantized transformer calls `attend`.

    The spans' tokens follow each other in the pass. A decode step has a row for each, and a prefill one row.
    """

    def __init__(
        self, cache: KVCache, spans: Sequence[Span], is_prefill: bool, options: RunOptions | None = None
    ) -> None:
        self._cache, self.spans, self.is_prefill, self.options = cache, spans, is_prefill, options
        self.slots = torch.tensor([span.slot for span in spans])
        positions = [at for span in spans for at in range(span.start, span.stop)]
        self.positions = torch.tensor(positions).view(1 if is_prefill else len(spans), -1)

    def pool(self, shape: CacheShape) -> Tensor:
        return self._cache.tensor

    @cached_property
    def _pages(self) -> Tensor:
        return torch.tensor([span.pages[0] for span in self.spans for _ in range(span.start, span.stop)])

    @cached_property
    def _runs(self) -> "list[_Run]":
        return list(_split_into_runs(self._cache, self.spans, self.positions.flatten()))

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        self._cache.layers[layer][self._pages, :, :, self.positions.flatten()] = new_kv.flatten(0, 1)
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
        length, first = max(span.stop for span in spans), spans[0].pages[0]
        self._keys, self._values = (
            half.unbind() for half in cache.tensor[:, first : first + len(spans), :, :, :length].unbind(2)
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
        return self._by_token(scaled_dot_product_attention(queries, keys, values, mask))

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
    groups: list[list[Span]] = []
    for span in spans:
        if (
            groups
            and span.stop - span.start == (first := groups[-1][0]).stop - first.start == 1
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
