import numpy as np
import pytest

from omnibus_services.media.limiter import CEILING, Limiter

RATE = 24_000


def limit(samples, cuts=(), rate=RATE):
    limiter = Limiter(rate)
    return np.concatenate([*map(limiter.process, np.split(samples, cuts)), limiter.finish()])


@pytest.mark.parametrize("seed", range(20))
def test_any_audio_in_any_chunks_keeps_its_length_and_stays_under_the_ceiling(seed):
    random = np.random.default_rng(seed)
    rate, length = random.choice([8000, 22_050, 48_000]), random.choice([1, 30, 5000, 40_000])
    samples = (random.standard_t(3, length) * random.choice([0.03, 0.3, 10])).astype(np.float32)
    whole = limit(samples, rate=rate)
    assert (whole.shape, whole.dtype) == (samples.shape, np.float32)
    assert np.abs(whole).max() <= CEILING
    np.testing.assert_array_equal(limit(samples, np.sort(random.integers(0, length, 60)), rate), whole)


def test_only_the_audio_around_a_peak_is_turned_down_and_that_smoothly():
    samples = np.full(RATE, 0.25, np.float32)
    samples[6000] = 1.5
    gains = limit(samples) / samples
    assert (gains[:5900] == 1).all() and (gains[9000:] == 1).all()
    assert gains.argmin() == 6000
    assert np.abs(np.diff(gains)).max() < 0.01


def test_a_loud_tone_is_not_distorted():
    tone = (5 * np.sin(2 * np.pi * 120 * np.arange(2 * RATE) / RATE)).astype(np.float32)
    power = np.abs(np.fft.rfft(limit(tone)[RATE // 2 :][:RATE])) ** 2
    assert power[120] > 0.9999 * power.sum()
