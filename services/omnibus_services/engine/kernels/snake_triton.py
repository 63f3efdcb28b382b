"""Implements `snake` in Triton. A program computes one square tile of the signal, seen as a matrix."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 32


def snake(signal: Tensor, alpha: Tensor, gain: Tensor) -> Tensor:
    output = signal.new_empty(signal.shape)
    height, width = signal.shape[:-1].numel(), signal.shape[-1]
    _snake[(triton.cdiv(height, _TILE) * triton.cdiv(width, _TILE),)](
        signal.contiguous(),
        alpha.contiguous(),
        gain.contiguous(),
        output,
        height,
        width,
        len(alpha),
        CHANNELS_LAST=alpha.dim() == 1,
        TILE=_TILE,
    )
    return output


# No size is compiled in, so the check at start compiles all that any codec needs.
@triton.jit(do_not_specialize=["signal", "alphas", "gains", "height", "width", "channels"])
def _snake(
    signal, alphas, gains, output, height, width, channels, CHANNELS_LAST: tl.constexpr, TILE: tl.constexpr
):
    across = tl.cdiv(width, TILE)
    rows = tl.program_id(0) // across * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(0) % across * TILE + tl.arange(0, TILE)[None, :]
    channel = (columns if CHANNELS_LAST else rows) % channels
    offsets, inside = rows.to(tl.int64) * width + columns, (rows < height) & (columns < width)
    values = tl.load(signal + offsets, inside).to(tl.float32)
    wave = tl.sin(values * tl.load(alphas + channel).to(tl.float32))
    tl.store(output + offsets, values + wave * wave * tl.load(gains + channel).to(tl.float32), inside)
