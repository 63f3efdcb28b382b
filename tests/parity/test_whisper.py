"""The transcriber stage beside transformers, on whisper-tiny."""

import asyncio
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import transformers

from omnibus import Client
from omnibus.transcripts import Transcript
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from omnibus_services.transcriber.whisper import adapter
from omnibus_services.transcriber.whisper.decoding import WindowDecoder
from tests.support.hardware import each_device
from tests.support.recordings import hum, said, saved
from tests.support.sound import word_error_rate, words_of
from tests.support.texts import EIGHT, PARAGRAPH

pytestmark = pytest.mark.real_weights
MODEL = "openai/whisper-tiny"


def load(device="cpu", dtype=None):
    return family_of(MODEL).load(ModelSpec("ears", MODEL, device, dtype), Client())


@pytest.fixture(scope="module")
def stage():
    return load()


@cache
def peer():
    return transformers.pipeline(
        "automatic-speech-recognition", MODEL, device="cpu", generate_kwargs={"num_beams": 1}
    )


def theirs(samples, **settings):
    return peer()(samples, generate_kwargs={"num_beams": 1}, **settings)


async def transcribe(stage, samples, **fields):
    return await Transcript.of(await stage.accept({"file": saved(samples, subtype="FLOAT"), **fields}, None))


async def test_clips_share_steps_and_give_the_text_of_transformers(stage, monkeypatch):
    clips, rows, real = [said(text) for text in EIGHT[:4]], [], WindowDecoder._decode_step
    expected = [theirs(clip)["text"].strip() for clip in clips]
    monkeypatch.setattr(
        stage._transcriber._decoder._decode_runner,
        "_run",
        lambda batch, *inputs: (
            rows.append(len(batch.slots)) or real(stage._transcriber._decoder, batch, *inputs)
        ),
    )
    assert (await transcribe(stage, clips[0])).text == expected[0]
    assert [
        result.text for result in await asyncio.gather(*(transcribe(stage, clip) for clip in clips))
    ] == expected
    assert max(rows) > 1


@each_device
async def test_padded_steps_give_the_same(stage, monkeypatch, device):
    real = adapter.choose_placement
    monkeypatch.setattr(
        adapter, "choose_placement", lambda *given, **more: replace(real(*given, **more), graphs=True)
    )
    padded, clips = load(device, "float32"), [said(text) for text in EIGHT[:3]]
    results = [
        await asyncio.gather(*(transcribe(each, clip, timestamp_granularities=["word"]) for clip in clips))
        for each in (stage, padded)
    ]
    assert [result.text for result in results[0]] == [result.text for result in results[1]]


async def test_segments_have_the_times_of_transformers(stage):
    expected = theirs(said(PARAGRAPH), return_timestamps=True)["chunks"]
    segments = (await transcribe(stage, said(PARAGRAPH), timestamp_granularities=["segment"])).segments
    assert len(segments) > 1
    assert [segment["text"] for segment in segments] == [chunk["text"] for chunk in expected]
    np.testing.assert_allclose(
        [(s["start"], s["end"]) for s in segments], [c["timestamp"] for c in expected], atol=0.3
    )


async def test_words_are_timed_where_they_were_said(stage):
    phrases, pause = (
        ["Good morning.", "Yellow flowers grow here.", "Thank you."],
        np.zeros(16_000, np.float32),
    )
    pieces = [piece for phrase in phrases for piece in (pause, said(phrase))]
    edges = np.cumsum(list(map(len, pieces))) / 16_000
    words = (await transcribe(stage, np.concatenate(pieces), timestamp_granularities=["word"])).words
    assert [word["word"].lower() for word in words] == words_of(" ".join(phrases))
    times = [time for word in words for time in (word["start"], word["end"])]
    assert times == sorted(times)
    np.testing.assert_allclose([times[at] for at in (0, 3, 4, 11, 12, 15)], edges, atol=0.35)


@pytest.mark.parametrize("pause", [0, 0.8])
async def test_a_long_recording_loses_and_repeats_no_word(stage, pause):
    """Without pauses, the sentences are butted together, so that a window must end within speech."""
    texts = [*EIGHT, PARAGRAPH, *reversed(EIGHT)]
    pieces = [np.pad(said(text), (0, int(pause * 16_000))) for text in texts]
    transcript = await transcribe(stage, np.concatenate(pieces))
    assert transcript.end.usage.audio_seconds == sum(map(len, pieces)) / 16_000 > 61
    assert len(words_of(transcript.text)) == pytest.approx(len(words_of(" ".join(texts))), abs=1)
    assert word_error_rate(" ".join(texts), transcript.text) < 0.04
    times = [time for segment in transcript.segments for time in (segment["start"], segment["end"])]
    assert times == sorted(times)


async def test_silence_and_steady_noise_give_no_text_and_hide_no_speech(stage):
    white = np.random.default_rng(1).normal(size=40 * 16_000).astype(np.float32)
    dull = np.convolve(white, np.ones(8, np.float32) / 8)
    for noise in (0 * white, 0.001 * white, 0.2 * white, 0.1 * dull, hum(5, hertz=50)[:, 0], white[:50] / 9):
        assert (await transcribe(stage, noise)).text == ""
    late = 0.003 * white
    late[35 * 16_000 :][: len(said(EIGHT[3]))] += said(EIGHT[3])
    assert words_of((await transcribe(stage, late)).text) == words_of(EIGHT[3])
    assert words_of((await transcribe(stage, said(EIGHT[3]) / 100)).text) == words_of(EIGHT[3])


async def test_speech_in_loud_hiss_is_heard(stage):
    speech = np.pad(said(EIGHT[3]), 8000)
    hiss = np.random.default_rng(1).normal(0, speech.std(), len(speech))
    assert word_error_rate(EIGHT[3], (await transcribe(stage, speech + hiss)).text) < 0.3


async def test_subtitles_begin_and_end_with_their_speech(stage):
    first, second = np.pad(said(EIGHT[3]), (12 * 16_000, 0)), np.pad(said(EIGHT[2]), (8 * 16_000, 0))
    segments = (await transcribe(stage, np.concatenate([first, second, np.zeros(80_000)]))).segments
    end = len(first) / 16_000
    expected = [(12, end), (end + 8, end + len(second) / 16_000)]
    np.testing.assert_allclose([(s["start"], s["end"]) for s in segments], expected, atol=0.4)


async def test_a_prompt_sets_a_spelling(stage):
    clip = said("My name is Katherine, and I live in the city.")
    for name in ("Kathryn", "Catherine"):
        assert name in (await transcribe(stage, clip, prompt=f"Hello, {name}. This is {name}.")).text
