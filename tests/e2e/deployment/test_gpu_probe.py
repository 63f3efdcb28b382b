"""Listing and locking GPUs, for which the product runs other programs."""

import os
import sys

import pytest

from omnibus.errors import SetupError
from omnibus_deploy.logs import LogFormat, LogLevel
from omnibus_deploy.stack.config import Stack
from omnibus_deploy.supervisor.gpus import lock_gpu, probe_gpu_memory
from omnibus_deploy.supervisor.launch import ServeConfig, _build_commands
from omnibus_gateway.policy import Policy


def test_workers_that_share_a_folder_of_locks_spread_over_the_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SetupError, match="--device cpu"):
        lock_gpu(tmp_path / "locks")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    taken = [lock_gpu(tmp_path / "locks") or os.environ["CUDA_VISIBLE_DEVICES"] for _ in range(5)]
    assert taken == ["GPU-a", "GPU-b", "GPU-a", "GPU-b", "GPU-a"]


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Put an nvidia-smi on the PATH, and hide any real GPU from torch."""
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def broken_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('no libcudnn')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_the_real_gpu_probe_runs(nvidia_smi, caplog):
    assert probe_gpu_memory() == []
    assert caplog.messages == []


def test_a_gpu_probe_that_fails_says_why_in_one_line(nvidia_smi, broken_torch, caplog):
    assert probe_gpu_memory() == []
    (warning,) = caplog.messages
    assert "could not list the GPUs (ImportError: no libcudnn)" in warning
    assert "\n" not in warning


def test_a_gpu_probe_that_prints_nothing_has_failed(nvidia_smi, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "true")
    assert probe_gpu_memory() == []
    assert "no output, exit status 0" in caplog.text


@pytest.mark.parametrize(("model", "warnings"), [("piper", 0), ("whisper", 1)])
def test_only_a_torch_model_needs_the_gpu_probe(nvidia_smi, broken_torch, tmp_path, caplog, model, warnings):
    stack = Stack.from_sources([model])
    workers = stack.models[model].resolve_workers(model)
    config = ServeConfig(
        "127.0.0.1", 8000, 4222, None, "omnibus", tmp_path, Policy(), LogFormat.text, LogLevel.info
    )
    *_, commands = _build_commands(stack, workers, tmp_path / "stack.toml", config)
    assert "--device" not in commands[f"{model} worker"]
    assert len(caplog.messages) == warnings
