"""A held request moves to the replica that frees first."""

import asyncio
import signal
from contextlib import suppress

import msgpack
import pytest
from nats.js.errors import NotFoundError

from omnibus import Client
from tests.support.bare import publisher
from tests.support.processes import Site, wait_until


async def occupy(bare, **more):
    """Start a request that keeps its slot until it is cancelled."""
    call = await bare.call("tts.tone", {"input": "occupy", **more})
    assert (await call.numbered())["type"] == "audio"
    return call


async def enqueue(bare, **more):
    call = await bare.call("tts.tone", {"input": "a", **more})
    assert (await call.frame())["type"] == "wait"
    return call


async def tickets_become(site, count):
    async with Client(site.nats) as client, asyncio.timeout(20):
        while True:
            with suppress(NotFoundError):  # No worker has created the queue yet.
                if (await client.broker.jetstream().stream_info("omnibus-queue")).state.messages == count:
                    return
            await asyncio.sleep(0.02)


async def test_held_requests_go_to_a_worker_that_joins_in_their_order_and_run_once(site):
    full = site.stand_in("tone", "--max-jobs", 1)
    async with publisher(site.nats) as bare:
        await occupy(bare)
        calls = [await enqueue(bare, request_id=f"held{number}") for number in range(6)]
        with_input = await enqueue(bare, more=True)
        await tickets_become(site, 7)
        await calls.pop(2).subscription.unsubscribe()
        await calls.pop(3).tell(type="cancel")
        await tickets_become(site, 5)

        joined = await asyncio.to_thread(site.stand_in, "tone", "--max-jobs", 1)
        for call in calls:
            assert [(frame["type"], frame["seq"]) for frame in await call.rest()] == [
                ("audio", 0),
                ("end", 1),
            ]
        assert (await with_input.numbered())["type"] == "ready"
        await with_input.tell(type="input", seq=0, text=" b", last=True)
        assert [frame["type"] for frame in await with_input.rest()] == ["audio", "audio", "end"]
    await tickets_become(site, 0)
    wait_until(lambda: joined.output.count("outcome=stop") == 5)
    assert [line[-1] for line in joined.output.splitlines() if "=held" in line] == list("0135")
    assert (full.output.count("outcome=moved"), full.output.count("outcome=stop")) == (5, 0)


async def test_the_queue_is_made_anew_after_a_restart_and_a_frozen_holder_blocks_no_one(site):
    workers = [site.stand_in("tone", "--max-jobs", 1)]
    site.broker.kill()
    site.broker.start()
    site.broker.ready()
    wait_until(lambda: "omnibus.run.tts.tone" in site.subscriptions())
    async with publisher(site.nats) as bare:
        await occupy(bare)
        calls = [await enqueue(bare) for _ in range(3)]
        await tickets_become(site, 3)
        workers[0].signal(signal.SIGSTOP)
        workers.append(await asyncio.to_thread(site.stand_in, "tone", "--max-jobs", 1))
        await tickets_become(site, 0)
        workers[0].signal(signal.SIGCONT)  # It now answers the claims, late.
        for call in calls:
            assert [frame["type"] for frame in await call.rest()] == ["audio", "end"]


async def test_a_request_as_large_as_the_broker_takes_stays_with_its_worker(site):
    site.stand_in("tone", "--max-jobs", 1)
    async with publisher(site.nats) as bare:
        blocker = await occupy(bare)
        padding = 2**20 - len(msgpack.packb({"input": "a", "x": bytes(70_000)})) + 70_000
        call = await enqueue(bare, x=bytes(padding))
        await tickets_become(site, 1)
        await asyncio.to_thread(site.stand_in, "tone")
        await tickets_become(site, 0)
        await blocker.tell(type="cancel")
        assert (await call.rest())[-1]["type"] == "end"


@pytest.mark.parametrize("jetstream", [True, False])
async def test_one_worker_serves_in_order_with_or_without_jetstream(tmp_path, jetstream):
    with Site(tmp_path, jetstream=jetstream) as site:
        worker = site.stand_in("tone", "--max-jobs", 1)
        async with publisher(site.nats) as bare:
            blocker = await occupy(bare)
            calls = [await enqueue(bare, request_id=f"held{number}") for number in range(8)]
            await blocker.tell(type="cancel")
            assert [(await call.rest())[-1]["type"] for call in calls] == ["end"] * 8
        wait_until(lambda: "held7" in worker.output)
        assert [line[-1] for line in worker.output.splitlines() if "=held" in line] == list("01234567")
