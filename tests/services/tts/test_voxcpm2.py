"""What is particular to VoxCPM2. test_frames.py compares it with the makers' library."""

import numpy as np
import pytest

from omnibus import SpeechRequest
from omnibus_services.tts.voxcpm2.files import Options
from omnibus_services.tts.voxcpm2.network import VoxCPM2Network
from omnibus_services.voices.voice import Voice
from tests.support.checkpoints import voxcpm2
from tests.support.checkpoints.layouts import billions, empty_weights, profiles
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, load_stage, synthesize

HELLO = {"input": "Good day to you.", "seed": 1, "max_new_tokens": 5}
SAMPLE = {"ref_audio": make_reference_audio(16_000), "ref_text": "Ah."}
MODES = ("reference", "continuation", "ref_continuation")


async def test_a_profile_of_each_mode_equals_the_sample_that_it_was_made_of(tiny, tmp_path, caplog):
    stage = load_stage(tiny("VoxCPM2"))
    request = SpeechRequest(input="", extra_params={"mode": "ref_continuation"})
    both = (await stage._reference_cache.encode(request, Voice(None, None, *SAMPLE.values()))).features
    ref_clip, continuation = (
        {"ref_audio_feat": both.ref_clip.patches},
        {"audio_feat": both.continuation.patches},
    )
    folder = profiles(
        tmp_path,
        "voxcpm2",
        reference=ref_clip,
        continuation=continuation | {"prompt_text": "Ah."},
        ref_continuation=ref_clip | continuation | {"ref_text": "Ah.", "mode": "ref_continuation"},
        mute=continuation,
        wide={"ref_audio_feat": np.zeros((3, 4, 9), np.float32)},
    )
    profiled = load_stage(tiny("VoxCPM2"), custom_voice_dir=folder)
    assert profiled.capabilities["precomputed_speakers"] == MODES
    assert ("'mute'" in caplog.text, "'wide'" in caplog.text) == (True, True)
    cloned = [await synthesize(stage, HELLO | SAMPLE, extra_params={"mode": mode}) for mode in MODES]
    for mode in MODES:
        speech = await synthesize(profiled, HELLO, voice=mode)
        assert [alike(speech, each) for each in cloned] == [mode == each for each in MODES]


async def test_with_instructions_a_sample_gives_only_the_voice(tiny):
    stage, styled = load_stage(tiny("VoxCPM2")), HELLO | SAMPLE | {"instructions": "Cheerful (very)"}
    assert alike(await synthesize(stage, styled, instructions=" "), await synthesize(stage, HELLO | SAMPLE))
    as_the_makers_write_it = {"input": "(Cheerful very)Good day to you.", "ref_audio": SAMPLE["ref_audio"]}
    assert alike(await synthesize(stage, styled), await synthesize(stage, HELLO | as_the_makers_write_it))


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
async def test_a_bad_request_names_its_field(tiny, fields, param):
    assert (await expect_refusal(load_stage(tiny("VoxCPM2")), HELLO | fields))[0] == param


async def test_the_vae_loads_from_either_file_and_the_solvers_steps_are_an_option(tiny):
    usual = await synthesize(load_stage(tiny("VoxCPM2")), HELLO)
    assert alike(await synthesize(load_stage(tiny("VoxCPM2", pickled=False)), HELLO), usual)
    assert not alike(await synthesize(load_stage(tiny("VoxCPM2"), inference_timesteps=4), HELLO), usual)


def test_it_builds_at_the_published_size(monkeypatch):
    config = voxcpm2.config_of("2b")
    shapes = voxcpm2.network_shapes(config)
    VoxCPM2Network(config, weights := empty_weights(monkeypatch, shapes), Options())
    weights.check_all_taken()
    assert billions(shapes) == 2.29
