"""What is particular to MOSS-TTS. test_frames.py holds what it shares with the others."""

import json
import shutil

import pytest

from omnibus.errors import SetupError
from tests.support.speaking import expect_refusal, load_stage, off_the_recording, prompt_of

HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("MOSS delay, a clone", "emb_ext.5.weight"),
        ("MOSS delay, a clone", "encoder.3.transformer.layers.0.mlp.up_proj.weight"),
        ("MOSS local, a clone", "local_transformer.layers.0.self_attn.qkv_proj.weight"),
        ("MOSS local, a clone", "decoder.2.transformer.layers.0.self_attn.o_proj.weight"),
    ],
)
async def test_with_a_part_broken_its_waveform_is_not_the_recorded_one(broken, case, tensor):
    assert await broken(case, tensor) > 1e-3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"task_type": "Base"}, "ref_audio"),
        ({"task_type": "VoiceDesign"}, "instructions"),
        ({"speaker_embedding": [0.0]}, "speaker_embedding"),
    ],
)
async def test_a_bad_request_names_its_field(loaded, fields, param):
    assert (await expect_refusal(loaded("MOSS local"), HELLO | fields))[0] == param


def test_a_language_is_named_in_english_however_it_was_given(loaded):
    german, by_code, none = (
        prompt_of(loaded("MOSS delay"), HELLO, language=each) for each in ("german", "de-AT", "Auto")
    )
    assert (german == by_code, len(german) - len(none)) == (True, len("German") - len("None"))


async def test_its_codec_may_lie_elsewhere_and_the_first_local_transformer_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("MOSS local"), tmp_path / "copy")
    codec = (folder / "audio_tokenizer").rename(tmp_path / "codec")
    assert await off_the_recording(load_stage(folder, codec=str(codec)), "MOSS local, a clone") < 1e-4
    (folder / "config.json").write_text(json.dumps({"model_type": "moss_tts_delay", "local_num_layers": 4}))
    with pytest.raises(SetupError, match=r"Local-Transformer-v1\.5"):
        load_stage(folder)


def test_want_of_memory_at_the_start_is_not_blamed_on_the_files(tiny):
    with pytest.raises(SetupError, match=r"does not fit its device.*Lower max_batch"):
        load_stage(tiny("MOSS local"), max_batch=2**40)


@pytest.mark.parametrize(
    ("kind", "size", "rate"), [("MOSS delay", 10.3, 24_000), ("MOSS local", 6.7, 48_000)]
)
def test_it_builds_at_the_published_size(at_full_size, kind, size, rate):
    adapter, billions = at_full_size(kind)
    assert (billions, adapter.engine.sample_rate, adapter.capabilities.codec_frame_rate) == (size, rate, 12.5)
