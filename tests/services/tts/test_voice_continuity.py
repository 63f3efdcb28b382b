"""A model that samples a new voice for each segment keeps the voice of a text's opening."""

from dataclasses import replace
from itertools import repeat

import numpy as np
import pytest

from omnibus import Client, SpeechRequest
from omnibus.protocol import wire
from omnibus.protocol.requests.speech import MAX_OPENING_SECONDS, SpokenText
from omnibus_services.engine.runner.model_runner import DecodeRunner
from omnibus_services.engine.runner.speech_engine import SpeechEngine
from omnibus_services.runtime.jobs import Listener, run_inline
from omnibus_services.text.readings import apply_readings
from omnibus_services.text.stream import SEGMENT_BYTES
from omnibus_services.tts.script import Script
from omnibus_services.tts.stage import SpeechStage
from omnibus_services.voices.voice import Voice
from tests.support.families import BY_NAME, FRAME_KINDS, each_kind, having, one_of_each
from tests.support.speaking import alike, difference, expect_refusal, synthesize, watch
from tests.support.stand_ins import Tone
from tests.support.texts import EIGHT
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import fresh_stage, voice_fields

DESIGNERS = one_of_each("family", among=having("designs_voice"))
# Replaying an opening is the engine's work, so one kind shows it. This one speaks without instructions too.
ONE_DESIGNER = having("reference_rate", DESIGNERS)[:1]
SAMPLERS = [k for k in FRAME_KINDS if k.designs_voice or (k.reference_rate and not k.needs_reference)]
PATCH = 4  # Some models make four frames in a step, so every length here is a multiple of this.


def stop_segments_after(monkeypatch, lengths):
    """End each segment at the next of these lengths, as if the model had stopped. Returns their prompts."""
    real, prompts, lengths = SpeechEngine.speak, [], iter(lengths)

    def speak(engine, utterance, *rest, **named):
        prompts.append(list(utterance.keys[1:]))
        output = yield from real(engine, replace(utterance, limit=next(lengths)), *rest, **named)
        return replace(output, truncated=False)

    monkeypatch.setattr(SpeechEngine, "speak", speak)
    monkeypatch.setattr(Listener, "buffered_seconds", 9.0)  # Long chunks are cheaper to decode.
    return prompts


@each_kind(DESIGNERS)
def test_later_segments_are_cloned_from_the_first(monkeypatch, kind):
    adapter = adapter_of(fresh_stage(kind, ends=False))
    monkeypatch.setattr(adapter, "segment_bytes", SEGMENT_BYTES)  # The text below then has three segments.
    reference = PATCH * (int(5 * kind.frame_rate / PATCH) + 1)  # Five seconds complete the reference audio.
    prompts = stop_segments_after(monkeypatch, [reference, PATCH, PATCH, reference, PATCH])
    segments, text = watch(monkeypatch, adapter, "utterance"), " ".join([*EIGHT, *EIGHT[:3]])
    request = SpeechRequest(input=text, instructions="An old man.", seed=1)
    *_, end = run_inline(adapter.speak(request, Voice("default"), Script(text), Listener()))
    first, second, third = (voice for _, voice, _ in segments)
    texts = [segment for _, _, segment in segments]
    assert " ".join(texts) == text
    assert end.finish_reason == "stop"
    assert first.features is None
    assert second.features is not None
    assert third.features is second.features
    assert second.ref_text == third.ref_text == texts[0]

    # Another seed changes nothing in a prompt but the reference audio that it holds.
    request.seed = 2
    run_inline(adapter.speak(request, Voice("default"), Script(" ".join(texts[:2])), Listener()))
    assert prompts[3] == prompts[0]
    assert prompts[4] != prompts[1]


def opening_of(speech):
    """Return the `opening` of a result, as it is after a trip over the wire."""
    return wire.unpack(wire.pack(wire.as_map(speech.end)))["result"]["opening"]


def request_for(kind, text, **fields):
    return {"input": text, "instructions": "Old." if kind.designs_voice else None} | fields


@each_kind(SAMPLERS)
async def test_another_worker_continues_from_the_frames_and_speaks_nothing_again(monkeypatch, kind):
    stage, prompts = fresh_stage(kind, ends=False), stop_segments_after(monkeypatch, repeat(PATCH))
    opening = opening_of(await synthesize(stage, request_for(kind, "It is **2**.")))
    request = request_for(kind, "Go.", opening=opening, seed=1)
    here = await synthesize(stage, request)
    elsewhere = await synthesize(fresh_stage(kind, ends=False), request)
    assert len(prompts) == 3
    assert alike(here, elsewhere)
    assert not alike(here, await synthesize(stage, request, opening=None))

    (before,), (after,) = (map(SpokenText.model_validate, each) for each in (opening, opening_of(elsewhere)))
    assert (after.text, len(after.frames)) == (spoken(stage, "It is 2. Go."), 2 * PATCH)
    np.testing.assert_array_equal(after.frames[:PATCH], before.frames)
    assert not elsewhere.end.result["opening_complete"]


@each_kind(DESIGNERS)
async def test_an_opening_gives_the_same_speech_with_its_frames_and_without(monkeypatch, kind):
    stop_segments_after(monkeypatch, repeat(PATCH))
    first = await synthesize(fresh_stage(kind, ends=False), request_for(kind, "Good day.", seed=1))
    request = request_for(kind, "Go.", seed=1)
    carried = await synthesize(fresh_stage(kind, ends=False), request, opening=opening_of(first))
    assert alike(carried, await synthesize(fresh_stage(kind, ends=False), request, opening=["Good day."]))


async def test_a_complete_opening_is_returned_once_and_its_features_are_derived_once(monkeypatch):
    stage = fresh_stage(kind := BY_NAME["VoiceDesign"], ends=False)
    stop_segments_after(monkeypatch, [int(5 * kind.frame_rate) + 1, PATCH, PATCH])
    derived = watch(monkeypatch, adapter_of(stage), "features_of")
    first = await synthesize(stage, request_for(kind, "Good day."))
    assert first.end.result["opening_complete"]
    for text in ("So.", "Go."):
        assert (
            await synthesize(stage, request_for(kind, text, opening=opening_of(first)))
        ).end.result is None
    assert len(derived) == 1


@each_kind(SAMPLERS)
async def test_frames_that_the_model_cannot_have_made_are_refused(monkeypatch, kind):
    stage, prompts = fresh_stage(kind, ends=False), stop_segments_after(monkeypatch, repeat(PATCH))
    (good,) = opening_of(await synthesize(stage, request_for(kind, "Good day.")))
    frames, frame_format = SpokenText.model_validate(good).frames, adapter_of(stage).frame_format
    too_long = np.resize(frames, (int(MAX_OPENING_SECONDS * kind.frame_rate) + PATCH, frames.shape[1]))
    bad = [frames[:, 1:], frames[0], frames[None], frames[:0], frames.astype(np.float64), too_long]
    bad += [frames[1:]] if frame_format.patch_size > 1 else []
    for value in (
        np.nan,
        np.inf,
        1e5,
        *([-1, 0.5, frame_format.codebook_sizes[-1]] if frame_format.codebook_sizes else []),
    ):
        bad.append(frames.copy())
        bad[-1][-1, -1] = value
    openings = [[good | {"frames": each}] for each in bad] + [[good | {"model": "another"}]]
    openings.append([good | {"frames": too_long[PATCH:]}, good])
    for opening in openings:
        assert (await expect_refusal(stage, request_for(kind, "Go.", opening=opening)))[0] == "opening"
    assert len(prompts) == 1

    # The device can read the largest values that pass.
    largest = np.full_like(frames, np.subtract(frame_format.codebook_sizes or 2, 1))
    assert (await synthesize(stage, request_for(kind, "Go.", opening=[good | {"frames": largest}]))).frames


ZEROS = {"dtype": "float32", "shape": [1, 1], "data": bytes(4)}


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"frames": None}, "opening.frames"),
        ({"frames": [[0.0]]}, "opening.frames"),
        ({"frames": ZEROS | {"data": bytes(5)}}, "opening.frames"),
        ({"frames": ZEROS | {"shape": [2**64 - 1, 2]}}, "opening.frames"),
        ({"text": " "}, "opening.text"),
        ({"text": "a" * 4097}, "opening.text"),
        ({"model": None}, "opening.model"),
        ({}, "opening"),  # This model samples no voice.
    ],
)
async def test_a_malformed_opening_is_refused_by_the_name_of_its_part(change, param):
    opening = [{"text": "Hi.", "frames": ZEROS, "model": "model"} | change]
    assert (await expect_refusal(SpeechStage(Tone(), Client()), input="Go.", opening=opening))[0] == param


@each_kind(ONE_DESIGNER)
async def test_frames_are_refused_beside_a_clone_and_where_they_fill_the_context(monkeypatch, kind):
    stage = fresh_stage(kind)
    frames = np.zeros((400, adapter_of(stage).frame_format.width), np.float32)
    request = {"input": "Go.", "opening": [{"text": "Hi.", "frames": frames, "model": "model"}]}
    assert (await expect_refusal(stage, request | voice_fields(kind)))[0] == "opening"
    monkeypatch.setattr(adapter_of(stage).engine, "context", 400)
    assert (await expect_refusal(stage, request))[0] == "opening"


@each_kind(ONE_DESIGNER)
async def test_a_worker_returns_no_opening_that_it_would_refuse(monkeypatch, kind):
    stage = fresh_stage(kind, ends=False)
    stop_segments_after(monkeypatch, repeat(2 * PATCH))
    monkeypatch.setattr("omnibus_services.tts.voice_continuity.MAX_OPENING_SECONDS", PATCH / kind.frame_rate)
    assert opening_of(await synthesize(stage, input="Good day.")) == []


@each_kind(DESIGNERS)
async def test_an_opening_without_its_frames_is_spoken_again_from_the_seed(monkeypatch, kind):
    stage = fresh_stage(kind, ends=False)
    prompts = stop_segments_after(monkeypatch, repeat(PATCH))
    texts = ["<br>", "It is **2**.", "So.", "Go."]  # The first has nothing to speak.
    *earlier, last = (
        {"input": texts[n], "instructions": "Old.", "seed": 1, "opening": texts[:n]} for n in (1, 2, 3)
    )
    for request in earlier:
        await synthesize(stage, request)
    segments = watch(monkeypatch, adapter_of(stage), "utterance")
    cached = await synthesize(stage, last)
    assert [(voice.ref_text, text) for _, voice, text in segments] == [(spoken(stage, "It is 2. So."), "Go.")]

    other_worker = fresh_stage(kind, ends=False)
    regenerated = await synthesize(other_worker, last)
    assert len(prompts) == 6
    assert prompts[3] == prompts[0]
    assert prompts[4] != prompts[0]
    assert difference(cached.samples, regenerated.samples) < 1e-3
    assert not alike(cached, await synthesize(other_worker, last, opening=None))
    assert (await expect_refusal(other_worker, last, seed=None))[0] == "seed"


@each_kind(ONE_DESIGNER)
async def test_a_refused_or_truncated_opening_is_left_out_of_the_voice(kind):
    stage, request = fresh_stage(kind), {"input": "Good day.", "seed": 1}
    too_long = "𠮷" * 399 + "。"
    assert alike(await synthesize(stage, request, opening=[too_long]), await synthesize(stage, request))
    request["max_new_tokens"] = 2
    assert alike(await synthesize(stage, request, opening=["Go on."]), await synthesize(stage, request))


@each_kind(ONE_DESIGNER)
def test_a_regenerated_opening_is_scheduled_as_a_playing_stream(monkeypatch, kind):
    """As an overdue start, it would hold up every other stream."""
    adapter, listener, playing = adapter_of(fresh_stage(kind)), Listener(), []
    decode = DecodeRunner.__call__

    def note_and_decode(*arguments):
        playing.append(bool(listener.underrun_at))
        return decode(*arguments)

    monkeypatch.setattr(DecodeRunner, "__call__", note_and_decode)
    request = SpeechRequest(input="Go.", seed=1, opening=["Good day."])
    *_, end = run_inline(adapter.speak(request, Voice("default"), Script("Go."), listener))
    assert not playing[0]
    assert playing[1]
    assert not playing[-end.usage.output_tokens]


@each_kind(ONE_DESIGNER)
async def test_a_sampled_voice_and_the_frame_limit_hold_across_a_change_of_rate(monkeypatch, kind):
    stage = fresh_stage(kind, ends=False)
    stop_segments_after(monkeypatch, repeat(PATCH))
    segments = watch(monkeypatch, adapter_of(stage), "utterance")
    fields = {"input": "One. [rate:2] Two. [rate:1] Three.", "max_new_tokens": 2 * PATCH}
    speech = await synthesize(stage, fields, allow_voice_tags=True)
    assert [(text, voice.ref_text) for _, voice, text in segments] == [("One.", None), ("Two.", "One.")]
    assert (speech.frames, speech.end.finish_reason) == (2 * PATCH, "length")
    assert speech.end.result["opening"][0]["text"] == "One. Two."


def spoken(stage, text):
    return apply_readings(text, adapter_of(stage).spell(text, "und"))
