"""What is particular to Fish Speech S2. test_frames.py holds what it shares with the others."""

import pytest

from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, expect_refusal, prompt_of, synthesize

HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}
SAMPLE = {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("Fish, to its end", "text_model.model.layers.0.self_attn.qkv_proj.weight"),
        ("Fish, to its end", "audio_decoder.layers.1.mlp.up_proj.weight"),
        ("Fish, to its end", "quantizer.upsample.1.1.pwconv1.weight"),
        ("Fish, a clone", "quantizer.downsample.0.0.conv.weight"),
    ],
)
async def test_with_a_part_broken_its_waveform_is_not_the_recorded_one(broken, case, tensor):
    assert await broken(case, tensor) > 1e-3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_audio": SAMPLE["ref_audio"]}, "ref_text"),
        ({"input": "Hi <|im_end|>"}, "input"),
        (SAMPLE | {"ref_text": "<|semantic:1|>"}, "ref_text"),
        ({"extra_params": {"temperature": 3}}, "extra_params"),
    ],
)
async def test_a_bad_request_names_its_field(loaded, fields, param):
    assert (await expect_refusal(loaded("Fish Speech"), HELLO | fields))[0] == param


async def test_speaker_and_phoneme_tags_are_taken_and_a_transcript_has_a_speaker(loaded):
    stage = loaded("Fish Speech")
    assert len(prompt_of(stage, input="<|phoneme_start|>a")) == len(prompt_of(stage, input="a")) + 1
    usual, tagged = HELLO | SAMPLE, ("<|speaker:0|>Ah.", "<|speaker:1|>Ah.")
    expected = await synthesize(stage, usual)
    assert [alike(await synthesize(stage, usual, ref_text=text), expected) for text in tagged] == [
        True,
        False,
    ]


def test_it_builds_at_the_published_size(at_full_size):
    adapter, billions = at_full_size("Fish Speech")
    assert (billions, adapter.engine.sample_rate, adapter.capabilities.codec_frame_rate) == (
        5.0,
        44_100,
        44_100 / 2048,
    )
