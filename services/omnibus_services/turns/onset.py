"""Decides whether a sound that the VAD has taken for speech is speech.

The VAD alone takes most coughs for speech, since a cough ends in a short voiced sound. But the VAD doubts
a cough's loud first part, which has no pitch, whereas the loudest part of a word is its vowel.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus_services.engine.vad import SAMPLE_RATE, VAD_INPUT_SAMPLES

HISTORY_FRAMES = 32
_MIN_FRAMES = 3
_CERTAIN = 0.99
_LIKELY, _LIKELY_FRAMES = 0.8, 10  # A cough is not taken for speech for this long.
_LOUD_PART_PROBABILITY = 0.9
_SOME_PITCH, _CLEAR_PITCH = 0.5, 0.85
_MAINS_LAGS, _MAINS_CORRELATION = (SAMPLE_RATE // 50, round(SAMPLE_RATE / 60)), 0.97
_DECAY = 0.95  # Each frame counts this much of the next.

_FFT_SAMPLES = 1024
_PITCH_LAGS = slice(SAMPLE_RATE // 500, SAMPLE_RATE * 15 // 1000)
_WINDOW = np.hanning(VAD_INPUT_SAMPLES)
_WINDOW_CORRELATION = np.correlate(_WINDOW, _WINDOW, "full")[VAD_INPUT_SAMPLES - 1 :] / (_WINDOW @ _WINDOW)
_HERTZ = np.fft.rfftfreq(_FFT_SAMPLES, 1 / SAMPLE_RATE)
# This band has the formants, and neither a room's rumble nor the hiss of an "s".
_BAND = _HERTZ**2 / (_HERTZ**2 + 500**2) / (1 + (_HERTZ / 3000) ** 4)


def is_speech(frames: Sequence[Samples], probabilities: Sequence[float], sound_frames: int) -> bool:
    """Judge a sound that fills the last `sound_frames` of a stream's latest frames."""
    if sound_frames < _MIN_FRAMES or _is_mains_hum(frames[-1]):
        return False
    if probabilities[-1] >= _CERTAIN or sound_frames >= HISTORY_FRAMES:
        return True
    if sum(probability > _LIKELY for probability in probabilities[-sound_frames:]) >= _LIKELY_FRAMES:
        return True
    energies, periodicities = _measure(np.stack(frames))
    weights = energies * _DECAY ** np.arange(len(frames))[::-1]
    pitch, probability = np.average([periodicities, probabilities], 1, weights)
    return bool(pitch >= _CLEAR_PITCH or (pitch >= _SOME_PITCH and probability >= _LOUD_PART_PROBABILITY))


def _is_mains_hum(frame: Samples) -> bool:
    """The VAD takes the start of a buzz for a vowel, but no voice repeats at exactly 50 or 60 Hz."""
    with np.errstate(invalid="ignore"):
        return any(np.corrcoef(frame[lag:], frame[:-lag])[0, 1] > _MAINS_CORRELATION for lag in _MAINS_LAGS)


def _measure(frames: Samples) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each frame's energy, and the peak of its normalized autocorrelation."""
    spectra = np.fft.rfft((frames - frames.mean(1, keepdims=True)) * _WINDOW, _FFT_SAMPLES)
    correlations = np.fft.irfft(np.abs(spectra) ** 2 * _BAND)
    energies = correlations[:, 0] + 1e-12
    peaks = (correlations[:, _PITCH_LAGS] / _WINDOW_CORRELATION[_PITCH_LAGS]).max(1)
    return energies, np.clip(peaks / energies, 0, 1)
