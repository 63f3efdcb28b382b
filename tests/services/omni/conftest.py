from functools import cache

import pytest

from omnibus import Client
from omnibus_services.engine.weights import Weights
from omnibus_services.registry import family_by_name
from omnibus_services.spec import ModelSpec
from tests.peers import recorded_hyperclovax


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda name: getattr(recorded_hyperclovax, name)(tmp_path_factory.mktemp(name)))


@pytest.fixture
def load(checkpoint):
    def stage_of(stage, name="usual", device="cpu", dtype="float32"):
        spec = ModelSpec("model", str(checkpoint(name)), device, dtype, stage=stage)
        return family_by_name("hyperclovax").load(spec, Client())

    return stage_of


@pytest.fixture
def break_tensor(monkeypatch):
    def reverse(tensor):
        def take(self, name):
            saved = real(self, name)
            return saved.flatten().flip(0).view_as(saved) if name == tensor else saved

        real = Weights.take
        monkeypatch.setattr(Weights, "take", take)

    return reverse
