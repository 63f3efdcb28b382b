import numpy as np
import pytest

from omnibus_services.transcriber.window import FRAME_SAMPLES, Window


def stretch(first, probability, frames, background):
    """Return 4 s of noise at the level `background`, in which a louder sound has VAD's `probability`."""
    levels, probabilities = np.full(200, background), np.full(200, 0.06, np.float32)
    levels[50 : 50 + frames], probabilities[50 : 50 + frames] = 0.1, probability
    noise = np.random.default_rng(0).normal(size=(200, FRAME_SAMPLES))
    return Window((noise * levels[:, None]).astype(np.float32), first + np.arange(200), probabilities)


@pytest.mark.parametrize("frames", [0, 15, 100])
def test_music_of_any_length_is_kept_apart_from_speech(frames):
    music = [stretch(first, 0.7, frames, background=0.05) for first in (0, 500, 1500)]
    window = music[0] + music[1] + stretch(1000, 1, 100, background=0.05) + music[2]
    assert [len(window[start:].isolate_doubtful()) for start in (0, 400, 600)] == [400, 200, 200]


def test_a_faint_word_in_a_quiet_room_stays_with_the_speech_around_it():
    window = stretch(0, 0.4, 15, background=0.001) + stretch(500, 1, 100, background=0.001)
    assert len(window.isolate_doubtful()) == 400


@pytest.mark.parametrize(
    ("probability", "frames", "background", "expected"),
    [(0.7, 25, 0.001, True), (0.7, 25, 0.05, False), (0.7, 100, 0.001, False), (0.4, 25, 0.001, False)],
    ids=["word", "note", "phrase of music", "bark"],
)
def test_a_lone_word_is_clear_speech(probability, frames, background, expected):
    assert stretch(0, probability, frames, background).has_clear_speech == expected
