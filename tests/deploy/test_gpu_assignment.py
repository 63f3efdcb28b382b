import pytest

from omnibus_deploy.supervisor.gpus import assign_gpus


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
