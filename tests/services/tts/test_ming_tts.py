"""What is particular to Ming-TTS. test_frames.py holds what it shares with the others."""

import json
import shutil

import pytest

from omnibus.errors import SetupError
from tests.support.speaking import expect_refusal, load_stage, prompt_of, synthesize

HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("Ming, to its end", "linear_proj_audio.word_embedder.weight"),
        ("Ming, to its end", "flowloss.cfm.model.t_embedder.time_mlp.2.weight"),
        ("Ming, to its end", "decoder.decoder.layers.1.self_attn.q_proj.weight"),
        ("Ming, a vector", "spk_head.weight"),
        ("Ming, a clone", "encoder.cls_embed"),
    ],
)
async def test_with_a_part_broken_its_waveform_is_not_the_recorded_one(broken, case, tensor):
    assert await broken(case, tensor) > 1e-3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_text": "Ah."}, "ref_audio"),
        ({"speaker_embedding": [0.0] * 191}, "speaker_embedding"),
        ({"speaker_embedding": [0.0] * 192, "ref_text": "Ah."}, "ref_text"),
        ({"instructions": '{"mood": "sad"}'}, "instructions"),
        ({"instructions": '{"IP": '}, "instructions"),
        ({"instructions": '{"IP": "\\ud800"}'}, "instructions"),
        ({"task_type": "VoiceDesign"}, "instructions"),
    ],
)
async def test_a_bad_request_names_its_field(loaded, fields, param):
    assert (await expect_refusal(loaded("Ming TTS"), HELLO | fields))[0] == param


def test_a_json_object_fills_the_makers_caption(loaded):
    caption = (
        '{"audio_sequence": [{"序号": 1, "说话人": "speaker_1", "方言": null, "风格": null, "语速": "快速", '
        '"基频": null, "音量": null, "情感": "高兴", "BGM": {"Genre": null, "Mood": null, '
        '"Instrument": null, "Theme": null, "ENV": null, "SNR": null}, "IP": null}]}'
    )
    stage = loaded("Ming TTS")
    spelt = stage._adapter._tokenizer.encode_template("{caption}<|endoftext|>", caption=caption)
    assert prompt_of(stage, HELLO, instructions='{"情感": "高兴", "语速": "快速"}')[-len(spelt) :] == spelt


async def test_its_frames_are_latents_whose_rate_follows_from_its_configuration(tiny, tmp_path):
    folder = shutil.copytree(tiny("Ming TTS"), tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["audio_tokenizer_config"]["sample_rate"] = 22_050
    (folder / "config.json").write_text(json.dumps(config))
    speech = await synthesize(stage := load_stage(folder), HELLO, max_new_tokens=6)
    assert (stage.capabilities["codec_frame_rate"], speech.frames, len(speech.samples)) == (
        6.25,
        6,
        6 * 882 * 4,
    )

    (folder / "config.json").write_text(json.dumps(config | {"model_type": "bailingmm"}))
    with pytest.raises(SetupError, match="not served"):
        load_stage(folder)


def test_it_builds_at_the_published_size(at_full_size):
    adapter, billions = at_full_size("Ming TTS")
    assert (billions, adapter.engine.sample_rate, adapter.capabilities.codec_frame_rate) == (
        1.5,
        44_100,
        12.5,
    )
