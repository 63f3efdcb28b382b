"""These tests cover what is particular to Ming-TTS."""

import pytest

from omnibus.errors import SetupError
from tests.support.families import BY_NAME
from tests.support.speaking import expect_refusal, synthesize
from tests.support.tts_internals import adapter_of, tokenizer_of
from tests.support.tts_stages import copy_checkpoint, edit_json, fresh_stage, load_stage, prompt_of

KIND = BY_NAME["Ming TTS"]
HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}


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
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(KIND), HELLO | fields))[0] == param


def test_a_json_object_fills_the_caption_template():
    caption = (
        '{"audio_sequence": [{"序号": 1, "说话人": "speaker_1", "方言": null, "风格": null, "语速": "快速", '
        '"基频": null, "音量": null, "情感": "高兴", "BGM": {"Genre": null, "Mood": null, '
        '"Instrument": null, "Theme": null, "ENV": null, "SNR": null}, "IP": null}]}'
    )
    stage = fresh_stage(KIND)
    tokens = tokenizer_of(adapter_of(stage)).encode_template("{caption}<|endoftext|>", caption=caption)
    assert prompt_of(stage, HELLO, instructions='{"情感": "高兴", "语速": "快速"}')[-len(tokens) :] == tokens


async def test_the_frame_rate_follows_from_the_configuration(tmp_path):
    folder = copy_checkpoint(KIND, tmp_path)
    edit_json(
        folder / "config.json", lambda config: config["audio_tokenizer_config"].update(sample_rate=22_050)
    )
    speech = await synthesize(stage := load_stage(folder), HELLO, max_new_tokens=6)
    assert stage.capabilities["codec_frame_rate"] == 6.25
    assert (speech.frames, len(speech.samples)) == (6, 6 * 882 * 4)


def test_a_model_without_patches_is_refused(tmp_path):
    folder = copy_checkpoint(KIND, tmp_path)
    edit_json(folder / "config.json", lambda config: config["ditar_config"].update(patch_size=1))
    with pytest.raises(SetupError, match="not served"):
        load_stage(folder)


def test_a_vae_that_cannot_stream_is_refused(tmp_path):
    path = copy_checkpoint(KIND, tmp_path) / "config.json"
    path.write_text(path.read_text().replace('"use_sliding_window": true', '"use_sliding_window": false'))
    with pytest.raises(SetupError, match="no sliding window"):
        load_stage(path.parent)
