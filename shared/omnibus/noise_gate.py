"""Tells a room's steady noise from everything else, by its level alone, so that silence costs little."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MARGIN_DB = 3.0
_ADAPT_SECONDS = 0.5
_HOLD_SECONDS = 1.0


def measure(samples: NDArray[np.float32], full_scale: float = 1) -> tuple[Any, Any]:
    """Return the power of each row, and that of its differences, in which no rumble can hide a voice."""
    scale = 1 / (samples.shape[-1] * full_scale**2)
    differences = samples[..., 1:] - samples[..., :-1]
    return scale * np.vecdot(samples, samples), scale * np.vecdot(differences, differences)


class NoiseGate:
    """Opens when the level rises over the background's, and closes `hangover` seconds after it last did."""

    def __init__(self, hangover: float) -> None:
        self._hangover = self._open_seconds = hangover
        self._backgrounds = [math.inf, math.inf]

    def step(self, powers: Sequence[float], seconds: float) -> bool:
        """Take the `measure` of a stream's next `seconds`, and return whether the gate is open for them."""
        self._open_seconds -= seconds
        share = min(seconds / _ADAPT_SECONDS, 1)
        for band, power in enumerate(powers):
            level = 10 * math.log10(power + 1e-10)
            rise = level - self._backgrounds[band]
            if rise > _MARGIN_DB:
                self._open_seconds = self._hangover
                self._backgrounds[band] += _MARGIN_DB * share
            else:
                self._backgrounds[band] = level - max(rise, -_MARGIN_DB) * (1 - share)
        return self._open_seconds > 0


async def join_quiet_pieces(
    pieces: AsyncIterable[bytes], sample_rate: int, hangover: float
) -> AsyncIterator[bytes]:
    """Yield 16-bit PCM unchanged, but a second at a time while the gate is closed.

    A message costs the caller, the broker and the worker far more than its bytes do.
    """
    gate, held, offset = NoiseGate(hangover), bytearray(), 0
    async for piece in pieces:
        held += piece
        count = (len(piece) - offset) // 2
        if count >= sample_rate * _HOLD_SECONDS:
            # So long a piece could hide speech in its average, so the gate opens for that turn's silence.
            gate, is_urgent = NoiseGate(hangover), True
        elif count > 0:
            samples = np.frombuffer(piece, "<i2", count, offset).astype(np.float32)
            is_urgent = gate.step(measure(samples, 32768), count / sample_rate)
        else:
            is_urgent = True  # An empty piece keeps a job alive.
        offset = (offset + len(piece)) % 2
        if is_urgent or len(held) >= 2 * sample_rate * _HOLD_SECONDS:
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)
