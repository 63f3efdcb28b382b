import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle, islice

import pytest

from omnibus import Client
from tests.support.bare import publisher
from tests.support.texts import EIGHT, long_text

pytestmark = pytest.mark.real_weights

LONG_TEXT = long_text(20_000)


def over_http(**fields):
    @asynccontextmanager
    async def calling(site, text):
        body = json.dumps({"input": text, "seed": 1, "model": "piper", **fields}).encode()
        _, writer = await asyncio.open_connection("127.0.0.1", site.front.port)
        writer.write(
            b"POST /v1/audio/speech HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body) + body
        )
        yield
        writer.close()

    return calling


@asynccontextmanager
async def with_the_client(site, text):
    async with Client(site.nats) as client, client.speak("piper", text, seed=1):
        yield


@asynccontextmanager
async def by_vanishing(site, text):
    async with publisher(site.nats) as other:
        await other.call("tts.piper", {"input": text, "seed": 1})
        yield


CALLERS = {
    "http whole": over_http(),
    "http chunked": over_http(response_format="pcm"),
    "http events": over_http(stream=True, response_format="opus"),
    "nats cancel": with_the_client,
    "nats vanish": by_vanishing,
}


async def fill_the_slots(bare):
    calls = [await bare.call("tts.piper", {"input": "occupy"}) for _ in range(2)]
    await bare.load_becomes(2, 0)
    return calls


@pytest.mark.parametrize("after", [0, 0.6], ids=["before audio", "mid-stream"])
@pytest.mark.parametrize("caller", CALLERS)
async def test_running_work_stops_within_a_second(piper_site, bare, caller, after):
    async with CALLERS[caller](piper_site, LONG_TEXT):
        await bare.load_becomes(1, 0)
        await asyncio.sleep(after)
    await bare.load_becomes(0, 0, seconds=1)
    used = piper_site.piper.cpu_seconds
    await asyncio.sleep(0.4)
    assert piper_site.piper.cpu_seconds - used < 0.1


@pytest.mark.parametrize("caller", CALLERS)
async def test_a_queued_request_leaves_within_a_second(piper_site, bare, caller):
    await fill_the_slots(bare)
    async with CALLERS[caller](piper_site, LONG_TEXT):
        await bare.load_becomes(2, 1)
    await bare.load_becomes(2, 0, seconds=1)


async def settled_subscriptions(site):
    """Return the broker's subscriptions once they have stopped changing."""
    before = None
    while (now := site.subscriptions()) != before:
        before = now
        await asyncio.sleep(0.3)
    return now


@pytest.mark.slow
async def test_200_hang_ups_leave_nothing_behind(piper_site, bare, http):
    # A sentence of this length starts to sound within the longest pause below, so that callers hang up at
    # each step of its synthesis.
    text = " ".join(EIGHT * 40)
    callers = cycle(CALLERS.values())

    async def hang_up(count):
        for round_ in range(count // 5):
            async with AsyncExitStack() as calls:
                for caller in islice(callers, round_ % 2, 5 + round_ % 2):
                    await calls.enter_async_context(caller(piper_site, text))
                await bare.load_becomes(2, 3)
                await asyncio.sleep(0.04 * (round_ % 4))
            await bare.load_becomes(0, 0)
        return await settled_subscriptions(piper_site), piper_site.piper.megabytes, piper_site.front.megabytes

    # The allocators first grow to the size that this text needs, and the first Opus stream loads its encoder.
    warm = {"input": text[:600], "seed": 1, "stream": True, "response_format": "opus"}
    for response in await asyncio.gather(*(http.post(piper_site.front.speech, json=warm) for _ in range(2))):
        response.raise_for_status()
    idle = await settled_subscriptions(piper_site)
    _, worker_before, gateway_before = await hang_up(20)
    subscriptions, worker, gateway = await hang_up(200)
    assert subscriptions == idle
    assert not [subject for subject in subscriptions if subject.startswith("omnibus.job.")]
    assert worker - worker_before < 15  # 200 sentences left behind would be about 150 MB.
    assert gateway - gateway_before < 3
    assert "Traceback" not in piper_site.front.output
