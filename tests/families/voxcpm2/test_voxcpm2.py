"""These tests cover what is particular to VoxCPM2."""

import numpy as np
import pytest

from tests.support.checkpoints.layouts import save_profiles
from tests.support.families import BY_NAME
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, synthesize
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import (
    build_utterance,
    encode_reference,
    fresh_stage,
    load_stage,
    tiny_checkpoint,
)

KIND = BY_NAME["VoxCPM2"]
HELLO = {"input": "Good day to you.", "seed": 1, "max_new_tokens": 5}
SAMPLE = {"ref_audio": make_reference_audio(16_000), "ref_text": "Ah."}
MODES = ("reference", "continuation", "ref_continuation")


async def test_a_profile_of_each_mode_equals_the_sample_that_it_was_made_of(tmp_path, caplog):
    stage = fresh_stage(KIND)
    both = await encode_reference(stage, **SAMPLE, extra_params={"mode": "ref_continuation"})
    ref_clip, continuation = (
        {"ref_audio_feat": both.ref_clip.patches},
        {"audio_feat": both.continuation.patches},
    )
    folder = save_profiles(
        tmp_path,
        "voxcpm2",
        reference=ref_clip,
        continuation=continuation | {"prompt_text": "Ah."},
        ref_continuation=ref_clip | continuation | {"ref_text": "Ah.", "mode": "ref_continuation"},
        mute=continuation,
        wide={"ref_audio_feat": np.zeros((3, 4, 9), np.float32)},
    )
    profiled = load_stage(tiny_checkpoint(KIND), custom_voice_dir=folder)
    assert profiled.capabilities["precomputed_speakers"] == MODES
    assert "'mute'" in caplog.text
    assert "'wide'" in caplog.text
    cloned = [await synthesize(stage, HELLO | SAMPLE, extra_params={"mode": mode}) for mode in MODES]
    for mode in MODES:
        speech = await synthesize(profiled, HELLO, voice=mode)
        assert [each for each, clone in zip(MODES, cloned, strict=True) if alike(speech, clone)] == [mode]


async def test_with_instructions_a_sample_gives_only_the_voice():
    stage, styled = fresh_stage(KIND), HELLO | SAMPLE | {"instructions": "Cheerful (very)"}
    assert alike(await synthesize(stage, styled, instructions=" "), await synthesize(stage, HELLO | SAMPLE))
    as_upstream_writes_it = {"input": "(Cheerful very)Good day to you.", "ref_audio": SAMPLE["ref_audio"]}
    assert alike(await synthesize(stage, styled), await synthesize(stage, HELLO | as_upstream_writes_it))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"task_type": "VoiceDesign"}, "instructions"),
        ({"task_type": "Base"}, "ref_audio"),
        ({"ref_text": "Ah."}, "ref_audio"),
        ({"ref_audio": SAMPLE["ref_audio"], "extra_params": {"mode": "continuation"}}, "ref_text"),
        (SAMPLE | {"instructions": "Sad.", "extra_params": {"mode": "continuation"}}, "instructions"),
        (SAMPLE | {"extra_params": {"mode": "best"}}, "extra_params"),
        ({"extra_params": {"cfg_value": 99}}, "extra_params"),
        ({"speaker_embedding": [0.0]}, "speaker_embedding"),
    ],
)
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(KIND), HELLO | fields))[0] == param


async def test_the_vae_loads_from_either_file_and_the_solvers_steps_are_an_option(tmp_path):
    usual = await synthesize(fresh_stage(KIND), HELLO)
    assert alike(await synthesize(load_stage(KIND.build(tmp_path, pickled=False)), HELLO), usual)
    assert not alike(await synthesize(load_stage(tiny_checkpoint(KIND), inference_timesteps=4), HELLO), usual)


def test_the_frame_limit_of_a_segment_follows_from_its_text():
    adapter = adapter_of(fresh_stage(KIND))
    assert build_utterance(adapter, input="Hi.").limit == 34
    assert build_utterance(adapter, input="Hi, and so on, sir.").limit == 6 * 20 + 10


@pytest.mark.parametrize(("max_new_tokens", "frames"), [(None, 34), (35, 35)])
async def test_a_runaway_is_cut_at_that_limit_or_the_callers_and_says_so(max_new_tokens, frames):
    speech = await synthesize(
        fresh_stage(KIND, ends=False), input="Hi.", seed=1, max_new_tokens=max_new_tokens
    )
    assert (speech.end.finish_reason, speech.frames) == ("length", frames)


async def test_a_speech_that_ends_by_itself_says_so():
    assert (await synthesize(fresh_stage(KIND), input="Good day.", seed=1)).end.finish_reason == "stop"
