import os
import signal

import httpx
import pytest

from omnibus import Client
from tests.support.processes import Site, in_parallel

# Parallel tests take every core, so torch's threads would only wait for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell's background job ignores SIGINT, and the commands that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def site(tmp_path):
    """A broker of the test's own, for tests that start, stop or break things."""
    with Site(tmp_path) as site:
        yield site


@pytest.fixture(scope="session")
def shared_site(tmp_path_factory):
    """Real Piper (the default model), the stand-ins `tone` and `echo`, and a gateway."""
    with Site(tmp_path_factory.mktemp("site")) as site:
        site.piper, site.tone, _, site.front = in_parallel(
            lambda: site.worker("piper"),
            lambda: site.stand_in("tone"),
            lambda: site.stand_in("echo"),
            lambda: site.gateway("--stack", "speech"),
        )
        yield site


@pytest.fixture
async def client(shared_site):
    async with Client(shared_site.nats) as client:
        yield client


@pytest.fixture
async def http():
    # No test speaks HTTPS, and loading the certificate store would cost more than most of them do.
    async with httpx.AsyncClient(
        verify=False, timeout=120, limits=httpx.Limits(max_connections=None)
    ) as http:
        yield http
