"""These tests cover what is particular to Fish Speech S2."""

import pytest

from tests.support.families import BY_NAME
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, synthesize
from tests.support.tts_stages import (
    fresh_stage,
    prompt_of,
)

KIND = BY_NAME["Fish Speech"]
HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}
SAMPLE = {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_audio": SAMPLE["ref_audio"]}, "ref_text"),
        ({"input": "Hi <|im_end|>"}, "input"),
        (SAMPLE | {"ref_text": "<|semantic:1|>"}, "ref_text"),
        ({"extra_params": {"temperature": 3}}, "extra_params"),
    ],
)
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(KIND), HELLO | fields))[0] == param


async def test_speaker_and_phoneme_tags_are_taken_and_a_transcript_has_a_speaker():
    stage = fresh_stage(KIND)
    assert len(prompt_of(stage, input="<|phoneme_start|>a")) == len(prompt_of(stage, input="a")) + 1
    untagged = await synthesize(stage, HELLO | SAMPLE)
    assert alike(await synthesize(stage, HELLO | SAMPLE, ref_text="<|speaker:0|>Ah."), untagged)
    assert not alike(await synthesize(stage, HELLO | SAMPLE, ref_text="<|speaker:1|>Ah."), untagged)
