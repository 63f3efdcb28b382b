"""The expected levels are those that BS.1770 and EBU Tech 3341 give, less 3 LU for one channel."""

import numpy as np
import pytest

from omnibus_services.media.loudness import TARGET_LUFS, gain_to_target, integrated_loudness


def tone(dbfs, seconds, rate=24_000, hertz=997):
    times = np.arange(round(seconds * rate)) / rate
    return (10 ** (dbfs / 20) * np.sin(2 * np.pi * hertz * times)).astype(np.float32)


@pytest.mark.parametrize("rate", [8000, 22_050, 48_000, 96_000])
def test_a_full_scale_tone_has_the_standards_level(rate):
    assert integrated_loudness(tone(0, 2, rate), rate) == pytest.approx(-3.01, abs=0.02)


def test_high_tones_count_for_more_and_low_ones_for_less():
    low, high = (integrated_loudness(tone(0, 2, hertz=hertz), 24_000) for hertz in (38, 8000))
    assert (low, high) == pytest.approx((-3.7 - 6, -3.7 + 4), abs=0.15)


def test_quiet_parts_are_gated_out():
    parts = [tone(-72, 2), tone(-36, 2), tone(-23, 12), tone(-36, 2), tone(-72, 2)]
    assert integrated_loudness(np.concatenate(parts), 24_000) == pytest.approx(-26, abs=0.15)


def test_the_gain_reaches_the_target_even_for_audio_shorter_than_a_block():
    short = tone(-40, 0.2)
    gain = gain_to_target(integrated_loudness(short, 24_000))
    assert integrated_loudness(short * gain, 24_000) == pytest.approx(TARGET_LUFS, abs=0.01)


@pytest.mark.parametrize("length", [0, 24_000])
def test_silence_gets_no_gain(length):
    assert gain_to_target(integrated_loudness(np.zeros(length, np.float32), 24_000)) == 1
