import pytest
import torch
from safetensors.torch import save_file

from omnibus_deploy.supervisor.gpus import Demand, divide_gpus
from omnibus_services.registry import family_by_name
from omnibus_services.spec import ModelSpec
from tests.support.hyperclovax import build_checkpoint


def divide(models, cards, pinned=()):
    """Sizes are in GB. The first models are on the cards that `pinned` numbers."""
    gpus = {number: size * 10**9 for number, size in enumerate(cards)}
    choices = [{number: gpus[number]} for number in pinned] + [gpus] * len(models)
    places = divide_gpus({n: Demand(size * 1e9, choices[n]) for n, size in enumerate(models)})
    return [place for n in range(len(models)) for place in places[n]]


@pytest.mark.parametrize(
    ("models", "cards", "pinned", "expected"),
    [
        pytest.param([1, 16], [24, 80], [], [0, 1], id="the largest model gets the largest card"),
        pytest.param([16, 1], [24, 80], [], [1, 0], id="in either order"),
        pytest.param([1, 16], [24, 80], [1], [1, 0], id="a free card comes first"),
        pytest.param([16, 16], [8, 80], [], [1, 1], id="unless it is too small"),
        pytest.param([1, 12, 20], [24, 24], [], [1, 1, 0], id="the smaller models share"),
        pytest.param([4] * 5, [24, 80], [], [1, 0, 1, 1, 1], id="replicas share by memory"),
    ],
)
def test_each_worker_gets_a_gpu_by_its_size(models, cards, pinned, expected):
    assert [gpu for gpu, _ in divide(models, cards, pinned)] == expected


def test_shares_hold_each_model_and_add_up_to_the_card():
    assert divide([16], [24]) == divide([30], [24]) == [(0, 1)]
    shares = [share for _, share in divide([16, 3, 0.1], [24])]
    assert sum(shares) == pytest.approx(1, abs=1e-3)
    assert all(24 * share > size + 1.4 for share, size in zip(shares, [16, 3, 0.1], strict=True))


def test_models_that_do_not_fit_together_each_get_a_share_that_holds_them():
    assert [round(24 * share, 1) for _, share in divide([10, 8, 4], [24])] == [14, 11.5, 6.5]
    assert divide([20, 20], [24]) == [(0, 1), (0, 1)]


def test_a_models_size_is_that_of_the_files_that_it_loads_in_its_dtype(tmp_path):
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        (tmp_path / name).touch()
    for name in ("model", "unused"):
        save_file({"weight": torch.zeros(1000, 3)}, tmp_path / f"{name}.safetensors")
    family = family_by_name("smollm2")
    assert family.weight_bytes(ModelSpec("m", str(tmp_path))) == 6000
    assert family.weight_bytes(ModelSpec("m", str(tmp_path), dtype="float32")) == 12_000


def test_each_stage_of_a_model_has_a_size_of_its_own():
    family, folder = family_by_name("hyperclovax"), build_checkpoint("usual")
    sizes = [family.weight_bytes(ModelSpec("m", str(folder), stage=stage)) for stage in family.stages[:3]]
    assert len(set(sizes)) == 3
    assert sizes[2] == sum(file.stat().st_size for file in folder.glob("decoder/audio/*.mar"))
