"""Where in a stretch of audio somebody may be speaking, by its sound alone."""

import numpy as np
from numpy.typing import NDArray

from omnibus.encoders import Samples

RATE = 16_000
FRAME = RATE // 50

_SPEECH_BAND = slice(4, 70)  # 200 to 3,500 Hz in a frame's spectrum
_SYLLABLE, _WORD = 5, 20  # in frames
_INAUDIBLE = 1e-9  # a power of -90 dB, which is the rounding of 16 bits
# Over a syllable's length, hiss and hum keep their power within this factor. Speech never does.
_STEADY = 1.8
# In power, to the loudest frame: what is a pause beside it, and what is surely no quieter speaker.
_PAUSE, _SILENCE = 1e-3, 1e-5


def powers(samples: Samples) -> NDArray[np.float64]:
    each: NDArray[np.float64] = _frames(samples).var(1)
    return each


def may_hold_speech(samples: Samples) -> bool:
    """False for silence and for steady noise, in which a model hears words that were never said."""
    return _unsteady_frames(samples) > 0


def speech_follows(samples: Samples, frame: int) -> bool:
    """Whether there is a word's worth after this frame, beyond the end of the word before it."""
    rest = samples[(frame + _WORD) * FRAME :]
    loud = powers(rest) > powers(samples).max(initial=0) * _PAUSE
    return bool(loud.sum() >= _WORD) and _unsteady_frames(rest) >= _WORD


def silent_lead(samples: Samples) -> int:
    """The samples to skip of a long silence at the start, after which a model's times would be far off."""
    each = powers(samples)
    first = int(np.argmax(each > each.max() * _SILENCE))
    return (first - _WORD) * FRAME if first > 5 * _WORD else 0


def without_silence(samples: Samples, start: int, end: int) -> tuple[int, int]:
    """These frames without the pause at either end, which a model gives to the words beside it."""
    each = powers(samples[start * FRAME : end * FRAME])
    loud = np.flatnonzero(each > each.max(initial=0) * _PAUSE)
    return (start + int(loud[0]), start + int(loud[-1]) + 1) if len(loud) else (start, end)


def _unsteady_frames(samples: Samples) -> int:
    frames = _frames(samples)[powers(samples) > _INAUDIBLE]
    if len(frames) < 2 * _SYLLABLE:  # too few to tell
        return len(frames) if len(frames) > _SYLLABLE // 2 else 0
    spectra = np.abs(np.fft.rfft(frames * np.hanning(FRAME))[:, _SPEECH_BAND]) ** 2
    # Each pitch counts against its own usual level, which makes steady noise of any colour white.
    levels = (spectra / (np.median(spectra, axis=0) + _INAUDIBLE * FRAME)).mean(1)
    syllables = np.convolve(levels, np.ones(_SYLLABLE), "valid")
    return int((syllables > _STEADY * np.percentile(syllables, 20)).sum())


def _frames(samples: Samples) -> NDArray[np.float64]:
    return samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME).astype(np.float64)
