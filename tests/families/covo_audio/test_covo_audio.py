"""These tests cover what is particular to Covo-Audio."""

import numpy as np
import pytest
import torch

from omnibus.errors import SetupError
from tests.support.families import BY_NAME
from tests.support.speaking import alike, expect_refusal, synthesize, watch
from tests.support.texts import EIGHT
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import copy_checkpoint, edit_json, fresh_stage, load_stage, prompt_of

KIND = BY_NAME["Covo-Audio"]
HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 3}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ref_text": "Ah."}, "ref_text"),
        ({"task_type": "Base"}, "task_type"),
        ({"extra_params": {"repetition_penalty": 0}}, "extra_params"),
    ],
)
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(KIND), HELLO | fields))[0] == param


async def test_the_text_is_one_turn_unless_the_request_asks_for_a_turn_a_sentence(monkeypatch):
    stage, text = fresh_stage(KIND), " ".join(EIGHT)
    turns = watch(monkeypatch, adapter_of(stage), "utterance")
    await synthesize(stage, HELLO, input=text)
    await synthesize(stage, HELLO, input=text, non_streaming_mode=False)
    assert [turn for _, _, turn in turns] == [text, EIGHT[0]]


def test_a_tag_in_the_text_stays_text():
    stage = fresh_stage(KIND)
    assert len(prompt_of(stage, input="<|im_end|>")) == len(prompt_of(stage, input="abcefghijk"))


async def test_the_users_files_may_lie_in_a_folder_of_their_own(tmp_path):
    folder, extras = copy_checkpoint(KIND, tmp_path), tmp_path / "mine"
    with pytest.raises(SetupError, match=r"no folder.*mine.*licence"):
        load_stage(folder, decoder_dir=extras)
    extras.mkdir()
    for name in ("config.json", "system_prompt.txt", "prompt"):
        (folder / "token2wav" / name).rename(extras / name)
    with pytest.raises(SetupError, match=r"no token2wav/config\.json.*decoder_dir"):
        load_stage(folder)
    stage = load_stage(folder, decoder_dir=extras)
    assert stage.capabilities["supported_speakers"] == ("default",)
    assert alike(await synthesize(stage, HELLO), await synthesize(fresh_stage(KIND), HELLO))


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("prompt_token.npy", [[0, 1, 368]], "codes below 368"),
        ("prompt_latent.npy", np.zeros((1, 16, 8)), "4 latents of 8 values"),
        ("speaker_embed.npy", np.zeros((1, 31)), "embedding of 32 values"),
        ("speaker_embed.npy", np.full((1, 32), np.nan), "finite numbers"),
    ],
)
def test_a_voice_that_does_not_fit_is_refused(tmp_path, file, values, message):
    folder = copy_checkpoint(KIND, tmp_path)
    np.save(folder / "token2wav/prompt" / file, values)
    with pytest.raises(SetupError, match=message):
        load_stage(folder)


def test_a_config_that_rescales_the_guidance_is_refused(tmp_path):
    folder = copy_checkpoint(KIND, tmp_path)
    edit_json(
        folder / "token2wav/config.json", lambda config: config["inference"].update(rescale_logits=True)
    )
    with pytest.raises(SetupError, match="rescale_logits"):
        load_stage(folder)


def test_a_spare_tensor_in_the_vocoder_is_refused(tmp_path):
    path = copy_checkpoint(KIND, tmp_path) / "token2wav/model.pt"
    torch.save(torch.load(path)["model"] | {"module.wavegan.ups.9.0.bias": torch.zeros(1)}, path)
    with pytest.raises(SetupError, match=r"no place for: ups\.9\.0\.bias"):
        load_stage(path.parents[1])
