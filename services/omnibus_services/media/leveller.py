"""Implements a slow automatic gain control, which holds a stream of speech at the target loudness."""

import numpy as np

from omnibus.encoders import Samples
from omnibus_services.media.loudness import TARGET_LUFS, integrated_loudness

_BLOCK_SECONDS = 0.4
# The voice's usual level counts as this many blocks, so the first syllables move the gain little.
_PRIOR_BLOCKS = 1.5
_MEMORY_BLOCKS = 50
_PAUSE_LU = 10  # A block that is this far below the target is a pause.
_MAX_CORRECTION = 2.0


class Leveller:
    """Corrects a voice's gain by the loudness of what it has said so far, since that varies with the text.

    The gain ramps across each block to what the blocks before it call for. So no audio is held back, and the
    output does not depend on how the input is chunked.
    """

    def __init__(self, gain: float, rate: int) -> None:
        self._gain, self._rate = np.float32(gain), rate
        self._block = np.zeros(round(_BLOCK_SECONDS * rate), np.float32)
        self._filled = 0
        self._corrections = 1.0, 1.0  # These hold at the start and the end of the current block.
        self._power, self._weight = 1.0, _PRIOR_BLOCKS  # The power is relative to the target's.

    def process(self, samples: Samples) -> Samples:
        output, position = samples * self._gain, 0
        while position < len(output):
            if self._filled == len(self._block):
                self._measure_block()
            part = output[position : position + len(self._block) - self._filled]
            places = np.arange(self._filled, self._filled + len(part))
            self._block[places] = part
            part *= np.interp(places, (0, len(self._block)), self._corrections).astype(np.float32)
            self._filled, position = self._filled + len(part), position + len(part)
        return output

    def _measure_block(self) -> None:
        excess = integrated_loudness(self._block, self._rate) - TARGET_LUFS
        if excess > -_PAUSE_LU:
            self._weight = min(self._weight + 1, _MEMORY_BLOCKS)
            self._power += (10 ** (excess / 10) - self._power) / self._weight
        correction = min(max(self._power**-0.5, 1 / _MAX_CORRECTION), _MAX_CORRECTION)
        self._corrections, self._filled = (self._corrections[1], correction), 0
