"""The pieces of a long recording run as a batch, on whisper-tiny."""

import asyncio
from contextlib import aclosing, contextmanager

import numpy as np
import pytest

from omnibus import Client
from omnibus.transcripts import Transcript
from omnibus_services.engine.runner.engine import Engine
from omnibus_services.registry import family_of
from omnibus_services.runtime import scheduler
from omnibus_services.spec import ModelSpec
from omnibus_services.transcriber.whisper.decoding import WindowDecoder
from tests.support.recordings import said, saved
from tests.support.sound import word_error_rate
from tests.support.texts import EIGHT
from tests.support.transcribers import load_transcriber, run_transcriber

pytestmark = pytest.mark.real_weights
MODEL = "openai/whisper-tiny"


def load(max_batch):
    return family_of(MODEL).load(ModelSpec("ears", MODEL, "cpu", options={"max_batch": max_batch}), Client())


def speech(seconds):
    return np.resize(np.concatenate([np.pad(said(text), (0, 16_000)) for text in EIGHT]), seconds * 16_000)


@pytest.fixture
def slots_in_use(monkeypatch):
    """Lists how many slots are in use, whenever that changes."""
    counts, claim = [0], Engine.claim_slot

    @contextmanager
    def count(self):
        with claim(self) as slot:
            counts.append(counts[-1] + 1)
            try:
                yield slot
            finally:
                counts.append(counts[-1] - 1)

    monkeypatch.setattr(Engine, "claim_slot", count)
    return counts


async def test_pieces_share_steps_and_give_the_segments_that_they_give_in_turn(monkeypatch):
    rows, step = [], Engine.step

    def count_rows(self, sequences, run_ahead):
        rows.append(len(sequences))
        step(self, sequences, run_ahead)

    monkeypatch.setattr(Engine, "step", count_rows)
    monkeypatch.setattr(scheduler, "OFFLINE_DEADLINE_SECONDS", 60)  # Jobs then take turns at any speed.
    fields = {"timestamp_granularities": ["segment", "word"]}
    in_turn = await run_transcriber(load(1), speech(65), **fields)
    assert max(rows) == 1
    batched = await run_transcriber(load_transcriber(), speech(65), **fields)
    assert max(rows) > 1
    assert (batched.text, batched.words, batched.end) == (in_turn.text, in_turn.words, in_turn.end)
    assert [segment["id"] for segment in batched.segments] == list(range(len(in_turn.segments)))


async def test_long_recordings_leave_slots_free_and_give_theirs_back_when_cancelled(slots_in_use):
    stage, request = load(3), {"file": saved(speech(200)), "language": "en"}
    for count in (1, 2):
        streams = [await stage.accept(request, None) for _ in range(count)]
        async with aclosing(streams[0]), aclosing(streams[-1]):
            await asyncio.gather(*map(anext, streams))
        assert (max(slots_in_use), slots_in_use[-1]) == (2, 0)
    assert word_error_rate(EIGHT[3], (await run_transcriber(stage, said(EIGHT[3]))).text) == 0


async def test_a_piece_in_doubt_keeps_the_language_of_one_that_is_still_running(monkeypatch):
    stage, encode, windows = load_transcriber(), WindowDecoder.encode, []

    def doubt_all_but_the_first(self, slot, samples, options):
        languages, no_speech_prob = encode(self, slot, samples, options)
        windows.append(slot)
        return languages if len(windows) == 1 else languages | {"en": 0.1, "cy": 0.8}, no_speech_prob

    monkeypatch.setattr(WindowDecoder, "encode", doubt_all_but_the_first)
    transcript = await Transcript.of(await stage.accept({"file": saved(speech(40))}, None))
    assert len(set(windows)) == 2
    assert {segment["language"] for segment in transcript.segments} == {"en"}
