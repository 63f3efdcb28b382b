"""These tests cover what is particular to Voxtral TTS."""

import pytest

from tests.support.families import BY_NAME
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, synthesize
from tests.support.tts_stages import (
    fresh_stage,
)

KIND = BY_NAME["Voxtral TTS"]
HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}
SAMPLE = {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_audio": SAMPLE["ref_audio"]}, "ref_audio"),
        ({"ref_text": "Ah."}, "ref_text"),
        ({"task_type": "Base"}, "task_type"),
        ({"extra_params": {"cfg_alpha": -1}}, "extra_params"),
    ],
)
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(KIND), HELLO | fields))[0] == param


async def test_its_speakers_are_those_of_its_configuration_and_the_first_is_the_default():
    stage = fresh_stage(KIND)
    assert stage.capabilities["supported_speakers"] == ("casual_female", "fr_male")
    usual = await synthesize(stage, HELLO)
    assert alike(await synthesize(stage, HELLO, voice="Casual_Female"), usual)
    assert not alike(await synthesize(stage, HELLO, voice="fr_male"), usual)
