"""Listing and dividing GPUs, for which the product runs other programs."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omnibus_deploy.manager.memory import free_memory
from omnibus_deploy.manager.plan import Planner
from omnibus_deploy.stack.config import ModelEntry, Stack
from omnibus_deploy.supervisor import gpu_locks
from omnibus_deploy.supervisor.gpu_locks import claim_gpu
from omnibus_deploy.supervisor.gpus import probe_gpus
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


def flags_of(stack):
    return {plan.model: " ".join(plan.flags) for plan in Planner(None).plan(stack, stack).workers}


def stack_of(monkeypatch, **settings):
    """The settings are each model's size in GB, and its device or those of its ranks."""
    monkeypatch.setattr("omnibus_deploy.stack.config.family_of", lambda *_: FAMILY)
    return Stack(
        models={
            name: ModelEntry(
                source=str([size, 0]), device=device, tensor_parallel=len(str(device).split(","))
            )
            for name, (size, device) in settings.items()
        }
    )


def test_serve_gives_each_worker_its_gpu_and_its_share(three_cards, monkeypatch):
    stack = stack_of(monkeypatch, a=(4, "cuda:2"), b=(16, "cuda:2"), c=(1, None), d=(1, "cpu"))
    assert flags_of(stack) == {
        "a": "--device cuda:2 --gpu-share 0.2188",
        "b": "--device cuda:2 --gpu-share 0.7812",
        "c": "--device cuda:1",
        "d": "--device cpu",
    }


def test_serve_gives_each_rank_its_gpu_and_its_share(three_cards, monkeypatch):
    stack = stack_of(monkeypatch, split=(32, "cuda:2,cuda:0"), beside=(4, "cuda:2"))
    assert flags_of(stack)["split"] == "--device cuda:2,cuda:0 --gpu-share 0.7812 --gpu-share 1.0"


def test_a_manager_keeps_its_claim_until_a_reload_changes_a_gpu_model(three_cards, tmp_path, monkeypatch):
    planner, locks = Planner(None, gpu_locks=tmp_path / "locks"), tmp_path / "locks"

    plans = []

    def plan(size):
        stack = stack_of(monkeypatch, model=(size, None))
        plans.append(planner.plan(stack, stack))
        return plans[-1].workers[0], set(locks.glob("*.worker"))

    first, claims = plan(16)
    assert (first.flags, first.needs["b"]) == (("--device", "cuda:1"), 17.5e9)
    assert plan(16) == (first, claims)
    changed, new_claims = plan(20)
    assert (changed.flags, len(new_claims), new_claims & claims) == (first.flags, 1, set())
    planner.revert_to(plans[0])
    assert [json.loads(claim.read_text())["size"] for claim in locks.glob("*.worker")] == [16e9]


def test_the_driver_says_how_much_of_each_gpu_is_free(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, "echo GPU-0a-1b, 1024; echo GPU-2c, '[N/A]'")
    free = free_memory(["0a-1b", "2c"])
    assert (free["0a-1b"], "2c" in free) == (2**30, False)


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
    assert flags_of(Stack.from_sources([model])) == {model: ""}
    assert len(caplog.messages) == warnings
