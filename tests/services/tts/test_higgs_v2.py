"""What is particular to Higgs Audio v2. test_frames.py holds what it shares with the others."""

import shutil

import pytest

from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, load_stage, off_the_recording, prompt_of, synthesize

HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}
SAMPLE = {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("Higgs v2, to its end", "model.layers.0.audio_mlp.up_proj.weight"),
        ("Higgs v2, to its end", "acoustic_decoder.block.2.res_unit3.conv1.weight"),
        ("Higgs v2, a clone", "semantic_model.feature_projection.projection.weight"),
    ],
)
async def test_with_a_part_broken_its_waveform_is_not_the_recorded_one(broken, case, tensor):
    assert await broken(case, tensor) > 1e-3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_audio": SAMPLE["ref_audio"]}, "ref_text"),
        ({"ref_text": "Ah."}, "ref_audio"),
        ({"task_type": "Base"}, "task_type"),
        ({"input": "[SPEAKER0] Hi."}, "input"),
        (SAMPLE | {"x_vector_only_mode": True}, "x_vector_only_mode"),
        ({"speaker_embedding": [0.0]}, "speaker_embedding"),
    ],
)
async def test_a_bad_request_names_its_field(loaded, fields, param):
    assert (await expect_refusal(loaded("Higgs v2"), HELLO | fields))[0] == param


async def test_a_worn_code_is_drawn_again_unless_that_is_turned_off(loaded):
    """With one choice for each draw, only a second draw leaves anything to the seed."""
    stage, request = loaded("Higgs v2"), HELLO | {"max_new_tokens": 40}
    for repeats, same in ((0, True), (1, False)):
        settings = {"top_k": 1, "ras_win_max_num_repeat": repeats}
        speeches = [
            await synthesize(stage, request | SAMPLE, seed=seed, extra_params=settings) for seed in (1, 2)
        ]
        assert alike(*speeches) == same


async def test_speed_is_applied_and_instructions_are_dropped(loaded):
    usual = await synthesize(stage := loaded("Higgs v2"), HELLO)
    assert alike(await synthesize(stage, HELLO, instructions="Sadly."), usual)
    assert len((await synthesize(stage, HELLO, speed=2)).samples) == pytest.approx(
        len(usual.samples) / 2, rel=0.1
    )


def test_a_tag_in_the_text_stays_text(loaded):
    assert len(prompt_of(loaded("Higgs v2"), input="<|eot_id|>")) == len(
        prompt_of(loaded("Higgs v2"), input="abcdefghij")
    )


async def test_its_codec_may_be_named_by_its_own_folder_or_by_the_one_above(tiny, tmp_path):
    folder = shutil.copytree(tiny("Higgs v2"), tmp_path / "copy")
    codec = (folder / "audio_tokenizer").rename(tmp_path / "audio_tokenizer")
    for named in (codec, codec.parent):
        assert await off_the_recording(load_stage(folder, codec=str(named)), "Higgs v2, a clone") < 1e-4


def test_it_builds_at_the_published_size(at_full_size):
    adapter, billions = at_full_size("Higgs v2")
    assert (billions, adapter.engine.sample_rate, adapter.capabilities.codec_frame_rate) == (6.0, 24_000, 25)
