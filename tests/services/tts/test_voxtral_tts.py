"""What is particular to Voxtral TTS. test_frames.py holds what it shares with the others."""

import pytest

from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, synthesize

HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}
SAMPLE = {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("Voxtral, guided", "model.layers.0.self_attn.k_proj.weight"),
        ("Voxtral, guided", "acoustic_transformer.time_projection.weight"),
        ("Voxtral, guided", "decoder_blocks.3.layers.1.self_attn.v_proj.weight"),
    ],
)
async def test_with_a_part_broken_its_waveform_is_not_the_recorded_one(broken, case, tensor):
    assert await broken(case, tensor) > 1e-3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_audio": SAMPLE["ref_audio"]}, "ref_audio"),
        ({"ref_text": "Ah."}, "ref_text"),
        ({"task_type": "Base"}, "task_type"),
        ({"extra_params": {"cfg_alpha": -1}}, "extra_params"),
    ],
)
async def test_a_bad_request_names_its_field(loaded, fields, param):
    assert (await expect_refusal(loaded("Voxtral TTS"), HELLO | fields))[0] == param


async def test_its_speakers_are_those_of_its_configuration_and_the_first_is_the_default(loaded):
    stage = loaded("Voxtral TTS")
    assert stage.capabilities["supported_speakers"] == ("casual_female", "fr_male")
    usual = await synthesize(stage, HELLO)
    assert [
        alike(await synthesize(stage, HELLO, voice=name), usual) for name in ("Casual_Female", "fr_male")
    ] == [True, False]


def test_it_builds_at_the_published_size(at_full_size):
    adapter, billions = at_full_size("Voxtral TTS")
    assert (billions, adapter.engine.sample_rate, adapter.capabilities.codec_frame_rate) == (
        4.0,
        24_000,
        12.5,
    )
