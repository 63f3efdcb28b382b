"""Streams a codec whose convolutions look ahead, with the very result of one whole pass.

Each runs as a causal one, whose output is late by what it looks ahead. What lies before a stream's start or
behind its end is silenced at every layer, as the padding of a whole pass is.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from omnibus_services.engine.codec.conv_state import History, continued
from omnibus_services.engine.convolutions import Layer, chain, convolution, upsampling


class Centred:
    """Make the layers in the order in which they run."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._lengths = history.tail(1, dtype=torch.long)  # each stream's frames, without those that pad it
        self.rate = 1  # positions a frame, after the last layer made
        self.late = 0  # in those

    def begin(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        """Before the layers, in each pass. Gives the frames, with zeros behind the end."""
        self._lengths[slots] += (~frames[..., 0].isnan()).sum(1, keepdim=True)
        self._span = starts[:, None], self._lengths[slots]
        return frames.nan_to_num()

    def convolution(self, weight: Tensor, bias: Tensor | None, dilation: int = 1) -> Layer:
        silenced = self._silenced()
        self.late += weight.shape[2] // 2 * dilation
        return chain(silenced, convolution(self._history, weight, bias, dilation))

    def upsampling(self, weight: Tensor, bias: Tensor, stride: int, padding: int) -> Layer:
        silenced = self._silenced()
        self.rate, self.late = self.rate * stride, self.late * stride + padding
        return chain(silenced, upsampling(self._history, weight, bias, stride))

    def interpolation(self, factor: int, channels: int) -> Layer:
        """Linear upsampling by an even factor. Beyond the ends, their values hold."""
        inside, tail = self._inside(), self._history.tail(1, channels)
        shares = self._history.placement.put((torch.arange(factor)[:, None] + 0.5) / factor)
        self.rate, self.late = self.rate * factor, self.late * factor + factor // 2

        def run(signal: Tensor, slots: Tensor) -> Tensor:
            before = continued(tail, slots, signal)[:, :-1]
            first, second = before.where(inside(signal, -1), signal), signal.where(inside(signal, 0), before)
            return torch.lerp(first[:, :, None], second[:, :, None], shares).flatten(1, 2)

        return run

    def overlap_add(self, window: Tensor, hop: int) -> Layer:
        """The end of an inverse STFT, which makes `hop` samples of each position's overlapping ones."""
        inside, parts = self._inside(), len(window) // hop
        tail, window = self._history.tail(parts - 1, 2, parts, hop), self._history.placement.put(window)
        self.rate, self.late = self.rate * hop, self.late * hop + (len(window) - hop) // 2

        def run(signal: Tensor, slots: Tensor) -> Tensor:
            (rows, length, _), weight = signal.shape, window * inside(signal, 0)
            both = torch.stack([signal * weight, weight.square()], 2).view(rows, length, 2, parts, hop)
            whole = continued(tail, slots, both)
            sums = torch.stack(
                [whole.narrow(1, parts - 1 - n, length)[:, :, :, n] for n in range(parts)]
            ).sum(0)
            return (sums[:, :, 0] / sums[:, :, 1].clamp(min=1e-11)).view(rows, -1, 1)

        return run

    def residual(self, channels: int, make: Callable[[], Layer]) -> Layer:
        before, branch = self.late, make()
        shortcut = self._postponed(self.late - before, channels)
        return lambda signal, slots: branch(signal, slots).add_(shortcut(signal, slots))

    def whole_frames_late(self, channels: int) -> tuple[Layer, int]:
        """The last layer, and how many frames its output lags."""
        lag = -(-self.late // self.rate)
        return self._postponed(lag * self.rate - self.late, channels), lag

    def _postponed(self, positions: int, channels: int) -> Layer:
        if not positions:
            return chain()
        tail = self._history.tail(positions, channels)
        return lambda signal, slots: continued(tail, slots, signal)[:, :-positions]

    def _silenced(self) -> Layer:
        inside = self._inside()
        return lambda signal, slots: signal * inside(signal, 0)

    def _inside(self) -> Callable[[Tensor, int], Tensor]:
        """Tells whether each position of a signal at this layer, moved by an offset, is in its stream."""
        rate, late = self.rate, self.late

        def tell(signal: Tensor, offset: int) -> Tensor:
            starts, lengths = self._span
            places = starts * rate + torch.arange(signal.shape[1], device=signal.device) + offset - late
            return ((places >= 0) & (places < lengths * rate))[..., None]

        return tell
