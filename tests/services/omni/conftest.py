from functools import cache

import pytest

from omnibus import Client
from omnibus_services.registry import family_by_name
from omnibus_services.spec import ModelSpec
from tests.parity import recorded_hyperclovax


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda name: getattr(recorded_hyperclovax, name)(tmp_path_factory.mktemp(name)))


@pytest.fixture
def load(checkpoint):
    def stage_of(stage, name="usual", device="cpu", dtype="float32"):
        spec = ModelSpec("model", str(checkpoint(name)), device, dtype, stage=stage)
        return family_by_name("hyperclovax").load(spec, Client())

    return stage_of
