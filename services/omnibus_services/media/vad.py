"""Does voice activity detection (VAD) from the signal's energy and spectrum, without a model."""

import numpy as np
from numpy.typing import NDArray

from omnibus.encoders import Samples

SAMPLE_RATE = 16_000
FRAME_SAMPLES = SAMPLE_RATE // 50

_SPEECH_BAND = slice(4, 70)  # These FFT bins span 200 to 3,500 Hz.
_SYLLABLE_FRAMES, _WORD_FRAMES = 5, 20
_NOISE_FLOOR = 1e-9  # This is -90 dB, the quantization noise of 16-bit audio.
# Over a syllable's length, hiss and hum keep their power within this factor. Speech never does.
_STEADY_RATIO = 1.8
# These are power ratios to the loudest frame. Below the first is a pause, and below the second there is
# certainly no quieter speaker.
_PAUSE_RATIO, _SILENCE_RATIO = 1e-3, 1e-5


def frame_powers(samples: Samples) -> NDArray[np.float64]:
    powers: NDArray[np.float64] = _split_frames(samples).var(1)
    return powers


def may_contain_speech(samples: Samples) -> bool:
    """Return False for silence and steady noise, on which a model hallucinates words."""
    return _count_unsteady_frames(samples) > 0


def has_speech_after(samples: Samples, frame: int) -> bool:
    """Return whether at least a word of speech follows `frame`, beyond the tail of the previous word."""
    rest = samples[(frame + _WORD_FRAMES) * FRAME_SAMPLES :]
    loud = frame_powers(rest) > frame_powers(samples).max(initial=0) * _PAUSE_RATIO
    return bool(loud.sum() >= _WORD_FRAMES) and _count_unsteady_frames(rest) >= _WORD_FRAMES


def leading_silence(samples: Samples) -> int:
    """Return how many samples of a long leading silence to skip, since it would skew a model's timestamps."""
    powers = frame_powers(samples)
    first = int(np.argmax(powers > powers.max() * _SILENCE_RATIO))
    return (first - _WORD_FRAMES) * FRAME_SAMPLES if first > 5 * _WORD_FRAMES else 0


def trim_silence(samples: Samples, start: int, end: int) -> tuple[int, int]:
    """Trim the pauses off a span of frames, since a model counts a pause as part of the adjacent word."""
    powers = frame_powers(samples[start * FRAME_SAMPLES : end * FRAME_SAMPLES])
    loud = np.flatnonzero(powers > powers.max(initial=0) * _PAUSE_RATIO)
    return (start + int(loud[0]), start + int(loud[-1]) + 1) if len(loud) else (start, end)


def _count_unsteady_frames(samples: Samples) -> int:
    frames = _split_frames(samples)[frame_powers(samples) > _NOISE_FLOOR]
    if len(frames) < 2 * _SYLLABLE_FRAMES:  # There are too few frames to tell.
        return len(frames) if len(frames) > _SYLLABLE_FRAMES // 2 else 0
    spectra = np.abs(np.fft.rfft(frames * np.hanning(FRAME_SAMPLES))[:, _SPEECH_BAND]) ** 2
    # Dividing each frequency by its median level whitens steady noise of any colour.
    levels = (spectra / (np.median(spectra, axis=0) + _NOISE_FLOOR * FRAME_SAMPLES)).mean(1)
    syllables = np.convolve(levels, np.ones(_SYLLABLE_FRAMES), "valid")
    return int((syllables > _STEADY_RATIO * np.percentile(syllables, 20)).sum())


def _split_frames(samples: Samples) -> NDArray[np.float64]:
    return (
        samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES).astype(np.float64)
    )
