"""Sliding-window attention for the transformers inside codecs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnibus.errors import SetupError
from omnibus_services.engine.codec.conv_state import History
from omnibus_services.engine.layers.attention import attended
from omnibus_services.engine.transformer import Transformer


class Sliding:
    """Streams of any length, of which each layer keeps the last keys and values in a tail of `History`.

    A tail is a ring, in which a position lies at its remainder, so that a pass writes only what is new.
    """

    def __init__(
        self, tails: Sequence[Tensor], slots: Tensor, positions: Tensor, slopes: Tensor | None, looks: bool
    ) -> None:
        self.positions = positions
        self._tails, self._slopes = tails, slopes
        kept, last = tails[0].shape[1], positions[:, :1] - 1
        self._filled = int(positions[:, 0].max().clamp(0, kept)) if looks else kept
        earlier = last - (last - torch.arange(self._filled, device=positions.device)) % kept
        self._key_positions = torch.cat([earlier, positions], 1)
        self._places = slots[:, None] * kept + self._key_positions % kept
        # One for all layers, since new memory costs a CPU more than filling it does.
        self._gathered = tails[0].new_empty(*self._places.shape, *tails[0].shape[2:])
        self._mask: Tensor | None = None

    def attend(self, layer: int, queries: Tensor, new: Tensor, window: int | None = None) -> Tensor:
        rings, kept = self._tails[layer].flatten(0, 1), self._tails[layer].shape[1]
        torch.index_select(rings, 0, self._places.flatten(), out=self._gathered.flatten(0, 1))
        self._gathered[:, self._filled :] = new
        rings[self._places[:, self._filled :][:, -kept:]] = new[:, -kept:]
        if self._mask is None:
            self._mask = self._new_mask(window or kept, queries.shape[2] // new.shape[3]).to(new.dtype)
        keys, values = self._gathered.permute(2, 0, 3, 1, 4)
        return attended(queries, keys, values, self._mask)

    def _new_mask(self, window: int, group: int) -> Tensor:
        key_positions = self._key_positions[:, None, None]
        ago = self.positions.repeat(1, group)[:, None, :, None] - key_positions
        # Not -inf, since a position before its stream's start would then attend to nothing.
        before_the_start = (key_positions < 0) * torch.finfo(torch.half).min
        mask = torch.where((ago >= 0) & (ago < window), before_the_start, -torch.inf)
        if self._slopes is None:
            return mask
        slopes = self._slopes.view(-1, group).repeat_interleave(self.positions.shape[1], 1)
        return mask - slopes[..., None] * ago


class Windowed:
    """A transformer whose layers all slide by one window, as a layer of a codec."""

    def __init__(
        self, history: History, transformer: Transformer, slopes: Tensor | None = None, late: int = 0
    ) -> None:
        """`slopes` are ALiBi's, one a head. The first `late` positions lie before a stream's start."""
        self._late, self._looks = late, history.placement.looks
        layout = transformer.layout
        self._transformer = transformer
        self._slopes = slopes
        self._seen = history.tail(1, dtype=torch.long)
        window, *others = {layout.windows[layer] or 1 for layer in range(layout.layers)}
        if others:
            raise SetupError("A codec whose layers have sliding windows of different sizes is not served.")
        self._tails = [
            history.tail(window, 2, layout.shared_heads, layout.head_size) for _ in range(layout.layers)
        ]

    def __call__(self, signal: Tensor, slots: Tensor) -> Tensor:
        positions = self._seen[slots] + torch.arange(signal.shape[1], device=signal.device)
        self._seen[slots] = positions[:, -1:] + 1
        batch = Sliding(self._tails, slots, positions - self._late, self._slopes, self._looks)
        return self._transformer(signal, batch)
