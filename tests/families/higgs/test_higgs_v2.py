"""These tests cover what is particular to Higgs Audio v2."""

import pytest

from tests.parity.recorded import distance_from_recording
from tests.support.families import BY_NAME, CASES
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, synthesize
from tests.support.tts_stages import (
    copy_checkpoint,
    fresh_stage,
    load_stage,
    prompt_of,
)

KIND = BY_NAME["Higgs v2"]
HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}
SAMPLE = {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}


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
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(KIND), HELLO | fields))[0] == param


async def test_a_repeated_code_is_resampled_unless_that_is_turned_off():
    """With `top_k` at 1, only repetition-aware resampling leaves anything to the seed."""
    stage, request = fresh_stage(KIND), HELLO | {"max_new_tokens": 40}
    for repeats, same in ((0, True), (1, False)):
        settings = {"top_k": 1, "ras_win_max_num_repeat": repeats}
        speeches = [
            await synthesize(stage, request | SAMPLE, seed=seed, extra_params=settings) for seed in (1, 2)
        ]
        assert alike(*speeches) == same


async def test_speed_is_applied_and_instructions_are_dropped():
    usual = await synthesize(stage := fresh_stage(KIND), HELLO)
    assert alike(await synthesize(stage, HELLO, instructions="Sadly."), usual)
    assert len((await synthesize(stage, HELLO, speed=2)).samples) == pytest.approx(
        len(usual.samples) / 2, rel=0.1
    )


def test_a_tag_in_the_text_stays_text():
    assert len(prompt_of(fresh_stage(KIND), input="<|eot_id|>")) == len(
        prompt_of(fresh_stage(KIND), input="abcdefghij")
    )


async def test_its_codec_may_be_named_by_its_own_folder_or_by_the_one_above(tmp_path):
    folder = copy_checkpoint(KIND, tmp_path)
    codec = (folder / "audio_tokenizer").rename(tmp_path / "audio_tokenizer")
    for named in (codec, codec.parent):
        speech = await synthesize(load_stage(folder, codec=str(named)), CASES["Higgs v2, a clone"][1])
        assert distance_from_recording(speech.samples, "Higgs v2, a clone") < 1e-4
