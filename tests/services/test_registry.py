import pytest

from omnibus.errors import SetupError
from omnibus_services.registry import family_of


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
