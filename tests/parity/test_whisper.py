"""Compares the transcriber stage with transformers and with known speech, on whisper-tiny."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from omnibus import Client
from omnibus.transcripts import Transcript
from omnibus_services.engine.runner.model_runner import DecodeRunner
from omnibus_services.registry import family_of
from omnibus_services.runtime import scheduler
from omnibus_services.spec import ModelSpec
from omnibus_services.transcriber.whisper import adapter
from tests.support.hardware import each_device
from tests.support.pacing import wait_for_event_loop
from tests.support.recordings import hum, said, saved
from tests.support.sound import load_whisper_pipeline, word_error_rate, words_of
from tests.support.texts import EIGHT, PARAGRAPH
from tests.support.transcribers import load_transcriber
from tests.support.transcribers import run_transcriber as transcribe

pytestmark = pytest.mark.real_weights
MODEL = "openai/whisper-tiny"


def load(device="cpu", dtype=None):
    return family_of(MODEL).load(ModelSpec("ears", MODEL, device, dtype), Client())


@pytest.fixture(scope="module")
def stage():
    return load_transcriber(MODEL)


def run_reference(samples, **settings):
    return load_whisper_pipeline()(samples, generate_kwargs={"num_beams": 1}, **settings)


@pytest.fixture(scope="module")
def clips():
    """Three clips leave one row of padding in a bucket of four."""
    return [said(text) for text in EIGHT[:3]]


@pytest.fixture(scope="module")
def expected_texts(clips):
    return [run_reference(clip)["text"].strip() for clip in clips]


async def transcribe_together(stage, clips, **fields):
    """Return each clip's text. All are accepted first, so that none has finished before the last arrives."""
    streams = [await stage.accept({"file": saved(clip, subtype="FLOAT"), **fields}, None) for clip in clips]
    return [transcript.text for transcript in await asyncio.gather(*map(Transcript.of, streams))]


async def test_the_text_equals_transformers_alone_and_in_a_batch(stage, clips, expected_texts, monkeypatch):
    rows, decode, loop = [], DecodeRunner.__call__, asyncio.get_running_loop()

    def count_rows(self, slots, *inputs):
        rows.append(len(slots))
        wait_for_event_loop(loop)
        return decode(self, slots, *inputs)

    monkeypatch.setattr(DecodeRunner, "__call__", count_rows)
    monkeypatch.setattr(scheduler, "OFFLINE_DEADLINE_SECONDS", 60)  # Jobs then take turns at any speed.
    assert (await transcribe(stage, clips[0])).text == expected_texts[0]
    assert await transcribe_together(stage, clips) == expected_texts
    assert max(rows) > 1


@each_device
async def test_padded_decode_steps_give_the_same_text(clips, expected_texts, monkeypatch, device):
    real = adapter.choose_placement
    monkeypatch.setattr(
        adapter, "choose_placement", lambda *given, **more: replace(real(*given, **more), graphs=True)
    )
    texts = await transcribe_together(load(device, "float32"), clips, timestamp_granularities=["word"])
    assert texts == expected_texts


async def test_segments_have_the_times_of_transformers(stage):
    expected = run_reference(said(PARAGRAPH), return_timestamps=True)["chunks"]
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
