import importlib
import re

import pytest

from omnibus.errors import SetupError
from omnibus_services.registry import FAMILIES, family_of


def test_smollm2_is_the_short_name_of_the_llama_family():
    assert family_of("smollm2").name == "llama"


def test_a_bare_llama_is_a_folder_and_never_a_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match="There is no model") as caught:
        family_of("llama")
    names = str(caught.value).partition("by name: ")[2].split(", ")
    assert "smollm2" in names
    assert "llama" not in names

    (tmp_path / "llama").mkdir()
    (tmp_path / "llama" / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    assert family_of("llama").name == "llama"


@pytest.mark.parametrize(
    ("source", "meant"),
    [
        ("whisper-small", "openai/whisper-small"),
        ("wisper-large-v3", "openai/whisper-large-v3"),
        ("Whisper", "whisper"),
        ("pipr", "piper"),
        ("smollm2-360m", "HuggingFaceTB/SmolLM2-360M-Instruct"),
        ("Qwen3-TTS-12Hz-0.6B-Base", "Qwen/Qwen3-TTS-12Hz-0.6B-Base"),
        ("stable-diffusion", "stable-diffusion-v1-5/stable-diffusion-v1-5"),
        ("ljspeech-medium", "en_US-ljspeech-medium"),
        ("Qwen3-8B", None),
    ],
)
def test_a_name_that_is_nearly_right_gets_a_suggestion(source, meant):
    with pytest.raises(SetupError) as caught:
        family_of(source)
    assert re.findall("Did you mean '(.*?)'", str(caught.value)) == [meant] * bool(meant)


def test_each_familys_default_checkpoint_is_listed_and_is_suggested_without_its_owner():
    for family in FAMILIES:
        default = getattr(importlib.import_module(f"{family.package}.files"), "REPOSITORY", None)
        assert not default or not family.checkpoints or default in family.checkpoints
        for checkpoint in family.checkpoints:
            assert family_of(checkpoint) is family
            try:
                assert family_of(checkpoint.rpartition("/")[2]) is family
            except SetupError as error:
                assert family_of(re.findall("Did you mean '(.*?)'", str(error))[0]) is family
