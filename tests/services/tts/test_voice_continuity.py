"""A model that samples a new voice for each segment keeps the voice of a text's opening."""

from dataclasses import replace
from itertools import repeat

from omnibus import SpeechRequest
from omnibus.voice_continuity import VoiceContinuity
from omnibus_services.engine.runner.model_runner import DecodeRunner
from omnibus_services.engine.runner.speech_engine import SpeechEngine
from omnibus_services.runtime.jobs import Listener, run_inline
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import Voice
from tests.support.families import each_kind, having, one_of_each
from tests.support.speaking import alike, difference, expect_refusal, synthesize, watch
from tests.support.texts import EIGHT
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import fresh_stage

DESIGNERS = one_of_each("family", among=having("designs_voice"))
# Replaying an opening is the engine's work, so one kind shows it. This one speaks without instructions too.
ONE_DESIGNER = having("reference_rate", DESIGNERS)[:1]
PATCH = 4  # Some models make four frames in a step, so every length here is a multiple of this.


def stop_segments_after(monkeypatch, lengths):
    """End each segment at the next of these lengths, as if the model had stopped. Returns their prompts."""
    real, prompts, lengths = SpeechEngine.speak, [], iter(lengths)

    def speak(engine, utterance, *rest):
        prompts.append(list(utterance.keys[1:]))
        output = yield from real(engine, replace(utterance, limit=next(lengths)), *rest)
        return replace(output, truncated=False)

    monkeypatch.setattr(SpeechEngine, "speak", speak)
    monkeypatch.setattr(Listener, "buffered_seconds", 9.0)  # Long chunks are cheaper to decode.
    return prompts


@each_kind(DESIGNERS)
def test_later_segments_are_cloned_from_the_first(monkeypatch, kind):
    adapter = adapter_of(fresh_stage(kind, ends=False))
    reference = PATCH * (int(5 * kind.frame_rate / PATCH) + 1)  # Five seconds complete the reference audio.
    prompts = stop_segments_after(monkeypatch, [reference, PATCH, PATCH, reference, PATCH])
    segments, text = watch(monkeypatch, adapter, "utterance"), " ".join([*EIGHT, *EIGHT[:3]])
    request = SpeechRequest(input=text, instructions="An old man.", seed=1)
    *_, end = run_inline(adapter.speak(request, Voice("default"), Script(text), Listener()))
    first, second, third = (voice for _, voice, _, _ in segments)
    texts = [segment for _, _, segment, _ in segments]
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


@each_kind(DESIGNERS)
async def test_later_requests_are_cloned_from_the_opening_on_any_worker(monkeypatch, kind):
    stage = fresh_stage(kind, ends=False)
    prompts, continuity = stop_segments_after(monkeypatch, repeat(PATCH)), VoiceContinuity(None)
    continuity.fields_for("<br>")  # This text has nothing to speak.
    *earlier, last = (
        {"input": text, "instructions": "Old."} | continuity.fields_for(text)
        for text in ("It is **2**.", "So.", "Go.")
    )
    for request in earlier:
        await synthesize(stage, request)
    segments = watch(monkeypatch, adapter_of(stage), "utterance")
    cached = await synthesize(stage, last)
    assert [(voice.ref_text, text) for _, voice, text, _ in segments] == [("It is 2. So.", "Go.")]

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
