"""Cloned voices: their cached prefixes, their precomputed profiles, and the refusal of bad requests."""

import pytest

from omnibus_services.engine.runner.model_runner import PrefillRunner
from tests.support.checkpoints.layouts import save_profiles
from tests.support.families import CLONERS, each_head_and_codec, each_kind, having, one_of_each
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, synthesize, watch
from tests.support.tts_internals import adapter_of, clear_caches
from tests.support.tts_stages import (
    encode_reference,
    fresh_stage,
    load_stage,
    tiny_checkpoint,
    voiced_request,
)


@each_head_and_codec(CLONERS)
async def test_a_voices_cached_prefix_is_reused_by_that_voice_alone(monkeypatch, kind):
    stage, prefills = fresh_stage(kind, ends=False), watch(monkeypatch, PrefillRunner, "__call__")

    async def speak(voice, **fields):
        """Return the speech and the position at which its prefill started, or None if it had none."""
        prefills.clear()
        speech = await synthesize(stage, voiced_request(kind, voice, initial_codec_chunk_frames=99, **fields))
        return speech, next((spans[0].start for _, spans, *_ in prefills), None)

    first, start = await speak(0)
    assert start == 0
    other_text, start = await speak(0, input="No.")
    assert start > 3
    _, start = await speak(1, max_new_tokens=1)
    assert start == 0
    repeated, start = await speak(0)
    assert start != 0
    assert alike(repeated, first)

    clear_caches(adapter_of(stage))
    uncached, start = await speak(0, input="No.")
    assert start == 0
    assert alike(other_text, uncached)


@each_kind(one_of_each("family", among=having("codes_profile_type")))
async def test_a_precomputed_voice_equals_its_reference_audio(tmp_path, caplog, kind):
    stage, request = fresh_stage(kind), voiced_request(kind)
    codes = await encode_reference(stage, request["ref_audio"])
    folder = save_profiles(
        tmp_path,
        kind.codes_profile_type,
        Ann={"ref_code": codes, "ref_text": "Ah."},
        out_of_range={"ref_code": codes + 4096, "ref_text": "Ah."},
    )
    profiled = load_stage(tiny_checkpoint(kind), custom_voice_dir=folder)
    assert profiled.capabilities["precomputed_speakers"] == ("Ann",)
    assert "'out_of_range'" in caplog.text
    precomputed = await synthesize(profiled, request, voice="ann", ref_audio=None, ref_text=None)
    assert alike(precomputed, await synthesize(stage, request))


@each_kind(CLONERS)
@pytest.mark.parametrize(
    ("fields", "param", "hint"),
    [
        ({"extra_params": {"temprature": 1}}, "extra_params", "The keys:"),
        ({"ref_audio": b"not a sound"}, "ref_audio", ""),
        ({"ref_audio": make_reference_audio(8_000, 31)}, "ref_audio", "30"),
        ({"language": "Klingon"}, "language", "en"),
    ],
    ids=["misspelt key", "not audio", "long reference audio", "unknown language"],
)
async def test_a_bad_request_names_its_field(kind, fields, param, hint):
    named, message = await expect_refusal(fresh_stage(kind), voiced_request(kind, **fields))
    assert named == param
    assert hint in message


@each_kind([kind for kind in CLONERS if kind.reads_transcript or kind.reads_instructions])
async def test_a_prompt_that_is_too_long_names_its_longest_field(kind):
    field = "ref_text" if kind.reads_transcript else "instructions"
    request = voiced_request(kind, non_streaming_mode=True) | {field: "Zq. " * 1000}
    named, message = await expect_refusal(fresh_stage(kind), request)
    assert named == field
    assert "max_context" in message
