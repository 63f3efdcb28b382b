import pytest

from tests.support.bare import publisher
from tests.support.processes import Site, in_parallel


@pytest.fixture(scope="package")
def piper_site(tmp_path_factory):
    """One real Piper worker with two slots and a queue of four, which raises on the word `fail`."""
    with Site(tmp_path_factory.mktemp("faults")) as site:
        # A fork's memory grows as it touches its parent's pages, which would look like a leak.
        site.piper, site.front = in_parallel(
            lambda: site.stand_in("piper", "--max-jobs", 2, "--max-queue", 4),
            lambda: site.gateway(fork=False),
        )
        yield site


@pytest.fixture
async def bare(piper_site):
    async with publisher(piper_site.nats) as bare:
        await bare.load_becomes(0, 0)
        yield bare
