"""Spoken turns, interruptions and live transcripts."""

import asyncio
import io
import signal

import numpy as np
import pytest
import soundfile

from omnibus import Client
from tests.support.realtime import (
    RATE,
    TRANSCRIPT,
    audio_of,
    deltas,
    encode,
    kinds,
    message,
    of_type,
    open_call,
    silence,
)
from tests.support.recordings import said
from tests.support.scaled_gateway import scaled_gateway
from tests.support.sound import pitch, word_error_rate, words_of
from tests.support.texts import EIGHT

pytestmark = pytest.mark.real_weights
QUESTION = "What is the capital of France?"
ANSWER = "response.output_audio_transcript"
STARTED, STOPPED = "input_audio_buffer.speech_started", "input_audio_buffer.speech_stopped"


def voice(text=QUESTION, rate=RATE):
    """Return the speech without the silence that ends it."""
    samples = said(text, rate)
    return samples[: np.flatnonzero(np.abs(samples) > 0.01)[-1]]


async def models_become_idle(site):
    async with Client(site.nats) as client, asyncio.timeout(20):
        while any(card.load.running + card.load.paused for card in await client.discover() if card.is_model):
            pass


async def test_a_turn_is_heard_and_answered_in_the_protocols_order(call):
    await call.listen_with(transcription={"model": "gpt-4o-mini-transcribe"})
    await call.speak(silence(3), voice(), silence(1))
    events = await call.until("response.done")
    assert kinds(events)[:10] == [
        STARTED,
        STOPPED,
        "input_audio_buffer.committed",
        "conversation.item.added",
        "conversation.item.done",
        f"{TRANSCRIPT}.delta",
        f"{TRANSCRIPT}.completed",
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
    ]
    assert len({event["item_id"] for event in events[:3]} | {events[3]["item"]["id"]}) == 1
    assert events[0]["audio_start_ms"] == pytest.approx(2700, abs=150)
    assert events[1]["audio_end_ms"] == pytest.approx(3500 + 1000 * len(voice()) / RATE, abs=200)
    assert events[6]["transcript"] == deltas(events, TRANSCRIPT) == deltas(events, ANSWER) == QUESTION
    assert len(audio_of(events)) == pytest.approx(6 * 12_000, abs=100)


@pytest.mark.parametrize(("name", "subtype"), [("audio/pcmu", "ULAW"), ("audio/pcma", "ALAW")])
async def test_a_telephone_speaks_and_hears_g711(call, name, subtype):
    await call.update(audio={side: {"format": {"type": name}} for side in ("input", "output")})
    await call.speak(voice(rate=8000), silence(1, 8000), subtype=subtype)
    events = await call.until("response.done")
    assert deltas(events, ANSWER) == QUESTION
    assert not of_type(events, f"{TRANSCRIPT}.completed")
    samples, _ = soundfile.read(
        io.BytesIO(audio_of(events)), format="RAW", subtype=subtype, samplerate=8000, channels=1
    )
    assert (len(samples), pitch(samples, 8000)) == (pytest.approx(12_000, abs=50), pytest.approx(400, abs=5))
    assert np.abs(samples).max() == pytest.approx(0.5, abs=0.1)


async def test_the_answer_starts_in_the_pause_and_is_held_until_the_turn_ends(call, prompts):
    await call.listen_with(turn_detection={"silence_duration_ms": 1500})
    await call.speak(voice(), silence(0.8))
    assert await prompts.wait_for(1) == [("user", QUESTION)]
    assert kinds(await call.so_far()) == [STARTED]
    await call.speak(silence(1))
    assert deltas(await call.until("response.done"), ANSWER) == QUESTION
    assert len(prompts) == 1


async def test_the_early_answer_is_thrown_away_if_speech_goes_on(call, prompts, live_site):
    await call.listen_with(turn_detection={"silence_duration_ms": 1500})
    await call.speak(voice(), silence(0.8))
    await prompts.wait_for(1)
    await call.speak(voice("Please tell me quickly."), silence(2))
    events = await call.until("response.done")
    assert words_of(deltas(events, ANSWER)) == words_of(f"{QUESTION} Please tell me quickly.")
    assert [len(of_type(events, kind)) for kind in (STARTED, "response.created")] == [1, 1]
    await models_become_idle(live_site)


async def test_the_early_answer_is_not_used_once_the_conversation_has_changed(call, prompts):
    await call.listen_with(turn_detection={"silence_duration_ms": 1500})
    await call.speak(voice(), silence(0.8))
    await prompts.wait_for(1)
    await call.add(message("Listen. "))
    await call.speak(silence(1))
    assert deltas(await call.until("response.done"), ANSWER) == f"Listen. {QUESTION}"


async def test_speech_stops_an_answer_in_every_stage_and_a_click_does_not(call, prompts, live_site):
    await call.add(message("One two " + "slow " * 300))
    await call.ask("response.create", "response.output_audio.delta")
    click = np.concatenate([np.random.default_rng(0).normal(0, 0.5, 200), silence(1)])
    await call.speak(silence(0.5), click, live=True)
    assert kinds(await call.so_far()) == ["response.output_audio.delta"]
    await call.speak(voice())
    events = await call.until("response.done")
    done = events[-1]["response"]
    assert kinds(events)[-7:-5] == [STARTED, "response.output_audio.done"]
    assert (done["status"], done["status_details"]["reason"]) == ("cancelled", "turn_detected")
    heard = done["output"][0]["content"][0]["transcript"]
    assert heard.startswith("One two slow")
    assert len(heard.split()) < 100
    await models_become_idle(live_site)
    await call.speak(silence(1))
    assert done["id"] not in str(await call.until("response.done"))
    assert prompts[-1][1:] == [("assistant", heard), ("user", QUESTION)]


@pytest.mark.parametrize("live", [True, False])
async def test_an_answer_that_was_sent_whole_is_cut_only_if_the_microphone_is_live(call, live):
    await call.add(message(text := "word " * 199 + "end"))
    speech = voice()
    await call.speak(silence(0.3), live=True)
    microphone = asyncio.create_task(call.speak(silence(60 if live else 0.1), live=True))
    answer = (await call.respond())[-1]["response"]["output"][0]
    microphone.cancel()
    await call.speak(silence(0 if live else 2), speech, live=live)
    await call.until(STARTED)
    kept = (await call.retrieve(answer["id"]))["content"][0]["transcript"]
    assert text.startswith(kept)
    assert (kept == text) != live


async def test_without_interruption_a_turn_waits_for_the_answer_before_it(call, live_site):
    await call.listen_with(turn_detection={"interrupt_response": False}, transcription={})
    await call.add(message("a hold"))
    with live_site.tone.holding():
        await call.ask("response.create", f"{ANSWER}.delta")
        await call.speak(voice(), silence(1))
        assert not of_type(await call.until(f"{TRANSCRIPT}.completed"), "response.done")
    assert (await call.until("response.done"))[-1]["response"]["status"] == "completed"
    assert deltas(await call.until("response.done"), ANSWER) == QUESTION


async def test_a_client_commits_and_clears_by_itself_or_sends_a_recording_as_an_item(call):
    await call.listen_with(turn_detection=None)
    await call.speak(voice("Forget all about this."))
    await call.ask("input_audio_buffer.clear", "input_audio_buffer.cleared")
    await call.speak(voice(), silence(1))
    await call.send("input_audio_buffer.commit")
    assert kinds(await call.so_far())[0] == "input_audio_buffer.committed"
    assert deltas(await call.respond(), ANSWER) == QUESTION
    content = [{"type": "input_audio", "audio": encode(voice("Please tell me quickly."))}]
    await call.add({"type": "message", "role": "user", "content": content})
    assert words_of(deltas(await call.respond(), ANSWER)) == words_of("Please tell me quickly.")


async def test_a_change_of_turn_detection_loses_no_speech(call):
    await call.listen_with(turn_detection=None)
    await call.speak(voice())
    await call.listen_with(turn_detection={"silence_duration_ms": 5000})
    await call.until(STARTED)
    await call.listen_with(turn_detection=None)
    await call.speak(silence(1))
    await call.listen_with(turn_detection={"silence_duration_ms": 500})
    events = await call.until("response.done")
    assert (kinds(events)[0], deltas(events, ANSWER)) == (STOPPED, QUESTION)


async def test_a_cancel_that_fails_leaves_the_coming_answer_alone(call, live_site):
    live_site.whisper.signal(signal.SIGSTOP)
    try:
        await call.speak(voice(), silence(1))
        await call.until("input_audio_buffer.committed")
        assert (await call.refused("response.cancel"))["code"] == "response_cancel_not_active"
    finally:
        live_site.whisper.signal(signal.SIGCONT)
    assert deltas(await call.until("response.done"), ANSWER) == QUESTION


async def test_a_full_buffer_refuses_audio_and_can_still_be_cleared(site):
    gateway = scaled_gateway(site, MAX_BUFFER_BYTES=48_000, ROOM_SECONDS=1.0)
    async with open_call(gateway.url, "intent=transcription&model=gpt-live-transcribe") as call:
        await call.speak(silence(30))
        await call.send("input_audio_buffer.clear")
        errors = []
        while (event := (await call.until("error", "input_audio_buffer.cleared"))[-1])["type"] == "error":
            errors.append(event["error"]["code"])
        assert errors == ["too_large"] * 290
        await call.speak(silence(0.5))
        assert await call.so_far() == []


async def test_an_idle_call_prompts_the_user_again_and_again(call):
    await call.listen_with(turn_detection={"idle_timeout_ms": 500})
    for _ in range(2):
        events = await call.until("response.done")
        assert kinds(events)[:2] == ["input_audio_buffer.timeout_triggered", "input_audio_buffer.committed"]
        assert "said nothing" in deltas(events, ANSWER)


@pytest.mark.parametrize("model", ["gpt-4o-transcribe", "gpt-realtime-whisper"])
async def test_a_transcription_session_gives_text_before_the_turn_ends(live_site, model):
    async with open_call(live_site.front.url, f"intent=transcription&model={model}") as call:
        commits = call.session["audio"]["input"]["turn_detection"] is None
        assert commits == (model == "gpt-realtime-whisper")
        detection = {} if commits else {"turn_detection": {"silence_duration_ms": 2000}}
        await call.listen_with(transcription={"language": "en"}, **detection)
        early, spoken = [], []
        while not (partial := of_type(early, f"{TRANSCRIPT}.delta")):
            spoken.append(EIGHT[len(spoken)])
            await call.speak(voice(spoken[-1]), live=True)
            early += await call.so_far()
        assert not of_type(early, STOPPED)
        await call.speak(silence(2.5))
        if commits:
            await call.send("input_audio_buffer.commit")
        events = early + await call.until(f"{TRANSCRIPT}.completed")
        assert word_error_rate(" ".join(spoken), events[-1]["transcript"]) < 0.15
        # The early words depend on where each pass happened to end, but none may be lost or repeated.
        assert len(deltas(events, TRANSCRIPT).split()) == pytest.approx(len(" ".join(spoken).split()), abs=2)
        assert partial[0]["item_id"] == events[-1]["item_id"]
        assert (await call.ask("input_audio_buffer.commit", f"{TRANSCRIPT}.completed"))["transcript"] == ""
        assert (await call.refused("response.create"))["code"] == "unsupported"


@pytest.mark.slow
async def test_a_long_turn_is_settled_in_windows_and_loses_no_word(live_site):
    text = " ".join(EIGHT * 2)
    speech = np.concatenate([said(sentence, RATE) for sentence in EIGHT * 2])
    assert len(speech) > 55 * RATE
    async with open_call(live_site.front.url, "intent=transcription&model=gpt-live-transcribe") as call:
        await call.speak(speech)
        events = []
        while len(deltas(events, TRANSCRIPT).split()) < 0.7 * len(text.split()):
            events += await call.until(f"{TRANSCRIPT}.delta")
        await call.speak(silence(3))
        # Only the text is left of the turn's start, and that must outlast a change of who ends it.
        await call.send(
            "session.update", session={"audio": {"input": {"turn_detection": {"silence_duration_ms": 2000}}}}
        )
        events += await call.until(f"{TRANSCRIPT}.completed")
    assert word_error_rate(text, events[-1]["transcript"]) < 0.1
    assert word_error_rate(text, deltas(events, TRANSCRIPT)) < 0.1


@pytest.mark.slow
async def test_a_detector_that_dies_within_a_turn_costs_nothing(call, live_site):
    await call.speak(voice()[:RATE])
    await call.until(STARTED)
    live_site.turns.kill()
    await call.speak(voice()[RATE:], silence(1))
    live_site.turns.start()
    events = await call.until("response.done")
    assert (deltas(events, ANSWER), of_type(events, STARTED)) == (QUESTION, [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whisper", "parrot", "tone", "talker"])
async def test_a_worker_that_dies_costs_one_turn_with_a_visible_failure(call, live_site, name):
    await call.speak(silence(0.1))
    await call.so_far()
    (worker := getattr(live_site, name)).kill()
    try:
        await call.speak(voice(), silence(1))
        events = await call.until("response.done")
    finally:
        worker.start()
        await asyncio.to_thread(worker.ready)
    assert events[-1]["response"]["status_details"]["error"]["code"] in ("no_worker", "worker_lost")
    assert bool(of_type(events, f"{TRANSCRIPT}.failed")) == (name == "whisper")
    await call.speak(voice("Please tell me quickly."), silence(1))
    assert "quickly" in deltas(await call.until("response.done"), ANSWER)


async def test_without_a_detector_the_client_is_told_once_and_can_commit(site):
    site.stand_in("everything")
    async with open_call(site.gateway().url, "intent=transcription") as call:
        await call.speak(silence(1))
        assert "omnibus worker turns" in (await call.until("error"))[-1]["error"]["message"]
        await call.speak(silence(1), live=True)
        assert (await call.ask("input_audio_buffer.commit", f"{TRANSCRIPT}.completed"))["transcript"] == "a"
