"""The playback clock, with which the metrics and the benchmarks count gaps and time the first audio."""

import numpy as np
import pytest

from omnibus.playback import Playback, first_audible

RATE = 100
LOUD, SILENT = np.full(50, 0.5, np.float32), np.zeros(50, np.float32)


def play(*chunks):
    playback = Playback(0)
    for arrival, samples in chunks:
        playback.add_audio(samples, RATE, arrival)
    return playback


def test_a_gap_is_counted_only_when_playback_runs_dry():
    assert play((1.0, LOUD), (1.59, LOUD), (2.09, LOUD)).gaps == 0
    assert play((1.0, LOUD), (1.61, LOUD), (2.10, LOUD), (2.7, LOUD)).gaps == 2


def test_first_audio_is_when_the_first_audible_sample_can_play():
    late_onset = np.concatenate([SILENT[:20], LOUD])
    assert play((1.0, late_onset), (1.1, LOUD)).first_audio == pytest.approx(1.2)
    assert play((1.0, SILENT), (1.1, late_onset)).first_audio == pytest.approx(1.7)
    assert play((1.0, SILENT), (3.0, late_onset)).first_audio == pytest.approx(3.2)
    assert play((1.0, SILENT)).first_audio is None


def test_the_level_is_the_same_for_any_type_and_channel():
    samples = np.array([[0, 65, 0, 0], [-65, 0, -(2**15), 66]], np.int16)
    assert first_audible(samples) == first_audible(samples / 2**15) == 2
    assert first_audible(samples[1, 3:]) == 0
