"""Kokoro's windows and pauses, on made-up sentences whose decoder returns their harmonic source."""

import numpy as np
import pytest

from omnibus_services.media.loudness import TARGET_LUFS, integrated_loudness
from omnibus_services.tts.kokoro.network import SAMPLE_RATE, SAMPLES_PER_FRAME, EncodedSentence
from omnibus_services.tts.kokoro.pauses import pause_after, shorten_unmarked_pauses
from omnibus_services.tts.kokoro.windows import (
    ENCODER_SHARE,
    REAL_TIME_FACTOR,
    WindowedSentence,
    WindowPlanner,
)

OPENING, CLOSING, SILENT = 14, 20, -60


def encoded(decibels, durations=None):
    """Build a tone with these levels by frame, between the model's silences. A phoneme has two frames."""
    levels = np.concatenate([[SILENT] * OPENING, decibels, [SILENT] * CLOSING])
    tone = np.sin(2 * np.pi * 1000 * np.arange(len(levels) * SAMPLES_PER_FRAME) / SAMPLE_RATE)
    source = (0.3 * tone * np.repeat(10 ** (levels / 20), SAMPLES_PER_FRAME)).astype(np.float32)
    energy = np.repeat(levels / 4.7, 2)[None, None]
    ends = np.cumsum([OPENING + 2, *(durations or [2] * (len(decibels) // 2)), CLOSING - 2])
    return EncodedSentence(None, ends, levels[None, None], energy, energy, source[None, :, None])


def speak(sentence, planner, run=lambda window: window.source.ravel()):
    return [sentence.decode(run, length) for length in planner.lengths(sentence)]


@pytest.mark.parametrize("seed", range(5))
def test_windows_at_any_levels_join_into_the_whole_at_the_target(seed):
    random = np.random.default_rng(seed)
    whole = encoded(random.uniform(-12, 0, 400) - np.linspace(0, 6, 400))
    windows = speak(
        WindowedSentence(whole, 0.4),
        WindowPlanner(32),
        lambda window: window.source.ravel() * random.uniform(0.5, 2),
    )
    assert len(windows) > 3
    speech, pause = np.split(np.concatenate(windows), [400 * SAMPLES_PER_FRAME])
    assert len(pause) == 0.4 * SAMPLE_RATE and not pause.any()
    assert integrated_loudness(np.concatenate(windows), SAMPLE_RATE) == pytest.approx(TARGET_LUFS, abs=0.1)
    expected = whole.source.ravel()[OPENING * SAMPLES_PER_FRAME :][: len(speech)]
    expected = expected * speech.std() / expected.std()
    np.testing.assert_allclose(speech[120:-120], expected[120:-120], rtol=0.03, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_playback_has_no_gap_at_the_planned_speed(seed):
    random, planner = np.random.default_rng(seed), WindowPlanner(32)
    now, played_until = 0.0, None  # Both are in frames.

    def run(window):
        nonlocal now
        now += REAL_TIME_FACTOR * window.frames
        return window.source.ravel()

    for _ in range(4):
        sentence = WindowedSentence(encoded(random.uniform(-20, 0, 2 * random.integers(60, 300))), 0.4)
        now += REAL_TIME_FACTOR * ENCODER_SHARE * sentence.encoded.frames
        for length in planner.lengths(sentence):
            frames = len(sentence.decode(run, length)) / SAMPLES_PER_FRAME
            assert played_until is None or now <= played_until + 1e-6
            played_until = (played_until or now) + frames


def test_without_a_first_piece_no_sentence_is_cut():
    planner = WindowPlanner(None)
    for frames in (10, 700):
        assert len(speak(WindowedSentence(encoded(np.zeros(frames)), 0), planner)) == 1


@pytest.mark.parametrize(("phonemes", "frames"), [("a b", 6), ("a,b", 20)])
def test_a_long_pause_is_shortened_unless_the_text_marks_it(phonemes, frames):
    weak_sound = [-36] * 3
    sentence = encoded([0] * 10 + [-55] * 17 + weak_sound + [0] * 10, [10, 17, 13])
    sentence = shorten_unmarked_pauses(sentence, phonemes)
    assert sentence.frames == sentence.ends[-1] == OPENING + 20 + frames + CLOSING
    edges = WindowedSentence(sentence, 0).phoneme_edges(phonemes) * 40
    assert edges == pytest.approx([0, 10, 10 + frames - len(weak_sound), 20 + frames])


@pytest.mark.parametrize(
    ("text", "seconds"), [('He said "go."', 0.4), ("Wait…", 0.4), ("(Well,)", 0.25), ("He said", 0), ("", 0)]
)
def test_the_closing_mark_sets_the_pause(text, seconds):
    assert pause_after(text) == seconds
