import os

import pytest

from omnibus.errors import SetupError
from omnibus_deploy.supervisor.gpus import assign_gpus, lock_gpu


@pytest.mark.parametrize(
    ("devices", "gigabytes", "expected"),
    [
        ([None, None], [], [None, None]),
        ([None, None], [16, 80], ["cuda:1", "cuda:0"]),
        (["cuda:0", None, "cpu"], [80, 16], [None, "cuda:1", None]),
        ([None] * 5, [24, 80], ["cuda:1", "cuda:0", "cuda:1", "cuda:1", "cuda:1"]),
        ([None] * 3, [24, 24], ["cuda:0", "cuda:1", "cuda:0"]),
    ],
)
def test_each_worker_gets_a_gpu_of_its_own_and_then_they_share_by_memory(devices, gigabytes, expected):
    chosen = assign_gpus(dict(enumerate(devices)), gigabytes)
    assert [chosen.get(worker) for worker in range(len(devices))] == expected


def test_workers_that_share_a_folder_of_locks_spread_over_the_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SetupError, match="--device cpu"):
        lock_gpu(tmp_path / "locks")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    taken = [lock_gpu(tmp_path / "locks") or os.environ["CUDA_VISIBLE_DEVICES"] for _ in range(5)]
    assert taken == ["GPU-a", "GPU-b", "GPU-a", "GPU-b", "GPU-a"]
