"""A recording of any length, as windows that end in pauses."""

import numpy as np
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus.errors import invalid_field
from omnibus_services.recordings import mono_pieces

RATE = 16_000
WINDOW_SECONDS = 30

_WINDOW = WINDOW_SECONDS * RATE
_FRAME = RATE // 50
_EARLIEST_CUT_SECONDS = 18
_PAUSE_FRAMES = 15
_SYLLABLE_FRAMES = 5
_INAUDIBLE = 1e-9  # a power of -90 dB, which is the rounding of 16 bits
# Over a syllable's length, hiss and hum keep their power within this factor. Speech never does.
_STEADY = 2.0
_PAUSE_TO_WORD = 1e-3  # in power


class Tape:
    """Its methods decode, and so block."""

    def __init__(self, file: bytes) -> None:
        self.position = 0  # in samples
        self._pieces = mono_pieces(file, "file", RATE)
        self._ahead = np.empty(0, np.float32)
        self.advance(0)
        if self.ended:
            raise invalid_field("file", "The file holds no audio.")

    @property
    def ended(self) -> bool:
        return not len(self._ahead)

    @property
    def is_one_window(self) -> bool:
        return self.position == 0 and len(self._ahead) <= _WINDOW

    @property
    def window(self) -> Samples:
        """What comes next: all of it, or up to the quietest stretch late in a window, so no word is cut."""
        if len(self._ahead) <= _WINDOW:
            return self._ahead
        earliest = _EARLIEST_CUT_SECONDS * RATE
        quietest = int(np.argmin(_powers(self._ahead[earliest:_WINDOW], _PAUSE_FRAMES)))
        return self._ahead[: earliest + (quietest + _PAUSE_FRAMES // 2) * _FRAME]

    def advance(self, samples: int) -> None:
        self.position += samples
        pieces, length = [self._ahead[samples:]], len(self._ahead) - samples
        while length <= _WINDOW and (piece := next(self._pieces, None)) is not None:
            pieces.append(np.nan_to_num(piece, posinf=0, neginf=0))
            length += len(piece)
        self._ahead = np.concatenate(pieces)


def may_hold_speech(samples: Samples) -> bool:
    """False for silence and for steady noise, in which a model hears words that were never said."""
    powers = _powers(np.diff(samples), 1)  # the difference takes out rumble and offsets
    powers = powers[powers > _INAUDIBLE]
    if len(powers) < 2 * _SYLLABLE_FRAMES:
        return len(powers) > _SYLLABLE_FRAMES // 2
    syllables = np.convolve(powers, np.ones(_SYLLABLE_FRAMES), "valid")
    return bool(syllables.max() > _STEADY * np.percentile(syllables, 20))


def without_silence(samples: Samples, start: int, end: int) -> tuple[int, int]:
    """A word's frames without the pause at either end, which alignment gives to one word or another."""
    powers = _powers(samples[start * _FRAME : end * _FRAME], 1)
    loud = np.flatnonzero(powers > powers.max(initial=0) * _PAUSE_TO_WORD)
    return (start + int(loud[0]), start + int(loud[-1]) + 1) if len(loud) else (start, end)


def _powers(samples: Samples, frames: int) -> NDArray[np.float64]:
    """The mean power of the stretch of so many frames that begins at each frame."""
    each = np.square(samples[: len(samples) // _FRAME * _FRAME], dtype=np.float64).reshape(-1, _FRAME).mean(1)
    return each if frames == 1 else np.convolve(each, np.full(frames, 1 / frames), "valid")
