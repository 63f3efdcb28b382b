"""These tests cover what is particular to MOSS-TTS."""

import json

import pytest

from omnibus.errors import SetupError
from tests.parity.recorded import distance_from_recording
from tests.support.families import BY_NAME, CASES
from tests.support.speaking import expect_refusal, synthesize
from tests.support.tts_stages import (
    copy_checkpoint,
    fresh_stage,
    load_stage,
    prompt_of,
    tiny_checkpoint,
)

DELAY, LOCAL = BY_NAME["MOSS delay"], BY_NAME["MOSS local"]
HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"task_type": "Base"}, "ref_audio"),
        ({"task_type": "VoiceDesign"}, "instructions"),
        ({"speaker_embedding": [0.0]}, "speaker_embedding"),
    ],
)
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(LOCAL), HELLO | fields))[0] == param


def test_a_language_is_named_in_english_however_it_was_given():
    german, by_code, none = (
        prompt_of(fresh_stage(DELAY), HELLO, language=each) for each in ("german", "de-AT", "Auto")
    )
    assert german == by_code
    assert len(german) - len(none) == len("German") - len("None")


async def test_its_codec_may_lie_elsewhere_and_the_first_local_transformer_is_refused(tmp_path):
    folder = copy_checkpoint(LOCAL, tmp_path)
    codec = (folder / "audio_tokenizer").rename(tmp_path / "codec")
    speech = await synthesize(load_stage(folder, codec=str(codec)), CASES["MOSS local, a clone"][1])
    assert distance_from_recording(speech.samples, "MOSS local, a clone") < 1e-4
    (folder / "config.json").write_text(json.dumps({"model_type": "moss_tts_delay", "local_num_layers": 4}))
    with pytest.raises(SetupError, match=r"Local-Transformer-v1\.5"):
        load_stage(folder)


def test_a_lack_of_memory_at_the_start_is_not_blamed_on_the_files():
    with pytest.raises(SetupError, match=r"does not fit its device.*Lower max_batch"):
        load_stage(tiny_checkpoint(LOCAL), max_batch=2**40)
