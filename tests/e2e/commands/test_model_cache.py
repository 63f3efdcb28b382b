"""What is downloaded into the model cache, and what becomes of a file that is damaged or does not fit."""

import json
import os
import shutil
import subprocess

import pytest
from safetensors.torch import load_file, save_file

from omnibus_services import checksums
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.piper.files import DEFAULT_VOICE, REPOSITORY, fetch
from tests.support.checkpoints import tiny_chat, tiny_diffusion
from tests.support.families import BY_NAME
from tests.support.hub import COMMIT, hub
from tests.support.processes import OMNIBUS, clean_environment, fork_omnibus
from tests.support.tts_stages import copy_checkpoint

MODEL = "someone/model"


def pull(server, *what):
    return fork_omnibus("pull", *what or [MODEL], "--no-broker", **server.environment)


def last_line(result):
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    return result.stderr.splitlines()[-1]


def damage(file):
    """Zero the middle of a file, and keep its size and its modification time."""
    status = file.stat()
    with file.open("r+b") as opened:
        opened.seek(status.st_size // 2)
        opened.write(bytes(min(2**20, status.st_size // 4)))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def add_shards(folder, stem="model"):
    """Save a folder's weights a second time, in two shards, and return the shards' names."""
    tensors = load_file(folder / f"{stem}.safetensors")
    shards = {name: f"{stem}-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return set(shards.values())


def weights_in(names):
    return {name for name in names if name.endswith((".safetensors", ".bin", ".pth"))}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return tiny_chat.checkpoint(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def server(chat, tmp_path):
    with hub({MODEL: chat}, tmp_path / "cache") as server:
        server.snapshot = tmp_path / "cache" / "models--someone--model" / "snapshots" / COMMIT
        yield server


@pytest.mark.parametrize("codec_path", ["", "audio_tokenizer/"])
def test_higgs_v2_is_published_whole_and_in_shards_and_is_fetched_once(tmp_path, codec_path):
    folder = copy_checkpoint(BY_NAME["Higgs v2"], tmp_path)
    add_shards(folder)
    add_shards(folder / "audio_tokenizer")
    codec = (folder / "audio_tokenizer").rename(tmp_path / "codec") if codec_path == "" else folder
    with hub({MODEL: folder, "bosonai/higgs-audio-v2-tokenizer": codec}, tmp_path / "cache") as server:
        assert pull(server).returncode == 0
    assert weights_in(server.asked) == {"model.safetensors", f"{codec_path}model.safetensors"}


def test_only_the_shards_that_the_index_names_are_fetched(chat, tmp_path):
    shards = add_shards(folder := shutil.copytree(chat, tmp_path / "copy"))
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    with hub({MODEL: folder}, tmp_path / "cache") as server:
        assert pull(server).returncode == 0
    assert weights_in(server.asked) == shards


def test_of_a_file_in_two_formats_one_is_fetched(tmp_path):
    folder = copy_checkpoint(BY_NAME["VoxCPM2"], tmp_path)
    (folder / "audiovae.safetensors").write_bytes(b"the same weights")
    with hub({MODEL: folder}, tmp_path / "cache") as server:
        assert pull(server).returncode == 0
    assert weights_in(server.asked) == {"model.safetensors", "audiovae.safetensors"}


def test_each_component_of_a_pipeline_is_fetched_in_the_form_that_its_library_reads(site, tmp_path):
    folder = tiny_diffusion.saved(tiny_diffusion.stable_diffusion(), tmp_path / "sd")
    shards = add_shards(folder / "unet", "diffusion_pytorch_model")
    add_shards(folder / "text_encoder")
    (folder / "vae" / "ema_model.safetensors").write_bytes(b"for training")
    with hub({MODEL: folder}, tmp_path / "cache") as server:
        site.worker(MODEL, **server.environment)
    whole = {"text_encoder/model.safetensors", "vae/diffusion_pytorch_model.safetensors"}
    assert weights_in(server.asked) == whole | {f"unet/{shard}" for shard in shards}


@pytest.mark.real_weights
def test_a_worker_replaces_a_voice_with_a_megabyte_of_zeros_before_it_speaks(site, tmp_path):
    (published := tmp_path / "voices" / "en" / "en_US" / "ljspeech" / "medium").mkdir(parents=True)
    files = fetch(ModelSpec("piper", "piper"))[DEFAULT_VOICE]
    for file in (files.graph, files.config):
        (published / file.name).symlink_to(file)
    with hub({REPOSITORY: tmp_path / "voices"}, tmp_path / "cache") as server:
        assert pull(server, "piper").returncode == 0
        (graph,) = tmp_path.glob("cache/**/*.onnx")
        damage(graph)
        assert "was damaged" in site.worker("piper", **server.environment).output
    assert graph.read_bytes() == files.graph.read_bytes()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
@pytest.mark.parametrize("links", [True, False], ids=["in place", "copied without links"])
def test_a_damaged_file_is_fetched_again(chat, server, tmp_path, name, links):
    assert pull(server).returncode == 0
    if not links:
        shutil.copytree((tmp_path / "cache").rename(tmp_path / "first"), tmp_path / "cache")
    damage(server.snapshot / name)
    server.asked.clear()
    assert f"{name} was damaged" in pull(server).stderr
    assert server.asked == {name}
    assert (server.snapshot / name).read_bytes() == (chat / name).read_bytes()


def test_without_a_network_an_intact_cache_serves_and_a_damaged_one_is_refused(server, tmp_path):
    assert pull(server).returncode == 0
    server.asked.clear()
    # Another program's cache has neither of these.
    for folder in ("verified", "trees"):
        shutil.rmtree(server.snapshot.parents[1] / folder)
    assert (pull(server).returncode, server.asked) == (0, set())
    server.environment["HF_HUB_OFFLINE"] = "1"
    assert pull(server).returncode == 0
    damage(server.snapshot / "model.safetensors")
    assert "model.safetensors is damaged. Cannot download" in last_line(pull(server))


def test_a_file_is_read_only_when_it_is_new_or_has_changed(server, monkeypatch):
    assert pull(server).returncode == 0
    read, digest = [], checksums._digest
    monkeypatch.setattr(checksums, "_digest", lambda path, start: read.append(path) or digest(path, start))
    names = [path.name for path in server.snapshot.iterdir()]
    assert all(checksums.is_intact(server.snapshot, name) for name in names)
    assert read == []
    (server.snapshot / "model.safetensors").touch()
    assert all(checksums.is_intact(server.snapshot, name) for name in names)
    assert read == [server.snapshot / "model.safetensors"]


def test_a_download_that_arrives_damaged_is_refused_and_the_next_one_replaces_it(chat, server):
    server.in_transit = lambda content: content[::-1] if len(content) > 100_000 else content
    assert "model.safetensors from someone/model does not have the hub's hash" in last_line(pull(server))
    server.in_transit = bytes
    assert pull(server).returncode == 0
    assert (server.snapshot / "model.safetensors").read_bytes() == (chat / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("options", "then", "expected"),
    [
        ("size=200k", "true", "is full (Not enough free disk space"),
        ("size=200k", 'cat /dev/zero >"$HF_HOME/other"', "is full ("),
        ("nr_inodes=5", "true", "is full ([Errno 28]"),
        ("ro", "true", "is not writable"),
    ],
)
def test_a_cache_whose_disk_takes_no_more_says_so(server, tmp_path, options, then, expected):
    (tmp_path / "cache").mkdir()
    in_namespace, mount = ["unshare", "-rm", "sh", "-c"], f'mount -t tmpfs -o {options} tmpfs "$HF_HOME"'
    settings = {"env": clean_environment(**server.environment), "capture_output": True, "text": True}
    if not shutil.which("unshare") or subprocess.run([*in_namespace, mount], **settings).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    command = [*in_namespace, f'{mount}; {then}; exec "$@"', "sh", *OMNIBUS, "pull", MODEL, "--no-broker"]
    assert f"{tmp_path / 'cache'} {expected}" in last_line(subprocess.run(command, **settings))
