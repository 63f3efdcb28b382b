"""The leveller brings a stream to the target loudness, smoothly and however it is chunked."""

import numpy as np
import pytest

from omnibus_services.media.leveller import Leveller
from omnibus_services.media.loudness import TARGET_LUFS, gain_to_target, integrated_loudness

RATE = 22_050
NOISE = np.random.default_rng(0).uniform(0.5, 1, 6 * RATE).astype(np.float32) * np.resize([1, -1], 6 * RATE)
NOISE = NOISE.astype(np.float32)
GAIN = gain_to_target(integrated_loudness(NOISE, RATE))


@pytest.mark.parametrize("error_db", [-3.5, 3.5])
def test_a_gain_that_is_off_is_corrected_without_a_step(error_db):
    output = Leveller(GAIN * 10 ** (error_db / 20), RATE).process(NOISE)
    assert integrated_loudness(output, RATE) == pytest.approx(TARGET_LUFS, abs=1.2)
    assert np.abs(np.diff(np.log(output / NOISE))).max() < 1e-4


def test_chunks_change_nothing():
    leveller = Leveller(1, RATE)
    chunks = [leveller.process(chunk) for chunk in np.split(NOISE, [1, 8820, 8821, 30_000, 30_000])]
    assert np.array_equal(np.concatenate(chunks), Leveller(1, RATE).process(NOISE))


def test_a_pause_does_not_raise_the_gain():
    leveller = Leveller(GAIN, RATE)
    leveller.process(NOISE / 100)
    assert np.array_equal(leveller.process(NOISE[:100]), NOISE[:100] * np.float32(GAIN))
