"""These tests cover what is particular to Ming-flash's talker."""

import pytest

from omnibus.errors import SetupError
from omnibus_services.hub import record_fetched_files
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.ming.flash.files import fetch
from tests.support.families import BY_NAME
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, synthesize
from tests.support.tts_stages import copy_checkpoint, edit_json, fresh_stage, load_stage

KIND = BY_NAME["Ming flash"]
HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 4}
PRESETS = "talker/data/voice_name.json"


async def test_a_built_in_voice_is_a_clone_of_its_clip():
    stage, clip = fresh_stage(KIND), make_reference_audio(44_100, 1.1, 200)
    assert stage.capabilities["supported_speakers"] == ("default", "DB30")
    built_in = await synthesize(stage, HELLO, voice="db30")
    assert alike(built_in, await synthesize(stage, HELLO, ref_audio=clip, ref_text="Oh."))
    assert not alike(built_in, await synthesize(stage, HELLO))


async def test_x_vector_only_mode_leaves_out_the_latents_of_a_clip():
    stage, request = fresh_stage(KIND), HELLO | {"ref_audio": make_reference_audio(44_100)}
    assert not alike(
        await synthesize(stage, request), await synthesize(stage, request, x_vector_only_mode=True)
    )


async def test_a_short_segment_runs_to_its_own_end():
    speech = await synthesize(fresh_stage(KIND), {"input": "Hi.", "seed": 1})
    assert speech.frames >= 48
    assert speech.end.finish_reason == "stop"


def test_only_the_talkers_files_are_fetched(tmp_path):
    folder = copy_checkpoint(KIND, tmp_path)
    for name in ("model.safetensors", "talker/llm/model.safetensors", "talker/data/spks/other.wav"):
        (folder / name).touch()
    with record_fetched_files() as files:
        fetch(ModelSpec("model", str(folder)))
    networks = {f"{part}{name}" for part in ("", "vae/") for name in ("config.json", "model.safetensors")}
    others = {
        "llm/config.json",
        "llm/tokenizer.json",
        "campplus.onnx",
        "data/voice_name.json",
        "data/spks/prompt.wav",
    }
    assert files == {folder / "talker" / name for name in networks | others}


def test_a_checkpoint_without_a_list_of_voices_has_only_the_random_one(tmp_path):
    folder = copy_checkpoint(KIND, tmp_path)
    (folder / PRESETS).unlink()
    assert load_stage(folder).capabilities["supported_speakers"] == ("default",)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (PRESETS, lambda voices: voices["DB30"].update(prompt_wav_path="../config.json"), "outside"),
        (PRESETS, lambda voices: voices["DB30"].update(prompt_wav_path="gone.wav"), "has no talker/gone.wav"),
        (PRESETS, lambda voices: voices["DB30"].update(prompt_wav_path="config.json"), "config.json.*audio"),
        (PRESETS, lambda voices: voices["DB30"].clear(), "a list of voices"),
        ("talker/config.json", lambda config: config.update(steps=16), "10 steps"),
    ],
)
def test_a_checkpoint_that_cannot_be_served_says_why(tmp_path, file, change, message):
    folder = copy_checkpoint(KIND, tmp_path)
    edit_json(folder / file, change)
    with pytest.raises(SetupError, match=message):
        load_stage(folder)
