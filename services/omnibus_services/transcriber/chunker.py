"""A recording of up to two hours, as windows that end in pauses."""

import numpy as np

from omnibus.encoders import Samples
from omnibus.errors import OmnibusError, invalid_field
from omnibus_services.media.audio_io import decode_mono_chunks, is_longer_than
from omnibus_services.media.vad import FRAME, RATE, powers

WINDOW_SECONDS = 30
MAX_SECONDS = 2 * 3600

_WINDOW = WINDOW_SECONDS * RATE
_EARLIEST_CUT_SECONDS = 18
_PAUSE_FRAMES = 15


class AudioChunker:
    """Its methods decode, and so block."""

    def __init__(self, file: bytes) -> None:
        if is_longer_than(file, "file", MAX_SECONDS):
            raise _too_long()
        self.position = 0  # in samples
        self._pieces = decode_mono_chunks(file, "file", RATE)
        self._ahead = np.empty(0, np.float32)
        self.advance(0)
        if self.ended:
            raise invalid_field("file", "The file holds no audio.")

    @property
    def ended(self) -> bool:
        return not len(self._ahead)

    @property
    def window(self) -> Samples:
        """What comes next: all of it, or up to the quietest stretch late in a window, so no word is cut."""
        if len(self._ahead) <= _WINDOW:
            return self._ahead
        earliest = _EARLIEST_CUT_SECONDS * RATE
        stretches = np.convolve(powers(self._ahead[earliest:_WINDOW]), np.ones(_PAUSE_FRAMES), "valid")
        quietest = int(np.argmin(stretches))
        return self._ahead[: earliest + (quietest + _PAUSE_FRAMES // 2) * FRAME]

    def advance(self, samples: int) -> None:
        self.position += samples
        if self.position > (MAX_SECONDS + 1) * RATE:  # its packets have understated it
            raise _too_long()
        pieces, length = [self._ahead[samples:]], len(self._ahead) - samples
        while length <= _WINDOW and (piece := next(self._pieces, None)) is not None:
            pieces.append(np.nan_to_num(piece, posinf=0, neginf=0))
            length += len(piece)
        self._ahead = np.concatenate(pieces)


def _too_long() -> OmnibusError:
    return OmnibusError("too_large", "file: The recording lasts over two hours. Send it in parts.", "file")
