from functools import cache

import pytest

from tests.peers.recorded import CHECKPOINTS


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint of one of the kinds that the makers' outputs were recorded on."""
    return cache(lambda kind, **more: CHECKPOINTS[kind](tmp_path_factory.mktemp(kind), **more))
