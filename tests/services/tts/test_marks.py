"""The stage follows pauses, voices and rates for any family."""

import numpy as np
import pytest

from omnibus import Client
from omnibus_services.tts.stage import SpeechStage
from tests.support.speaking import expect_refusal, synthesize
from tests.support.stand_ins import RATE, WORD, Tone


@pytest.fixture(scope="module")
def stage():
    return SpeechStage(Tone(), Client())


async def seconds_of(stage, text, **fields):
    speech = await synthesize(stage, input=text, **fields)
    assert speech.end.usage.audio_seconds == pytest.approx(len(speech.samples) / RATE)
    return len(speech.samples) / RATE


async def test_a_pause_is_silence_of_its_length_even_at_the_start(stage):
    speech = await synthesize(stage, input="[pause:0.5s]one [pause:1.25s] two")
    expected = np.concatenate([np.zeros(RATE // 2), WORD, np.zeros(RATE * 5 // 4), WORD])
    assert np.array_equal(speech.samples, expected)


async def test_a_paragraph_follows_speed_and_a_marked_pause_does_not(stage):
    assert await seconds_of(stage, "one\n\ntwo", speed=2) == pytest.approx(0.55, abs=0.03)
    assert await seconds_of(stage, "one [pause:2s] two", speed=2) == pytest.approx(2.25, abs=0.03)


async def test_voices_and_rates_change_within_a_request(stage):
    fields = {"allow_voice_tags": True, "voice_aliases": {"Slow": {"voice": "plain", "rate": 0.5}}}
    speech = await synthesize(stage, input="[voice:nova]one [voice:] two", **fields)
    assert np.array_equal(speech.samples, np.concatenate([WORD / 2, WORD]))
    assert await seconds_of(stage, "a b [rate:2] c d e f [voice:slow] g h", **fields) == pytest.approx(
        2, abs=0.06
    )
    assert await seconds_of(stage, "a b", voice="slow", **fields) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": "fail. [pause:61s]"}, "input"),
        ({"input": "fail. [rate:3] b", "speed": 2}, "input"),
        ({"input": "fail. <b", "ssml": True}, "input"),
        ({"input": "fail. " + "".join(f"[voice:{number}]" for number in range(40))}, "input"),
    ],
)
async def test_a_bad_mark_is_refused_before_any_speech(stage, fields, param):
    assert (await expect_refusal(stage, fields, allow_voice_tags=True))[0] == param
