"""These tests cover what is particular to MOSS-TTS-Realtime."""

import math

import pytest

from tests.families.moss_realtime.checkpoint import config_of, shapes_of
from tests.support.families import BY_NAME
from tests.support.speaking import expect_refusal
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import build_utterance, fresh_stage, short_request

KIND = BY_NAME["MOSS Realtime"]


def test_the_real_layout_has_as_many_tensors_and_parameters_as_the_published_checkpoint():
    shapes = shapes_of(config_of("real"))
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (403, 2_331_940_864)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_audio": None, "ref_text": None}, "ref_audio"),
        ({"task_type": "VoiceDesign", "instructions": "Old."}, "task_type"),
        ({"extra_params": {"repetition_penalty": 0}}, "extra_params"),
    ],
)
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(KIND), short_request(KIND, **fields)))[0] == param


def test_only_twelve_tokens_of_text_precede_the_speech_and_none_is_special():
    adapter = adapter_of(fresh_stage(KIND))
    short, long = (build_utterance(adapter, input=text) for text in ("a", "a" * 12 + "<|text_pad|>"))
    assert len(long.keys) - len(short.keys) == 11
    *text, text_pad = long.steps["tokens"]
    assert len(text) == 1 + len("<|text_pad|>")
    assert text_pad not in text
