"""Implements sliding-window attention for the transformers inside codecs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnibus.errors import SetupError
from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.layers.attention import grouped_attention
from omnibus_services.engine.transformer import Transformer


class SlidingWindowAttention:
    """Each layer keeps its last keys and values in a `ConvState` buffer, so a stream can be of any length.

    The buffer is a ring, indexed by position modulo its length, so a pass writes only the new positions.
    """

    def __init__(
        self,
        ring_buffers: Sequence[Tensor],
        slots: Tensor,
        positions: Tensor,
        slopes: Tensor | None,
        can_sync: bool,
    ) -> None:
        self.positions = positions
        self._ring_buffers, self._slopes = ring_buffers, slopes
        capacity, last = ring_buffers[0].shape[1], positions[:, :1] - 1
        self._filled = int(positions[:, 0].max().clamp(0, capacity)) if can_sync else capacity
        earlier = last - (last - torch.arange(self._filled, device=positions.device)) % capacity
        self._key_positions = torch.cat([earlier, positions], 1)
        self._indexes = slots[:, None] * capacity + self._key_positions % capacity
        # All layers share this tensor, since on a CPU allocating it costs more than filling it.
        self._gathered = ring_buffers[0].new_empty(*self._indexes.shape, *ring_buffers[0].shape[2:])
        self._mask: Tensor | None = None

    def attend(self, layer: int, queries: Tensor, new_kv: Tensor, window: int | None = None) -> Tensor:
        rings, capacity = self._ring_buffers[layer].flatten(0, 1), self._ring_buffers[layer].shape[1]
        torch.index_select(rings, 0, self._indexes.flatten(), out=self._gathered.flatten(0, 1))
        self._gathered[:, self._filled :] = new_kv
        rings[self._indexes[:, self._filled :][:, -capacity:]] = new_kv[:, -capacity:]
        if self._mask is None:
            self._mask = self._build_mask(window or capacity, queries.shape[2] // new_kv.shape[3]).to(
                new_kv.dtype
            )
        keys, values = self._gathered.permute(2, 0, 3, 1, 4)
        return grouped_attention(queries, keys, values, self._mask)

    def _build_mask(self, window: int, group: int) -> Tensor:
        key_positions = self._key_positions[:, None, None]
        distance = self.positions.repeat(1, group)[:, None, :, None] - key_positions
        # With -inf, a position before the start of its stream would attend to nothing.
        before_the_start = (key_positions < 0) * torch.finfo(torch.half).min
        mask = torch.where((distance >= 0) & (distance < window), before_the_start, -torch.inf)
        if self._slopes is None:
            return mask
        slopes = self._slopes.view(-1, group).repeat_interleave(self.positions.shape[1], 1)
        return mask - slopes[..., None] * distance


class SlidingWindowTransformer:
    """Runs a transformer as one layer of a codec. All its layers must have the same sliding window."""

    def __init__(
        self, conv_state: ConvState, transformer: Transformer, slopes: Tensor | None = None, delay: int = 0
    ) -> None:
        """`slopes` has ALiBi's slope for each head. The first `delay` positions precede the stream."""
        self._delay, self._can_sync = delay, conv_state.placement.can_sync
        config = transformer.config
        self._transformer = transformer
        self._slopes = slopes
        self._lengths = conv_state.add_buffer(1, dtype=torch.long)
        window, *others = {config.windows[layer] or 1 for layer in range(config.num_layers)}
        if others:
            raise SetupError("A codec whose layers have sliding windows of different sizes is not served.")
        self._ring_buffers = [
            conv_state.add_buffer(window, 2, config.num_kv_heads, config.head_dim)
            for _ in range(config.num_layers)
        ]

    def __call__(self, signal: Tensor, slots: Tensor) -> Tensor:
        positions = self._lengths[slots] + torch.arange(signal.shape[1], device=signal.device)
        self._lengths[slots] = positions[:, -1:] + 1
        attention = SlidingWindowAttention(
            self._ring_buffers, slots, positions - self._delay, self._slopes, self._can_sync
        )
        return self._transformer(signal, attention)
