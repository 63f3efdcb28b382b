"""The playback clock, through the listener with which the benchmarks count gaps."""

from tests.benchmarks.listeners import Heard


def test_a_gap_is_counted_only_when_playback_runs_dry():
    assert Heard(0, [(1.0, 0.5), (1.59, 0.5), (2.09, 0.5)]).gaps == 0
    assert Heard(0, [(1.0, 0.5), (1.61, 0.5), (2.10, 0.5), (2.7, 0.5)]).gaps == 2
