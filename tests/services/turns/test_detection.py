"""The turns stage finds speech in a room, whatever the pieces and the batch."""

import asyncio
from functools import cache

import numpy as np
import pytest

from omnibus.protocol.requests.turns import MAX_TURN_SECONDS, TurnDetectionFields
from omnibus_services.engine.vad import VAD_INPUT_SAMPLES
from omnibus_services.turns import batcher
from omnibus_services.turns.service import TurnService
from omnibus_services.turns.tracker import FRAME_MS, TurnTracker
from tests.support import noises
from tests.support.recordings import said
from tests.support.speaking import watch
from tests.support.turns import RATE, detect, halves, in_room, named, trimmed

pytestmark = pytest.mark.real_weights

SENTENCE = "Could you please send the parcel before the end of the week?"
WHOLE = 10**9


@cache
def service():
    return TurnService()


def spoken(text=SENTENCE, rate=RATE):
    return trimmed(said(text, rate), rate)


def whispered(samples):
    """Keep the formants, and put noise in place of the pitch."""
    rng, window, result = np.random.default_rng(0), np.hanning(512), np.zeros(len(samples))
    for start in range(0, len(samples) - 512, 128):
        power = np.abs(np.fft.rfft(np.diff(samples[start : start + 513]) * window)) ** 2
        envelope = np.sqrt(np.convolve(power, np.hanning(15), "same"))
        result[start : start + 512] += window * np.fft.irfft(envelope * np.exp(2j * np.pi * rng.random(257)))
    return 0.02 * result / result.std()


def positions(events):
    return [(event.name, event.audio_ms) for event in events]


def outline(events):
    return [event.name for event in events if event.name not in ("speech", "silence")]


async def test_a_turn_is_reported_promptly_and_around_its_speech():
    last_sample = 3000 + 1000 * len(spoken()) / RATE
    events = await detect(service(), in_room(3.0, spoken(), 3.0))
    (start,), (end,), pause = named(events, "start"), named(events, "end"), named(events, "pause")[-1]
    assert positions(events[:2]) == [("silence", 0), ("silence", 2016 - 300)]
    assert 2650 < start.audio_ms < 2800
    assert start.sent_ms < 3200
    assert last_sample < pause.audio_ms <= pause.sent_ms < last_sample + 200
    assert last_sample + 450 < end.audio_ms <= end.sent_ms < last_sample + 620
    assert len(named(events, "speech")) >= len(spoken()) / RATE * 3
    assert outline(events)[-2:] == ["pause", "end"]
    assert events[-1].name == "silence"


async def test_the_settings_move_the_start_and_the_end():
    pcm = in_room(1.0, spoken("Yes."), 2.0)
    usual = await detect(service(), pcm, piece_bytes=WHOLE)
    moved = await detect(service(), pcm, piece_bytes=WHOLE, prefix_padding_ms=0, silence_duration_ms=1140)
    assert named(moved, "start")[0].audio_ms - named(usual, "start")[0].audio_ms == 300
    assert named(moved, "end")[0].audio_ms - named(usual, "end")[0].audio_ms == 640
    assert not outline(await detect(service(), pcm, piece_bytes=WHOLE, threshold=1))


async def test_a_short_pause_resumes_the_turn_and_a_long_one_ends_it():
    first, second = halves(spoken())
    short, long = [
        outline(await detect(service(), in_room(1.0, first, gap, second, 1.0), piece_bytes=WHOLE))
        for gap in (0.3, 0.7)
    ]
    assert (short.count("start"), long.count("start")) == (1, 2)
    assert short[:3] == ["start", "pause", "resume"]


async def test_a_click_in_the_pause_resumes_nothing():
    click = noises.noise(noises.click, RATE, 0)
    events = await detect(service(), in_room(1.0, spoken("No."), 0.25, click, 1.0), piece_bytes=WHOLE)
    assert outline(events) == ["start", "pause", "end"]


async def test_the_end_of_the_input_ends_an_open_turn():
    events = await detect(service(), in_room(1.0, spoken()[:RATE]), piece_bytes=WHOLE)
    assert positions(events[-2:]) == [("pause", 2000), ("end", 2000)]


@pytest.mark.parametrize("rate", [8000, 24_000, 44_100])
async def test_the_events_depend_on_neither_the_pieces_nor_the_batch(rate, monkeypatch):
    first, second = halves(spoken(rate=rate), rate)
    pcm = in_room(1.0, first, 0.3, second, 0.7, spoken("Stop.", rate), 0.7, rate=rate)
    alone = await detect(service(), pcm, rate, WHOLE)
    batches = watch(monkeypatch, batcher, "score_batch")
    together = await asyncio.gather(
        *(detect(service(), pcm, rate, size) for size in (rate // 7 | 1, rate // 5, 65_535, WHOLE)),
        detect(service(), pcm[rate:], rate, rate),
    )
    assert outline(alone).count("end") == 2
    assert max(len(streams) for streams, _ in batches) > 2
    assert list(map(positions, together[:-1])) == [positions(alone)] * 4


@pytest.mark.parametrize(("rate", "gain", "room_db"), [(RATE, 1, -60), (RATE, 0.02, -75), (8000, 1, -45)])
async def test_every_short_word_of_a_long_call_starts_a_turn(rate, gain, room_db):
    words = ["Yes.", "No.", "Stop.", "Six.", "Wait."] * 3
    parts = [part for word in words for part in (2.0, gain * spoken(word, rate))]
    events = await detect(service(), in_room(*parts, 1.0, rate=rate, db=room_db), rate, WHOLE)
    assert len(named(events, "start")) == len(named(events, "end")) == len(words)


@pytest.mark.parametrize("kind", noises.KINDS, ids=lambda kind: kind.__name__)
async def test_noise_starts_no_turn(kind):
    parts = [part for seed in range(1000, 1010) for part in (1.0, noises.noise(kind, RATE, seed))]
    assert not outline(await detect(service(), in_room(*parts, 0.5), piece_bytes=WHOLE))


async def test_a_vowel_starts_a_turn_unless_it_ends_a_cough():
    word, length = spoken("No."), RATE * 120 // 1000
    loudest = np.convolve(word**2, np.ones(length), "valid").argmax()
    vowel = word[loudest : loudest + length] * np.hanning(length) ** 0.5
    bursts = [noises.cough(np.random.default_rng(seed), RATE)[: RATE * 150 // 1000] for seed in range(10)]
    for gain, turns in (0, 10), (0.1, 0):
        sounds = [np.append(gain * burst / burst.std(), 0.05 * vowel / vowel.std()) for burst in bursts]
        parts = [part for sound in sounds for part in (1.5, sound)]
        assert len(named(await detect(service(), in_room(*parts, 0.5), piece_bytes=WHOLE), "start")) == turns


@pytest.mark.parametrize("word", ["Stop.", "Cancel.", "Two.", "Help."])
@pytest.mark.parametrize("manner", ["plain", "shouted", "after a cough"])
async def test_a_word_that_opens_with_a_burst_or_a_hiss_starts_a_turn_promptly(word, manner):
    sound = np.tanh(10 * spoken(word)) if manner == "shouted" else spoken(word)
    before = noises.noise(noises.cough, RATE, 0) if manner == "after a cough" else np.zeros(0)
    (start,) = named(await detect(service(), in_room(1.0, before, 0.3, sound, 0.5)), "start")
    assert 0 < start.sent_ms - 1300 - 1000 * len(before) / RATE < 350


async def test_a_whispered_sentence_starts_a_turn():
    (start, *_) = named(await detect(service(), in_room(1.0, whispered(spoken()), 0.5)), "start")
    assert start.sent_ms < 2200


async def test_the_vad_rests_during_steady_noise(monkeypatch):
    batches = watch(monkeypatch, batcher, "score_batch")
    await detect(service(), in_room(32.0), piece_bytes=WHOLE)
    assert 0 < sum(len(frames) for _, (frames,) in batches) < 100


async def test_a_failed_batch_fails_its_streams_and_no_later_one(monkeypatch):
    pcm = in_room(1.0, spoken("Yes."), 1.0)
    with monkeypatch.context() as patch:
        patch.setattr(batcher, "score_batch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await detect(service(), pcm)
    assert outline(await detect(service(), pcm, piece_bytes=WHOLE)) == ["start", "pause", "end"]


def test_endless_speech_is_cut_into_turns_that_follow_each_other():
    tracker, frame = TurnTracker(TurnDetectionFields()), np.zeros(VAD_INPUT_SAMPLES, np.float32)
    events = [
        (event.event, event.audio_ms)
        for _ in range((MAX_TURN_SECONDS + 1) * 1000 // FRAME_MS)
        for event in tracker.step(frame, 1.0)
        if event.event != "speech"
    ]
    limit = MAX_TURN_SECONDS * 1000
    assert events == [("start", 0), ("pause", limit), ("end", limit), ("start", limit)]
