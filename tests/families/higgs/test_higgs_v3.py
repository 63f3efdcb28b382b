"""These tests cover what is particular to Higgs Audio v3."""

import pytest

from omnibus.errors import SetupError
from tests.parity.recorded import distance_from_recording
from tests.support.checkpoints.layouts import save_tokenizer
from tests.support.families import BY_NAME, CASES
from tests.support.speaking import expect_refusal, synthesize
from tests.support.tts_stages import copy_checkpoint, edit_json, fresh_stage, load_stage, prompt_of

KIND = BY_NAME["Higgs v3"]
HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_text": "Ah."}, "ref_audio"),
        ({"task_type": "VoiceDesign"}, "task_type"),
        ({"extra_params": {"top_p": 0}}, "extra_params"),
    ],
)
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(KIND), HELLO | fields))[0] == param


def test_a_steering_tag_is_one_token_and_any_other_is_text():
    lengths = [
        len(prompt_of(fresh_stage(KIND), input=text)) for text in ("a", "<|emotion:anger|>a", "<|audio|>a")
    ]
    assert [length - lengths[0] for length in lengths] == [0, 1, 9]


async def test_a_null_theta_is_a_million_and_a_missing_marker_is_named(tmp_path):
    folder = copy_checkpoint(KIND, tmp_path)
    edit_json(folder / "config.json", lambda config: config["text_config"].update(rope_theta=None))
    speech = await synthesize(load_stage(folder), CASES["Higgs v3, a tag"][1])
    assert distance_from_recording(speech.samples, "Higgs v3, a tag") < 1e-4
    save_tokenizer(folder, ["<|tts|>", "<|text|>"])
    with pytest.raises(SetupError, match=r"lacks <\|audio\|>"):
        load_stage(folder, warm_up=True)
