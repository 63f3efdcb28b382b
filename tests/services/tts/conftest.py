from functools import cache

import pytest

from tests.parity.recorded import CASES, CHECKPOINTS
from tests.support.checkpoints.layouts import hollow
from tests.support.speaking import load_stage, off_the_recording, on_meta


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint of one of the kinds that the makers' outputs were recorded on."""
    return cache(lambda kind, **more: CHECKPOINTS[kind](tmp_path_factory.mktemp(kind), **more))


@pytest.fixture(scope="session")
def loaded(tiny):
    """Its stage, for tests that change nothing in it."""
    return cache(lambda kind: load_stage(tiny(kind)))


@pytest.fixture
def broken(tiny, break_tensor):
    """How far a recorded case is off with one tensor reversed."""

    async def measure(case, tensor):
        break_tensor(tensor)
        return await off_the_recording(load_stage(tiny(CASES[case][0])), case)

    return measure


@pytest.fixture
def at_full_size(monkeypatch, tmp_path):
    """Loads a kind strictly at its published sizes. Gives its adapter, and its billions of parameters."""

    def load(kind):
        read = hollow(monkeypatch)
        adapter = on_meta(CHECKPOINTS[kind](tmp_path, size="real"), graphs=False, cache_megabytes=1e4)
        return adapter, round(sum(tensor.numel() for _, tensor in read) / 1e9, 1)

    return load
