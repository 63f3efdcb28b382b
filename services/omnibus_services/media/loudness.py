"""Measures loudness as ITU-R BS.1770 does, and names the level to which built-in voices are brought.

FFmpeg has a meter too, but it reports in a frame's metadata, which PyAV does not expose.
"""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from omnibus.encoders import Samples

# The peaks of speech lie 15 to 20 dB above its loudness, so at this level they seldom reach the limiter.
TARGET_LUFS = -21.0

_STEP_SECONDS = 0.1
_STEPS_PER_BLOCK = 4
_OFFSET_DB = -0.691
_ABSOLUTE_GATE = 10 ** ((-70 - _OFFSET_DB) / 10)  # Both gates are in terms of power.
_RELATIVE_GATE = 0.1
# These are the numerators and denominators of the standard's shelf and high-pass filters, at 48 kHz.
_K_WEIGHTING = (
    ((1.53512485958697, -2.69169618940638, 1.19839281085285), (1, -1.69065929318241, 0.73248077421585)),
    ((1, -2, 1), (1, -1.99004745483398, 0.99007225036621)),
)


def integrated_loudness(samples: Samples, rate: int) -> float:
    """Return the loudness of mono audio in LUFS, which is minus infinity for silence."""
    return gated_loudness(block_powers(samples, rate))


def gain_to_target(lufs: float) -> float:
    """Return the factor that brings audio of this loudness to the target. Silence is left as it is."""
    return float(10 ** ((TARGET_LUFS - lufs) / 20)) if np.isfinite(lufs) else 1.0


def block_powers(samples: Samples, rate: int) -> NDArray[np.float64]:
    """Return the K-weighted power of each block of 400 ms. Shorter audio is padded to make one block."""
    step = round(_STEP_SECONDS * rate)
    steps = max(len(samples) // step, _STEPS_PER_BLOCK)
    # The spare step keeps the filters' decay from wrapping round to the start.
    size = 1 << ((steps + 2) * step).bit_length()
    weighted = np.fft.irfft(np.fft.rfft(samples, size) * _k_weighting(size, rate), size)[: steps * step]
    powers = np.square(weighted).reshape(steps, step).mean(1, np.float64)
    blocks: NDArray[np.float64] = sliding_window_view(powers, _STEPS_PER_BLOCK).mean(1)
    return blocks


@lru_cache(8)
def _k_weighting(size: int, rate: int) -> NDArray[np.complex128]:
    z = np.exp(2j * np.pi * np.minimum(np.fft.rfftfreq(size, 1 / rate) / 48_000, 0.5))
    return np.asarray(
        np.prod([np.polyval(above, z) / np.polyval(below, z) for above, below in _K_WEIGHTING], 0)
    )


def gated_loudness(powers: NDArray[np.float64]) -> float:
    """Return the loudness of some blocks in LUFS, leaving out those that are pauses."""
    powers = powers[powers > _ABSOLUTE_GATE]
    if not powers.size:
        return -np.inf
    return float(_OFFSET_DB + 10 * np.log10(powers[powers > _RELATIVE_GATE * powers.mean()].mean()))
