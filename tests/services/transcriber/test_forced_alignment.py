"""Times known words on whisper-tiny, in recordings that are joined from clips of known length."""

import numpy as np
import pytest

from omnibus import OmnibusError
from tests.support.recordings import said
from tests.support.texts import EIGHT
from tests.support.transcribers import load_transcriber, run_transcriber

pytestmark = pytest.mark.real_weights


async def align(samples, words, **fields):
    """Return the times as [words, 2], having checked what holds for any audio."""
    transcript = await run_transcriber(load_transcriber(), samples, words=words, **fields)
    assert [word["word"] for word in transcript.words] == words
    assert not transcript.end.usage.output_tokens
    times = [time for word in transcript.words for time in (word["start"], word["end"])]
    assert times == sorted(times)
    assert 0 <= times[0] <= times[-1] <= len(samples) / 16_000 + 0.01
    return np.reshape(times, (-1, 2))


def join(texts, pause):
    """Return the recording, and the times at which each text's sound begins and ends."""
    clips = [np.pad(said(text), (round(pause * 16_000), 0)) for text in texts]
    offsets = np.cumsum([0, *map(len, clips[:-1])])
    spans = [np.flatnonzero(abs(clip) > 0.03 * clip.max())[[0, -1]] for clip in clips]
    return np.concatenate(clips), (spans + offsets[:, None]) / 16_000


async def test_an_entry_of_several_words_is_timed_without_its_pauses():
    entries = ["It costs", "thirty dollars,", "or maybe", "forty."]
    samples, expected = join(entries, 0.8)
    np.testing.assert_allclose(await align(samples, entries), expected, atol=0.25)


@pytest.mark.parametrize("pause", [0, 3])
async def test_a_recording_longer_than_a_window(pause):
    texts = [*EIGHT, *reversed(EIGHT)]
    samples, expected = join(texts, pause)
    times = await align(samples, " ".join(texts).split(), language="en")
    firsts = np.cumsum([0, *(len(text.split()) for text in texts[:-1])])
    np.testing.assert_allclose(times[firsts, 0], expected[:, 0], atol=0.3)


@pytest.mark.parametrize(
    ("seconds", "level", "words"),
    [
        (0.001, 0.1, ["too", "short"]),
        (0.03, 0.1, ["one", "frame"]),
        (2, 0, ["", "...", "<|endoftext|>", "nothing", " "]),
        (40, 0.1, list("你好世界")),
        (35, 0, ["silence"]),
        (1, 0.1, ["many"] * 400),
        (1, 0.1, ["long" * 500] * 5),
    ],
    ids=range(7),
)
async def test_every_word_gets_a_time_in_noise_and_silence(seconds, level, words):
    await align(np.random.default_rng(1).normal(0, level, round(seconds * 16_000)), words)


@pytest.mark.parametrize("words", [["a"] * 4097, ["a" * 16_001] * 2], ids=["count", "characters"])
async def test_too_many_words_are_refused(words):
    with pytest.raises(OmnibusError) as refused:
        await align(np.zeros(16_000), words)
    assert (refused.value.status, refused.value.param) == (400, "words")
