"""Attention for the stacks that keep nothing in the cache of sequences: heads, encoders and codecs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnibus.errors import SetupError
from omnibus_services.engine.codec.conv_state import History
from omnibus_services.engine.kvcache.pool import attended, causal_mask
from omnibus_services.engine.transformer import Transformer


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
