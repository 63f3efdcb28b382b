"""Decides whether a sound that the VAD has taken for speech is speech.

The VAD alone takes most coughs for speech, since a cough ends in a short voiced sound. But a cough opens with
a burst that has no pitch and is as loud as that sound, whereas a word's loudest part is a steady vowel.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus_services.engine.vad import SAMPLE_RATE, VAD_INPUT_SAMPLES

HISTORY_FRAMES = 32
_MIN_FRAMES = 4
_CERTAIN, _CERTAIN_FRAMES = 0.99, 5
_MAINS_LAGS, _MAINS_CORRELATION = (SAMPLE_RATE // 50, round(SAMPLE_RATE / 60)), 0.97
_MIN_SCORE = 10.6
_BURST_RISE_DB, _BURST_PERIODICITY = 25, 0.6
_BURST_RANGE_DB = (-15, 5)  # The release of a "t" or a "k" is at the lower end.
_MAX_DECAY_DB = 40  # A muted microphone is no better evidence than a quiet room.
_MAX_PITCH_STEP = 0.1

_FFT_SAMPLES = 1024
_PITCH_LAGS = np.arange(SAMPLE_RATE // 500, SAMPLE_RATE * 15 // 1000)
_OCTAVE_COST = 0.0007 * _PITCH_LAGS  # A period's multiples correlate as well as it does.
_WINDOW = np.hanning(VAD_INPUT_SAMPLES)
_WINDOW_CORRELATION = np.correlate(_WINDOW, _WINDOW, "full")[VAD_INPUT_SAMPLES - 1 :] / (_WINDOW @ _WINDOW)
_HERTZ = np.fft.rfftfreq(_FFT_SAMPLES, 1 / SAMPLE_RATE)
# This band has the formants, and neither a room's rumble nor the hiss of an "s".
_BAND = _HERTZ**2 / (_HERTZ**2 + 500**2) / (1 + (_HERTZ / 3000) ** 4)
# A cough is strong in the first of these bands. A telephone passes both.
_MIDDLE, _HIGH = (_HERTZ >= 1000) & (_HERTZ < 2000), (_HERTZ >= 2000) & (_HERTZ < 3500)


def is_speech(frames: Sequence[Samples], probabilities: Sequence[float], sound_frames: int) -> bool:
    """Judge a sound that fills the last `sound_frames` of a stream's latest frames."""
    if sound_frames < _MIN_FRAMES or _is_mains_hum(frames[-1]):
        return False
    certain_frames = sum(probability > _CERTAIN for probability in probabilities[-sound_frames:])
    if certain_frames >= _CERTAIN_FRAMES or sound_frames >= HISTORY_FRAMES:
        return True
    return _score(np.stack(frames), probabilities, slice(-sound_frames, None)) > _MIN_SCORE


def _is_mains_hum(frame: Samples) -> bool:
    """The VAD takes the start of a buzz for a vowel, but no voice repeats at exactly 50 or 60 Hz."""
    with np.errstate(invalid="ignore"):
        return any(np.corrcoef(frame[lag:], frame[:-lag])[0, 1] > _MAINS_CORRELATION for lag in _MAINS_LAGS)


def _score(frames: Samples, probabilities: Sequence[float], sound: slice) -> float:
    """Weigh the evidence for speech. The weights are a logistic regression's, on words and coughs."""
    windowed = (frames - frames.mean(1, keepdims=True)) * _WINDOW
    spectra = np.abs(np.fft.rfft(windowed, _FFT_SAMPLES)) ** 2 + 1e-12
    correlations = np.fft.irfft(spectra * _BAND)
    energies = correlations[:, 0]
    levels = 10 * np.log10(energies)
    normalized = correlations[:, _PITCH_LAGS] / _WINDOW_CORRELATION[_PITCH_LAGS] / energies[:, None]
    periods = _PITCH_LAGS[(normalized - _OCTAVE_COST).argmax(1)]
    is_steady = np.abs(np.diff(np.log(periods), prepend=0)) < _MAX_PITCH_STEP
    steady_share, mean_probability = np.average([is_steady, probabilities], 1, np.sqrt(energies))
    log_odds = np.log((probabilities[-1] + 0.001) / (1.001 - probabilities[-1]))
    tilts = 10 * np.log10(spectra[:, _HIGH].sum(1) / spectra[:, _MIDDLE].sum(1))
    tilt_db = np.average(tilts[sound], weights=energies[sound])
    # The VAD stays sure of a word while it dies away, but soon doubts a cough.
    decay_db = min(levels[sound].max() - levels[-1], _MAX_DECAY_DB)
    burst_db = _measure_burst(levels, normalized.max(1).clip(0, 1))
    return float(
        1.1 * log_odds
        + 3.4 * mean_probability
        + 4.5 * steady_share
        + 0.12 * tilt_db
        + 0.15 * decay_db
        - 0.185 * burst_db
    )


def _measure_burst(levels: NDArray[np.float64], periodicities: NDArray[np.float64]) -> float:
    """Return the level of the loudest sound that rose abruptly and had no pitch, over the latest level."""
    is_abrupt = levels[2:] - levels[:-2] >= _BURST_RISE_DB
    # A vowel's first frame may show no pitch, but its second does.
    following = np.append(periodicities[3:], periodicities[-1])
    is_unpitched = (periodicities[2:] + following) / 2 < _BURST_PERIODICITY
    loudest = levels[2:][is_abrupt & is_unpitched].max(initial=-np.inf)
    return float(np.clip(loudest - levels[-3:].max(), *_BURST_RANGE_DB))
