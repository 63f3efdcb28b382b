"""A family without durations has its words timed on the stack's transcriber.

Real Piper stands for such a family, since its own durations then tell where each word truly starts.
"""

from dataclasses import replace

import numpy as np
import pytest

from omnibus import Audio, Client, End, OmnibusError, Text
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.stage import SpeechStage
from tests.support.families import BY_NAME
from tests.support.processes import Site
from tests.support.texts import EIGHT
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import fresh_stage, short_request

pytestmark = pytest.mark.real_weights

TEXT = f"{EIGHT[0]} It costs $30. [pause:1s] {EIGHT[1]}\n\n[rate:1.5] {EIGHT[2]} {EIGHT[3]}"
WORDS = TEXT.replace("[pause:1s]", "").replace("[rate:1.5]", "").split()


@pytest.fixture(scope="module")
def whisper_site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("aligned")) as site:
        site.worker("openai/whisper-base")
        yield site


@pytest.fixture(scope="module")
def piper():
    return adapter_of(family_of("piper").load(ModelSpec("piper", "piper"), Client()))


async def speak(adapter, nats, **fields):
    async with Client(nats) as client:
        stream = await SpeechStage(adapter, client).accept(fields | {"word_timestamps": True}, None)
        *frames, end = [frame async for frame in stream]
    assert isinstance(end, End)
    samples = np.concatenate([frame.samples for frame in frames if isinstance(frame, Audio)])
    return samples, [word for frame in frames if isinstance(frame, Text) for word in frame.words], end


async def test_aligned_words_start_where_the_models_own_durations_put_them(whisper_site, piper, monkeypatch):
    fields = {"input": TEXT, "seed": 1, "speed": 0.9, "allow_voice_tags": True}
    samples, own, _ = await speak(piper, whisper_site.nats, **fields)
    real, untimed = piper.speak, {"word_timestamps": False}
    monkeypatch.setattr(
        piper, "speak", lambda request, *rest: real(request.model_copy(update=untimed), *rest)
    )
    monkeypatch.setattr(piper, "capabilities", replace(piper.capabilities, times_words=False))
    same_samples, aligned, _ = await speak(piper, whisper_site.nats, **fields)
    assert np.array_equal(samples, same_samples)
    assert [word["word"] for word in aligned] == [word["word"] for word in own] == WORDS
    assert {word["voice"] for word in aligned} == {"en_US-ljspeech-medium"}
    offsets = np.abs([ours["start"] - theirs["start"] for ours, theirs in zip(own, aligned, strict=True)])
    assert np.mean(offsets <= 0.15) >= 0.95, offsets


async def test_an_autoregressive_family_gets_a_time_for_every_word(whisper_site):
    kind = BY_NAME["CustomVoice"]
    fields = short_request(kind, input="Pay **$30** now.", max_new_tokens=12)
    _, words, end = await speak(adapter_of(fresh_stage(kind, ends=False)), whisper_site.nats, **fields)
    assert [word["word"] for word in words] == ["Pay", "$30", "now."]
    times = [word[key] for word in words for key in ("start", "end")]
    assert times == sorted(times)
    assert times[-1] <= end.usage.audio_seconds + 0.02


async def test_with_no_transcriber_the_request_is_refused(site, piper, monkeypatch):
    monkeypatch.setattr(piper, "capabilities", replace(piper.capabilities, times_words=False))
    with pytest.raises(OmnibusError, match="transcriber") as refusal:
        await speak(piper, site.nats, input="Hello.")
    assert (refusal.value.status, refusal.value.param) == (400, "word_timestamps")
