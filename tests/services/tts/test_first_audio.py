"""Every stage that speaks starts at its first audible sample, and keeps the pauses."""

import numpy as np
import pytest

from omnibus import Audio, Client, SpeechRequest
from omnibus.playback import first_audible
from omnibus.protocol.frames import Input
from omnibus_services.engine.runner.speech_engine import SpeechEngine
from omnibus_services.media.leading_silence import LEAD_IN_SECONDS
from omnibus_services.runtime.jobs import Listener, run_inline
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.piper import adapter as piper
from omnibus_services.tts.script import Script
from omnibus_services.tts.stage import SpeechStage
from omnibus_services.voices.voice import Voice
from tests.support.families import BY_NAME
from tests.support.speaking import synthesize
from tests.support.tts_stages import fresh_stage, short_request

SILENCE = 4000  # This is in samples.


@pytest.mark.parametrize(
    ("kind", "text", "is_kept"),
    [
        ("CustomVoice", "[pause 1.5s] Hi.", False),  # This model has no such tag.
        ("MOSS local", "[pause 1.5s] Hi.", True),
        ("MOSS local", "Hi [pause 1.5s] there.", False),
        ("Higgs v3", "<|emotion:anger|> <|prosody:long_pause|>Hi.", True),
        ("Higgs v3", "<|emotion:anger|>Hi.", False),
    ],
)
async def test_leading_silence_stays_only_where_the_text_asks_for_a_pause(monkeypatch, kind, text, is_kept):
    real = SpeechEngine.speak

    def speak(engine, *arguments, **named):
        yield Audio(samples=np.zeros(SILENCE, np.float32), sample_rate=engine.sample_rate)
        return (yield from real(engine, *arguments, **named))

    async def next_input():  # The text is not known when the request is accepted.
        return Input(text=text, last=True)

    monkeypatch.setattr(SpeechEngine, "speak", speak)
    frames = await fresh_stage(kind := BY_NAME[kind]).accept(short_request(kind, input=""), next_input)
    samples = np.concatenate([frame.samples async for frame in frames if isinstance(frame, Audio)])
    assert first_audible(samples) == (SILENCE if is_kept else round(LEAD_IN_SECONDS * kind.sample_rate))


@pytest.mark.real_weights
async def test_piper_keeps_a_soft_onset_and_the_pause_before_the_next_request():
    adapter = piper.load(ModelSpec("piper", name := "en_US-john-medium", options={"threads": 1}))
    stage, rate = SpeechStage(adapter, Client()), adapter.sample_rate(Voice(name))
    for text in ("Fresh fruit.", "Hello.", "Sit down.", "Think."):
        job = adapter.speak(SpeechRequest(input=text, seed=1), Voice(name), Script(text), Listener())
        whole = np.concatenate([frame.samples for frame in run_inline(job)[:-1]])
        sent = (await synthesize(stage, input=text, seed=1)).samples
        trimmed = first_audible(whole) - round(LEAD_IN_SECONDS * rate)
        assert trimmed > 0.02 * rate
        np.testing.assert_array_equal(sent, np.pad(whole[trimmed:], (0, trimmed)))
        # What went is 40 dB under the speech, so it held no consonant.
        assert whole[:trimmed].std() < 0.01 * whole.std()
