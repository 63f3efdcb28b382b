"""Listing and dividing GPUs, for which the product runs other programs."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omnibus_deploy.logs import LogFormat, LogLevel
from omnibus_deploy.stack.config import Stack
from omnibus_deploy.supervisor import gpu_locks
from omnibus_deploy.supervisor.gpu_locks import claim_gpu
from omnibus_deploy.supervisor.gpus import probe_gpus
from omnibus_deploy.supervisor.launch import ServeConfig, _build_commands
from omnibus_gateway.policy import Policy
from omnibus_services.registry import Family, family_by_name
from omnibus_services.spec import ModelSpec, Rank
from tests.support.nvidia_smi import install_nvidia_smi

FAMILY = family_by_name("smollm2")
# This stands for the probe, on a machine with cards of 24, 80 and 48 GB.
PROBE = """
import json, os
cards = [("a", 24), ("b", 80), ("c", 48)]
visible = [cards[int(n)] for n in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2").split(",")]
print(json.dumps({uuid: size * 10**9 for uuid, size in visible}))
raise SystemExit
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch)


@pytest.fixture
def replace_torch(driver, tmp_path, monkeypatch):
    """The probe imports this in place of torch."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return (tmp_path / "torch.py").write_text


@pytest.fixture
def three_cards(replace_torch, monkeypatch):
    """A model's source is its size in GB, and how many seconds its download takes."""

    def weight_bytes(_, spec):
        size, seconds = json.loads(spec.source)
        time.sleep(seconds)
        return size * 10**9

    replace_torch(PROBE)
    monkeypatch.setattr(Family, "weight_bytes", weight_bytes)
    monkeypatch.setattr(gpu_locks, "GATHER_SECONDS", 0.5)


def start_together(folder, *sources):
    def claim(source):
        spec = claim_gpu(folder / "locks", FAMILY, ModelSpec("model", str(source)))
        return spec.device, spec.gpu_share

    with ThreadPoolExecutor(len(sources)) as threads:
        return list(threads.map(claim, sources))


def test_the_largest_model_gets_the_largest_gpu_though_it_is_ready_last(three_cards, tmp_path):
    places = start_together(tmp_path, [1, 0], [4, 0], [20, 1.5])
    assert places == [("cuda:0", 1), ("cuda:2", 1), ("cuda:1", 1)]


def test_workers_keep_to_the_operators_visible_devices(three_cards, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    (first, small), (second, large) = start_together(tmp_path, [4, 0], [16, 0])
    assert (first, second, os.environ["CUDA_VISIBLE_DEVICES"]) == ("cuda:0", "cuda:0", "2")
    assert (small, large) == pytest.approx((10.5 / 48, 37.5 / 48), abs=1e-3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert start_together(tmp_path, [4, 0]) == [(None, 1)]


def test_a_later_worker_moves_nobody_and_a_dead_one_holds_nothing(three_cards, tmp_path):
    (tmp_path / "locks").mkdir()
    (tmp_path / "locks" / "dead.worker").touch()
    assert start_together(tmp_path, [1, 0]) == [("cuda:1", 1)]
    assert start_together(tmp_path, [20, 0]) == [("cuda:2", 1)]


def test_a_worker_with_a_folder_of_locks_never_falls_back_to_the_cpu(replace_torch, tmp_path):
    replace_torch("print({}); raise SystemExit")
    assert start_together(tmp_path, [1, 0]) == [("cuda", 1)]


def commands_of(stack, workers, folder):
    config = ServeConfig(
        "127.0.0.1", 8000, 4222, None, "omnibus", folder, Policy(), LogFormat.text, LogLevel.info
    )
    return _build_commands(stack, workers, folder / "stack.toml", config)[-1]


def test_serve_gives_each_worker_its_gpu_and_its_share(three_cards, tmp_path):
    settings = {"a": (4, "cuda:2"), "b": (16, "cuda:2"), "c": (1, None), "d": (1, "cpu")}
    workers = {
        name: (FAMILY, ModelSpec(name, str([size, 0]), device)) for name, (size, device) in settings.items()
    }
    commands = commands_of(Stack(), workers, tmp_path)
    assert [" ".join(commands[name]).partition("--device ")[2] for name in settings] == [
        "cuda:2 --gpu-share 0.2188",
        "cuda:2 --gpu-share 0.7812",
        "cuda:1",
        "cpu",
    ]


def test_serve_gives_each_rank_its_gpu_and_its_share(three_cards, tmp_path):
    workers = {
        "split": ModelSpec("split", "[32, 0]", "cuda:2", followers=(Rank("cuda:0"),)),
        "beside": ModelSpec("beside", "[4, 0]", "cuda:2"),
    }
    commands = commands_of(Stack(), {name: (FAMILY, spec) for name, spec in workers.items()}, tmp_path)
    assert " ".join(commands["split"]).endswith("--device cuda:2,cuda:0 --gpu-share 0.7812 --gpu-share 1.0")


def test_a_split_worker_claims_its_gpus_together_and_keeps_them(three_cards, tmp_path):
    spec = claim_gpu(tmp_path / "locks", FAMILY, ModelSpec("split", "[30, 0]", followers=(Rank(),)))
    assert spec.ranks == [("cuda:1", 1), ("cuda:2", 1)]
    assert start_together(tmp_path, [20, 0]) == [("cuda:0", 1)]


def test_the_real_gpu_probe_runs(driver, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    assert probe_gpus() == {}
    assert caplog.messages == []


def test_a_gpu_probe_that_fails_says_why_in_one_line(replace_torch, caplog):
    replace_torch("raise ImportError('no libcudnn')")
    assert probe_gpus() == {}
    (warning,) = caplog.messages
    assert "could not list the GPUs (ImportError: no libcudnn)" in warning
    assert "\n" not in warning


def test_a_gpu_probe_that_prints_nothing_has_failed(driver, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "true")
    assert probe_gpus() == {}
    assert "no output, exit status 0" in caplog.text


@pytest.mark.parametrize(("model", "warnings"), [("piper", 0), ("whisper", 1)])
def test_only_a_torch_model_needs_the_gpu_probe(replace_torch, tmp_path, caplog, model, warnings):
    replace_torch("raise ImportError")
    stack = Stack.from_sources([model])
    commands = commands_of(stack, stack.models[model].resolve_workers(model), tmp_path)
    assert "--device" not in commands[f"{model} worker"]
    assert len(caplog.messages) == warnings
