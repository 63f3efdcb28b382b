"""Kokoro's pauses, loudness, word times and IPA, on its real weights."""

import numpy as np
import pytest

from omnibus import Audio, Client
from omnibus.errors import OmnibusError
from omnibus.protocol.frames import Text
from omnibus_services.media.limiter import CEILING
from omnibus_services.media.loudness import TARGET_LUFS, integrated_loudness
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from tests.support.checkpoints import kokoro
from tests.support.recordings import saved
from tests.support.sound import transcribe, words_of

pytestmark = pytest.mark.real_weights

RATE = 24_000


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = kokoro.checkpoint(tmp_path_factory.mktemp("kokoro"))
    spec = ModelSpec("kokoro", str(folder), options={"threads": 1})
    return family_of(spec.source).load(spec, Client())


async def speak(stage, text, **fields):
    """Return the chunks of audio, and the words' times."""
    frames = [frame async for frame in await stage.accept({"input": text, **fields}, None)]
    words = [word for frame in frames if isinstance(frame, Text) for word in frame.words]
    return [frame.samples for frame in frames if isinstance(frame, Audio)], words


def silences(chunks):
    """Return the start and end of each stretch that is 35 dB below the loudest, in steps of 10 ms."""
    samples = np.concatenate(chunks)
    powers = np.square(samples[: len(samples) // 240 * 240]).reshape(-1, 240).mean(1)
    is_quiet = powers < powers.max() * 10**-3.5
    return np.flatnonzero(np.diff(is_quiet, prepend=False, append=False)).reshape(-1, 2) / 100


async def test_a_clause_in_several_windows_has_no_pause(stage):
    text = "The old keeper climbed the narrow stairs every single evening to polish the great lamp"
    chunks, _ = await speak(stage, text, voice="bf_emma")
    assert sum(len(chunk) > RATE / 2 for chunk in chunks) >= 3
    assert np.diff(silences(chunks)).max() < 0.2
    assert words_of(transcribe(saved(np.concatenate(chunks), RATE))) == words_of(text)


async def test_pauses_follow_the_punctuation_and_the_words_lie_between_them(stage):
    chunks, words = await speak(stage, "When the rain had stopped, we paid $30. Good!", word_timestamps=True)
    assert " ".join(word["word"] for word in words) == "When the rain had stopped, we paid $30. Good!"
    comma, stop, end = (pause for pause in silences(chunks) if pause[1] - pause[0] > 0.12)
    assert comma[1] - comma[0] < 0.4 < stop[1] - stop[0] < 0.55
    assert end[1] - end[0] == pytest.approx(stop[1] - stop[0], abs=0.1)
    times = [words[0]["start"], words[4]["end"], words[5]["start"], words[7]["end"], words[8]["start"]]
    assert [*times, words[8]["end"]] == pytest.approx([0, *comma, *stop, end[0]], abs=0.08)


@pytest.mark.parametrize("voice", [*kokoro.VOICES, "af_bella+am_michael"])
async def test_every_voice_is_at_the_target_and_never_clips(stage, voice):
    samples = np.concatenate((await speak(stage, "Yes.", voice=voice))[0])
    assert integrated_loudness(samples, RATE) == pytest.approx(TARGET_LUFS, abs=1)
    assert np.abs(samples).max() <= CEILING


async def test_a_word_is_said_as_its_ipa_in_either_alphabet(stage):
    (ipa, words), (own, _) = [
        await speak(stage, f"I like [cats](/{sounds}/).", word_timestamps=True)
        for sounds in ("təˈmeɪtoʊz", "təmˈAtOz")
    ]
    np.testing.assert_array_equal(np.concatenate(ipa), np.concatenate(own))
    assert words_of(transcribe(saved(np.concatenate(ipa), RATE))) == ["i", "like", "tomatoes"]
    assert [word["word"] for word in words] == ["I", "like", "cats."]


async def test_ipa_that_the_voice_cannot_say_is_refused_before_the_request_queues(stage):
    with pytest.raises(OmnibusError, match="no sound for"):
        await stage.accept({"input": "[click](/ʘa/)"}, None)
