"""A checkpoint that cannot be loaded gives one line with the cause, whatever its family and the command."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from omnibus import Client
from omnibus.errors import SetupError
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from tests.support import stable_audio
from tests.support.checkpoints import tiny_chat, tiny_diffusion
from tests.support.families import BY_NAME, NETWORKS, each_kind
from tests.support.processes import fork_omnibus, free_port
from tests.support.published import published_file
from tests.support.tts_stages import copy_checkpoint, edit_json


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def narrow(file, ending):
    """Drop a column of the first tensor whose name has this ending."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = min(name for name in tensors if name.endswith(ending))
    save_file(tensors | {name: tensors[name][:, :-1].contiguous()}, file, {"format": "pt"})


def refusal(folder):
    with pytest.raises(SetupError) as raised:
        family_of(str(folder)).load(ModelSpec("model", str(folder), "cpu"), Client())
    (line,) = str(raised.value).splitlines()
    return line


def only_line(*arguments):
    result = fork_omnibus(*arguments)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@each_kind(NETWORKS)
def test_a_speech_model_names_the_file_that_was_cut(tmp_path, kind):
    folder = copy_checkpoint(kind, tmp_path)
    names = ("config.json", "params.json", "tekken.json", "*.safetensors", "*.pt", "*.pth", "*.onnx")
    files = [file for part in ("", *kind.subfolders) for name in names for file in (folder / part).glob(name)]
    assert len(files) > 1
    for file in files:
        content = file.read_bytes()
        cut(file)
        assert str(file) in refusal(folder)
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("tokenizer/tokenizer.json", lambda file: file.unlink(), "tokenizer has no spiece.model or"),
        ("tokenizer/tokenizer.json", cut, "tokenizer/tokenizer.json does not load as JSON"),
        ("text_encoder/config.json", lambda file: file.unlink(), "text_encoder has no config.json"),
        ("text_encoder/model.safetensors", lambda file: narrow(file, "k.weight"), "SelfAttention.k.weight"),
        (
            "transformer/diffusion_pytorch_model.safetensors",
            lambda file: narrow(file, "to_q.weight"),
            "attn1.to_q.weight",
        ),
        (
            "transformer/config.json",
            lambda file: edit_json(file, lambda config: config.update(sample_size="long")),
            "'long'",
        ),
    ],
)
def test_a_pipeline_names_the_cause(tmp_path, file, change, cause):
    folder = shutil.copytree(stable_audio.build_checkpoint(), tmp_path / "copy")
    change(folder / file)
    assert cause in refusal(folder)


def test_a_folder_of_links_without_their_targets_and_a_stray_file_say_what_they_are(tmp_path):
    (tmp_path / "config.json").symlink_to("../../blobs/0123")
    assert "config.json is a link to something that is not here" in refusal(tmp_path)
    (tmp_path / "config.json").unlink()
    (tmp_path / "own").write_text("[models.piper]")
    assert refusal(tmp_path / "own").startswith(f"{tmp_path / 'own'} is a file")


def test_a_wrong_shape_that_shows_only_in_the_warm_up_is_one_line_from_a_worker(tmp_path):
    narrow(tiny_chat.checkpoint(tmp_path) / "model.safetensors", "down_proj.weight")
    result = fork_omnibus("worker", tmp_path)
    placement, cache, error = result.stderr.splitlines()
    assert result.returncode == 1
    assert placement == f"Loading {tmp_path} on cpu in float32, with 8-bit weights where the model allows."
    assert cache.startswith("The KV cache")
    assert f"{tmp_path} does not load as a model of the llama family (" in error


@pytest.mark.real_weights
def test_a_missing_key_is_one_line_from_check(tmp_path):
    folder = copy_checkpoint(BY_NAME["Fish Speech"], tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("text_config"))
    assert "'text_config' is missing" in only_line("check", folder)


def test_a_config_of_the_wrong_form_is_one_line_from_pull_and_from_serve(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps([{"model_type": "moss_tts_delay"}]))
    ports = "--port", free_port(), "--nats-port", free_port(), "--data-dir", tmp_path / "data"
    for command in (["pull"], ["serve", *ports]):
        assert "does not load as a model of the moss-tts family (AttributeError" in only_line(
            *command, tmp_path
        )


def test_a_tokenizer_that_is_only_a_sentencepiece_model_is_read(tmp_path):
    """PixArt's is published in that form."""
    pipeline = tiny_diffusion.pixart()
    pipeline.text_encoder.resize_token_embeddings(32_128, mean_resizing=False)
    folder = tiny_diffusion.saved(pipeline, tmp_path)
    (folder / "tokenizer" / "tokenizer.json").unlink()
    for name in ("spiece.model", "tokenizer_config.json"):
        file = published_file("PixArt-alpha/PixArt-XL-2-512x512", f"tokenizer/{name}", f"published/t5/{name}")
        shutil.copyfile(file, folder / "tokenizer" / name)
    stage = family_of(str(folder)).load(ModelSpec("model", str(folder), "cpu"), Client())
    assert stage._adapter._pipeline.tokenizer.tokenize("A red bus") == ["▁A", "▁red", "▁bus"]


@pytest.mark.real_weights
def test_a_model_that_loads_and_fails_a_request_is_one_line_from_check(tmp_path):
    folder = copy_checkpoint(BY_NAME["Higgs v3"], tmp_path)
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["model"]["vocab"].update(Z=10**6))
    assert "fails a request (IndexError" in only_line("check", folder, "--text", "Zebra")
