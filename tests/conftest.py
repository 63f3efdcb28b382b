import gc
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

Site.forks = True

# The tests that share one of these fixtures, or the stages that a folder caches, run in the same process.
SHARED_FIXTURES = {"shared_site", "piper_site", "voice_site", "live_site"}
SHARED_STAGES = {
    "tts": ("tests/families/", "tests/services/tts/", "tests/parity/test_tts.py"),
    "omni": ("tests/services/omni/", "tests/parity/test_hyperclovax.py"),
}
# These start first, so that no process is left to finish alone.
LONGEST_GROUPS = {
    "tts-tts",
    "tts-qwen3_tts",
    "shared_site",
    "test_agents",
    "test_chaos",
    "test_install",
    "test_default_stack",
    "test_omni",
    "test_whisper",
    "test_recordings",
    "test_piper",
}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the libraries' millions of objects, which it would only rescan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _family_folder(item):
    """A speech family's stages serve only its own tests, so the families can run in different processes."""
    from tests.parity.recorded import kind_of  # It imports torch, which many tests do not need.

    params = item.callspec.params if hasattr(item, "callspec") else {}
    kind = kind_of(params["case"]) if item.path.stem == "test_tts" and params else params.get("kind")
    library = getattr(kind, "library", None)
    return library.partition(".")[0] if library else item.path.parent.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group whole files for `--dist loadgroup`, so that nothing expensive is built in two processes."""
    groups = {}
    for item in items:
        shared = [name for name, paths in SHARED_STAGES.items() if item.nodeid.startswith(paths)]
        for name in [*shared, *SHARED_FIXTURES.intersection(item.fixturenames)]:
            groups[item.path] = name
    names = {item: groups.get(item.path, item.path.stem) for item in items}
    names |= {item: f"tts-{_family_folder(item)}" for item in items if names[item] == "tts"}
    for item, name in names.items():
        item.add_marker(pytest.mark.xdist_group(name))
    items.sort(key=lambda item: names[item] not in LONGEST_GROUPS)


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
