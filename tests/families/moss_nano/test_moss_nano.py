"""These tests cover what is particular to MOSS-TTS-Nano."""

import math

import pytest

from omnibus.errors import SetupError
from tests.families.moss_nano.checkpoint import codec_config, config_of, shapes_of
from tests.families.moss_tts.checkpoint import codec_shapes
from tests.support.families import BY_NAME
from tests.support.speaking import expect_refusal, synthesize, watch
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import copy_checkpoint, fresh_stage, load_stage, prompt_of, short_request

KIND = BY_NAME["MOSS Nano"]


def test_the_real_layouts_have_as_many_parameters_as_the_published_checkpoints():
    layouts = shapes_of(config_of("real")), codec_shapes(codec_config("real"))
    assert [sum(map(math.prod, shapes.values())) for shapes in layouts] == [117_311_232, 21_969_664]


async def test_it_only_clones():
    assert (await expect_refusal(fresh_stage(KIND), {"input": "Hi."}))[0] == "ref_audio"


def test_a_text_cannot_hold_a_special_token():
    end = config_of("tiny")["audio_end_token_id"]
    assert end not in [token for token, _ in prompt_of(fresh_stage(KIND), input="Hi <|audio_end|>.")]
    assert prompt_of(fresh_stage(KIND), input="</user_inst>") == prompt_of(
        fresh_stage(KIND), input=" /user_inst "
    )


async def test_numbers_are_spelt_and_the_text_gets_a_final_stop(monkeypatch):
    utterances = watch(monkeypatch, adapter_of(stage := fresh_stage(KIND)), "utterance")
    await synthesize(stage, short_request(KIND, input="Take 2"))
    assert [text for *_, text in utterances] == ["Take two。"]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "tokenizer.model"])
def test_a_file_that_was_cut_is_named(tmp_path, name):
    file = copy_checkpoint(KIND, tmp_path) / name
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(SetupError, match=name):
        load_stage(file.parent)
