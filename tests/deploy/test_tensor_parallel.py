"""Which models are split, over which GPUs."""

import pytest

from omnibus.errors import SetupError
from omnibus_deploy.stack.config import Stack
from omnibus_deploy.supervisor import gpus
from omnibus_services.registry import Family

STAGE_BYTES = {"thinker": 21e9, "image-decoder": 14e9, "audio-decoder": 1e9}


def resolve(stack):
    return {
        label: worker
        for name, entry in stack.models.items()
        for label, worker in entry.resolve_workers(name).items()
    }


def read(folder, text):
    (folder / "stack.toml").write_text(text)
    return Stack.read(folder / "stack.toml")


@pytest.fixture
def place(monkeypatch):
    """Return the devices of each worker's ranks, on cards of these sizes in GB."""

    def place(stack, cards):
        monkeypatch.setattr(gpus, "probe_gpus", lambda: {str(n): gb * 10**9 for n, gb in enumerate(cards)})
        specs = [spec for spec in gpus.place_workers(resolve(stack)).values() if spec.stage != "pipeline"]
        return [[rank.device for rank in spec.ranks] for spec in specs]

    monkeypatch.setattr(Family, "weight_bytes", lambda _, spec: STAGE_BYTES[spec.stage or "thinker"])
    return place


def cuda(*workers):
    return [[f"cuda:{number}" for number in ranks] for ranks in workers]


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ([24] * 4, cuda([0, 1], [2], [3])),
        ([80] * 8, cuda([0, 1], [2], [3])),
        ([24, 24, 48, 80], cuda([3, 2], [0], [1])),
        ([80, 80, 80, 2], cuda([0], [1], [2])),
        ([24] * 3, cuda([0], [1], [2])),
        ([24] * 2, cuda([0], [1], [1])),
        ([80], cuda([0], [0], [0])),
        ([], [[None]] * 3),
    ],
    ids=str,
)
def test_the_shipped_stack_splits_its_thinker_where_a_gpu_is_left_over(place, cards, expected):
    assert place(Stack.load("hyperclovax"), cards) == expected


def test_it_leaves_a_gpu_to_each_other_model_and_to_stages_that_have_not_started(place):
    stack = Stack.from_sources(["hyperclovax", "smollm2"])
    assert [len(ranks) for ranks in place(stack, [80] * 4)] == [1] * 4
    family, spec = stack.models["hyperclovax"].resolve("hyperclovax", stage="thinker")
    assert not gpus.demand_of(family, spec, dict.fromkeys("abc", 80e9)).may_split


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tensor_parallel": 1}, cuda([0], [1], [2])),
        ({"tensor_parallel": 4}, cuda([0, 1, 2, 3], [0], [1])),
        ({"device": "cuda:1"}, cuda([1], [1], [1])),
        ({"device": "cpu"}, [["cpu"]] * 3),
        ({"device": {"thinker": "cuda:3,cuda:0"}}, cuda([3, 0], [1], [2])),
    ],
    ids=str,
)
def test_the_operators_choice_holds(place, settings, expected):
    (stack := Stack.load("hyperclovax")).override(settings)
    assert place(stack, [80] * 4) == expected


def test_each_replica_has_a_group_of_its_own(place, tmp_path):
    stack = read(tmp_path, "[models.smollm2]\nreplicas = 2\ntensor_parallel = 2")
    assert place(stack, [24] * 4) == cuda([0, 1], [2, 3])


def test_the_flag_splits_only_the_thinkers_of_a_stack():
    (stack := Stack.load("default")).split_thinkers(3)
    assert {spec.name: len(spec.ranks) for _, spec in resolve(stack).values()} == {
        "piper": 1,
        "whisper": 1,
        "smollm2": 3,
    }


@pytest.mark.parametrize("source", ["piper", "qwen3-tts", "http://127.0.0.1:8080/v1"])
def test_the_flag_is_refused_without_a_thinker_unless_it_is_1(source):
    (stack := Stack.from_sources([source])).split_thinkers(1)
    assert [len(spec.ranks) for _, spec in resolve(stack).values()] == [1]
    stack.split_thinkers(2)
    with pytest.raises(SetupError, match="no thinker that Omnibus runs itself"):
        resolve(stack)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[models.whisper]\ntensor_parallel = 2", "whisper is no thinker"),
        ("[models.smollm2]\ntensor_parallel = 0", "tensor_parallel: Input should be greater"),
        ("[models.smollm2]\ntensor_parallel_size = 2", "Did you mean 'tensor_parallel'"),
        ("[models.smollm2]\ndevice = 'cuda:0,cuda:1'", "runs on one device"),
        ("[models.smollm2]\ntensor_parallel = 2\ndevice = 'cuda:1'", "a different GPU for each rank"),
        ("[models.smollm2]\ntensor_parallel = 2\ndevice = 'cuda:1,cuda:1'", "a different GPU for each rank"),
        ("[models.smollm2]\ntensor_parallel = 2\ndevice = 'cuda:0,cpu'", "a different GPU for each rank"),
        (
            "[models.hyperclovax]\ntensor_parallel = 2\ndevice = 'cuda:0,cuda:1'",
            "image-decoder runs on one device",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, text, says):
    with pytest.raises(SetupError, match=says):
        resolve(read(tmp_path, text))
