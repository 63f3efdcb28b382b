"""What is particular to Higgs Audio v3. test_frames.py holds what it shares with the others."""

import json
import shutil

import pytest

from omnibus.errors import SetupError
from tests.support.checkpoints.layouts import save_tokenizer
from tests.support.speaking import expect_refusal, load_stage, off_the_recording, prompt_of

HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("Higgs v3, a tag", "body.layers.1.self_attn.o_proj.weight"),
        ("Higgs v3, a tag", "fc2.weight"),
        ("Higgs v3, a sample alone", "fc.weight"),
    ],
)
async def test_with_a_part_broken_its_waveform_is_not_the_recorded_one(broken, case, tensor):
    assert await broken(case, tensor) > 1e-3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_text": "Ah."}, "ref_audio"),
        ({"task_type": "VoiceDesign"}, "task_type"),
        ({"extra_params": {"top_p": 0}}, "extra_params"),
    ],
)
async def test_a_bad_request_names_its_field(loaded, fields, param):
    assert (await expect_refusal(loaded("Higgs v3"), HELLO | fields))[0] == param


def test_a_steering_tag_is_one_token_and_any_other_is_text(loaded):
    lengths = [
        len(prompt_of(loaded("Higgs v3"), input=text)) for text in ("a", "<|emotion:anger|>a", "<|audio|>a")
    ]
    assert [length - lengths[0] for length in lengths] == [0, 1, 9]


async def test_a_null_theta_is_a_million_and_a_missing_marker_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny("Higgs v3"), tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_theta"] = None
    (folder / "config.json").write_text(json.dumps(config))
    assert await off_the_recording(load_stage(folder), "Higgs v3, a tag") < 1e-4
    save_tokenizer(folder, ["<|tts|>", "<|text|>"])
    with pytest.raises(SetupError, match=r"lacks <\|audio\|>"):
        load_stage(folder)


def test_it_builds_at_the_published_size(at_full_size):
    adapter, billions = at_full_size("Higgs v3")
    assert (billions, adapter.engine.sample_rate, adapter.capabilities.codec_frame_rate) == (4.2, 24_000, 25)
