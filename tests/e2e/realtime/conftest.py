import asyncio
from functools import partial

import msgpack
import pytest

import nats
from tests.support.processes import Site, in_parallel
from tests.support.realtime import open_call

STACK = """
[pipelines.talker]
transcriber = "whisper"
thinker = "parrot"
tts = "tone"
[defaults]
chat = "talker"
speech = "tone"
"""


@pytest.fixture(scope="session")
def live_site(tmp_path_factory):
    """Real turn detection and Whisper. The answer repeats the last message, in tones of 0.25 s a word."""
    folder = tmp_path_factory.mktemp("live")
    (folder / "stack.toml").write_text(STACK)
    stack_flag = "--stack", folder / "stack.toml"
    with Site(folder) as site:
        site.front, site.turns, site.whisper, site.tone, site.parrot, site.talker = in_parallel(
            partial(site.gateway, *stack_flag),
            partial(site.worker, "turns"),
            partial(site.worker, "whisper", "--stack", "default"),
            partial(site.stand_in, "tone"),
            partial(site.stand_in, "parrot"),
            partial(site.worker, "talker", *stack_flag),
        )
        yield site
        assert "Traceback" not in site.front.output


@pytest.fixture
async def call(live_site):
    async with open_call(live_site.front.url) as call:
        yield call


class Prompts(list):
    """The messages of each request to the thinker, as pairs of a role and a text."""

    async def record(self, message):
        sent = msgpack.unpackb(message.data)["messages"]
        self.append([(each["role"], " ".join(part["text"] for part in each["content"])) for each in sent])

    async def wait_for(self, count):
        async with asyncio.timeout(120):
            while len(self) < count:
                await asyncio.sleep(0.01)
        return self[count - 1]


@pytest.fixture
async def prompts(live_site):
    connection = await nats.connect(live_site.nats)
    await connection.subscribe("omnibus.run.thinker.parrot", cb=(prompts := Prompts()).record)
    await connection.flush()
    yield prompts
    await connection.close()
