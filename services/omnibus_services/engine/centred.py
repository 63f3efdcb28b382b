"""Streams a codec with centred (look-ahead) convolutions, and gives the same samples as one whole pass.

Each convolution runs as a causal one, so its output is delayed by its look-ahead. Every layer zeroes the
positions before the start of a stream and after its end, as the padding of a whole pass would.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from omnibus_services.engine.codec.conv_state import ConvState, prepend_state
from omnibus_services.engine.convolutions import Layer, chain, convolution, upsampling


class Centred:
    """Builds the layers and adds up their delay, so they must be built in the order in which they run."""

    def __init__(self, conv_state: ConvState) -> None:
        self._conv_state = conv_state
        self._lengths = conv_state.add_buffer(1, dtype=torch.long)  # Padding frames are not counted.
        self.rate = 1  # The last layer built has this many positions a frame.
        self.delay = 0  # Its output is this many positions late.

    def begin(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        """Start a forward pass. Returns the frames with zeros in place of the NaNs that follow the end."""
        self._lengths[slots] += (~frames[..., 0].isnan()).sum(1, keepdim=True)
        self._span = starts[:, None], self._lengths[slots]
        return frames.nan_to_num()

    def convolution(self, weight: Tensor, bias: Tensor | None, dilation: int = 1) -> Layer:
        zero_padding = self._zero_padding()
        self.delay += weight.shape[2] // 2 * dilation
        return chain(zero_padding, convolution(self._conv_state, weight, bias, dilation))

    def upsampling(self, weight: Tensor, bias: Tensor, stride: int, padding: int) -> Layer:
        zero_padding = self._zero_padding()
        self.rate, self.delay = self.rate * stride, self.delay * stride + padding
        return chain(zero_padding, upsampling(self._conv_state, weight, bias, stride))

    def interpolation(self, factor: int, channels: int) -> Layer:
        """Upsample linearly by an even factor, and repeat the edge values at both ends."""
        inside, buffer = self._stream_mask(), self._conv_state.add_buffer(1, channels)
        shares = self._conv_state.placement.put((torch.arange(factor)[:, None] + 0.5) / factor)
        self.rate, self.delay = self.rate * factor, self.delay * factor + factor // 2

        def run(signal: Tensor, slots: Tensor) -> Tensor:
            before = prepend_state(buffer, slots, signal)[:, :-1]
            first, second = before.where(inside(signal, -1), signal), signal.where(inside(signal, 0), before)
            return torch.lerp(first[:, :, None], second[:, :, None], shares).flatten(1, 2)

        return run

    def overlap_add(self, window: Tensor, hop: int) -> Layer:
        """Finish an inverse STFT: add the overlapping windows, which gives `hop` samples a position."""
        inside, parts = self._stream_mask(), len(window) // hop
        buffer, window = (
            self._conv_state.add_buffer(parts - 1, 2, parts, hop),
            self._conv_state.placement.put(window),
        )
        self.rate, self.delay = self.rate * hop, self.delay * hop + (len(window) - hop) // 2

        def run(signal: Tensor, slots: Tensor) -> Tensor:
            (rows, length, _), weight = signal.shape, window * inside(signal, 0)
            both = torch.stack([signal * weight, weight.square()], 2).view(rows, length, 2, parts, hop)
            whole = prepend_state(buffer, slots, both)
            sums = torch.stack(
                [whole.narrow(1, parts - 1 - n, length)[:, :, :, n] for n in range(parts)]
            ).sum(0)
            return (sums[:, :, 0] / sums[:, :, 1].clamp(min=1e-11)).view(rows, -1, 1)

        return run

    def residual(self, channels: int, build_branch: Callable[[], Layer]) -> Layer:
        before, branch = self.delay, build_branch()
        shortcut = self._delay_line(self.delay - before, channels)
        return lambda signal, slots: branch(signal, slots).add_(shortcut(signal, slots))

    def align_to_frames(self, channels: int) -> tuple[Layer, int]:
        """Return a last layer that rounds the delay up to whole frames, and that delay in frames."""
        lag = -(-self.delay // self.rate)
        return self._delay_line(lag * self.rate - self.delay, channels), lag

    def _delay_line(self, positions: int, channels: int) -> Layer:
        if not positions:
            return chain()
        buffer = self._conv_state.add_buffer(positions, channels)
        return lambda signal, slots: prepend_state(buffer, slots, signal)[:, :-positions]

    def _zero_padding(self) -> Layer:
        inside = self._stream_mask()
        return lambda signal, slots: signal * inside(signal, 0)

    def _stream_mask(self) -> Callable[[Tensor, int], Tensor]:
        """Return a function that marks which positions at this layer, plus an offset, are in the stream."""
        rate, delay = self.rate, self.delay

        def mask(signal: Tensor, offset: int) -> Tensor:
            starts, lengths = self._span
            positions = starts * rate + torch.arange(signal.shape[1], device=signal.device) + offset - delay
            return ((positions >= 0) & (positions < lengths * rate))[..., None]

        return mask
