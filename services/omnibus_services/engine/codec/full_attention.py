"""Runs a codec's causal transformer that has no window, and so attends to its whole stream."""

import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CpuAttention
from omnibus_services.engine.kvcache.layout import Span
from omnibus_services.engine.kvcache.paged_attention import PagedAttention
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.sizing import size_kv_cache
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.transformer import Transformer


class FullAttentionTransformer:
    """Each slot owns the pages of `max_frames` positions, which a new stream simply writes over."""

    def __init__(self, transformer: Transformer, placement: Placement, slots: int, max_frames: int) -> None:
        size = size_kv_cache(placement, slots, max_frames, tokens=2 * slots * max_frames)
        count = size.pages_for(max_frames)
        self._transformer, self._cache = transformer, KVCache(placement, transformer.config, size)
        self._pages = [range(slot * count, (slot + 1) * count) for slot in range(slots)]
        for slot, pages in enumerate(self._pages):
            self._cache.assign(slot, pages)

    def __call__(self, signal: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
        """`starts` has each row's first position. One below 0 precedes the stream, and its output is junk."""
        length = signal.shape[1]
        positions = (starts[:, None] + torch.arange(length, device=signal.device)).clamp(min=-1)
        if not self._cache.placement.can_sync:
            return self._transformer(signal, PagedAttention(self._cache, slots, positions))
        rows = zip(slots.tolist(), starts.tolist(), strict=True)
        spans = [Span(slot, self._pages[slot], max(at, 0), at + length) for slot, at in rows if at > -length]
        output, inside = torch.zeros_like(signal), positions >= 0
        if spans:
            attention = CpuAttention(self._cache, spans, is_prefill=True)
            output[inside] = self._transformer(signal[inside][None], attention)[0]
        return output
