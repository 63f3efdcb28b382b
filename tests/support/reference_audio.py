"""Synthetic reference audio for the models that clone a voice."""

import io
from functools import cache

import numpy as np
import soundfile


@cache
def make_reference_audio(rate, seconds=1.3, pitch=140, hiss=0):
    """Return a WAV file of a vowel-like sound whose pitch glides."""
    time = np.arange(int(rate * seconds)) / rate
    phase = 2 * np.pi * pitch * (time + 0.2 * time**2)
    sound = sum(np.sin(n * phase) / n for n in range(1, 20)) * (0.2 + 0.1 * np.sin(17 * time))
    sound += np.random.default_rng(0).uniform(-hiss, hiss, len(sound))
    soundfile.write(file := io.BytesIO(), sound, rate, format="WAV")
    return file.getvalue()
