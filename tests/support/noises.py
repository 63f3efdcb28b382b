"""Makes the sounds of a room that are not speech, each from a seed."""

import numpy as np


def _shaped(rng, seconds, rate, gain):
    """Return noise of unit power, whose spectrum has the shape `gain(hertz)`."""
    length = int(seconds * rate)
    noise = np.fft.irfft(
        np.fft.rfft(rng.normal(size=length)) * gain(np.fft.rfftfreq(length, 1 / rate)), length
    )
    return noise / noise.std()


def _times(seconds, rate):
    return np.arange(int(seconds * rate)) / rate


def _repeated(rng, rate, make, count, gaps):
    return np.concatenate(
        [part for _ in range(count) for part in (make(), np.zeros(int(rng.uniform(*gaps) * rate)))]
    )


def room(seconds, rate, db=-60, seed=0):
    """Return what a microphone picks up when nobody speaks."""
    noise = _shaped(np.random.default_rng(seed), seconds, rate, lambda hertz: (hertz + 100) ** -0.5)
    return (noise * 10 ** (db / 20)).astype(np.float32)


def cough(rng, rate):
    """A cough is a burst of air through the vocal tract's resonances, which dies away."""
    formants = rng.uniform((300, 1200, 2300), (700, 1900, 3400))

    def burst():
        seconds = rng.uniform(0.25, 0.45)
        air = _shaped(rng, seconds, rate, lambda f: sum(1 / (1 + ((f - at) / 180) ** 2) for at in formants))
        times = _times(seconds, rate)
        return air * np.minimum(times / 0.01, 1) * np.exp(-times / (seconds / 3))

    return _repeated(rng, rate, burst, rng.integers(1, 4), (0.05, 0.3))


def click(rng, rate):
    return rng.normal(size=len(times := _times(0.03, rate))) * np.exp(-times / rng.uniform(0.0005, 0.004))


def typing(rng, rate):
    return _repeated(rng, rate, lambda: click(rng, rate) * rng.uniform(0.4, 1), 12, (0.03, 0.2))


def knock(rng, rate):
    times, modes = _times(0.15, rate), rng.uniform(90, 900, 5)
    ring = sum(np.sin(2 * np.pi * hertz * times) for hertz in modes) * np.exp(
        -times / rng.uniform(0.015, 0.04)
    )
    return _repeated(rng, rate, lambda: ring, 3, (0.02, 0.1))


def hum(rng, rate):
    times, mains = _times(2, rate), rng.choice((50, 60, 100, 120))
    return sum(np.sin(2 * np.pi * mains * n * times) * rng.uniform(0.2, 1) / n for n in range(1, 12))


def hiss(rng, rate):
    tilt = rng.uniform(-1, 0)
    return _shaped(rng, 2, rate, lambda hertz: (hertz + 50) ** tilt)


def breath(rng, rate):
    seconds, centre = rng.uniform(0.4, 1), rng.uniform(800, 2500)
    air = _shaped(rng, seconds, rate, lambda hertz: 1 / (1 + ((hertz - centre) / 900) ** 2))
    return air * np.hanning(len(air))


def beep(rng, rate):
    tones = rng.choice((697, 770, 852, 941)), rng.choice((1209, 1336, 1477))
    return _repeated(
        rng, rate, lambda: sum(np.sin(2 * np.pi * f * _times(0.2, rate)) for f in tones), 3, (0.05, 0.2)
    )


def clap(rng, rate):
    times = _times(0.3, rate)
    slap = _shaped(rng, 0.3, rate, lambda hertz: 1 / (1 + ((hertz - 1500) / 1200) ** 2))
    return _repeated(rng, rate, lambda: slap * np.exp(-times / rng.uniform(0.01, 0.06)), 2, (0, 0.2))


def rustle(rng, rate):
    paper = _shaped(rng, 1.5, rate, lambda hertz: hertz / (hertz + 2000))
    return paper * np.abs(_shaped(rng, 1.5, rate, lambda hertz: hertz < 15))


KINDS = (cough, click, typing, knock, hum, hiss, breath, beep, clap, rustle)


def noise(kind, rate, seed):
    """Return one sound of a kind, with its peak between -30 and -3 dBFS."""
    rng = np.random.default_rng(seed)
    samples = kind(rng, rate)
    return (samples / np.abs(samples).max() * 10 ** (rng.uniform(-30, -3) / 20)).astype(np.float32)
