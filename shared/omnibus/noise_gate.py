"""Tells a room's steady noise from everything else, by its level alone, so that silence costs little."""

import math
from collections.abc import AsyncIterable, AsyncIterator

import numpy as np
from numpy.typing import NDArray

_MARGIN_DB = 3.0
_ADAPT_SECONDS = 0.5
_HOLD_SECONDS = 1.0


class NoiseGate:
    """Opens when the level rises over the background's, and closes `hangover` seconds after it last did.

    It also follows the level of the samples' differences, since a rumble would hide a voice from the first.
    """

    def __init__(self, hangover: float) -> None:
        self._hangover = self._open_seconds = hangover
        self._backgrounds = [math.inf, math.inf]

    def step(self, samples: NDArray[np.float32], seconds: float) -> bool:
        """Take a stream's next samples, which last `seconds`, and return whether the gate is open."""
        self._open_seconds -= seconds
        for band, signal in enumerate((samples, samples[1:] - samples[:-1])):
            level = 10 * math.log10(float(signal.dot(signal)) / len(samples) + 1e-10)
            background = min(self._backgrounds[band], level + _MARGIN_DB)
            if level > background + _MARGIN_DB:
                self._open_seconds = self._hangover
            rise = min(level - background, _MARGIN_DB)
            self._backgrounds[band] = background + rise * min(seconds / _ADAPT_SECONDS, 1)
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
        # An empty piece keeps a job alive, and a long one is not worth measuring.
        is_urgent = not 0 < count < sample_rate * _HOLD_SECONDS or gate.step(
            np.frombuffer(piece, "<i2", count, offset) * np.float32(1 / 32768), count / sample_rate
        )
        offset = (offset + len(piece)) % 2
        if is_urgent or len(held) >= 2 * sample_rate * _HOLD_SECONDS:
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)
