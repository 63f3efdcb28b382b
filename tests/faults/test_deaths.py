"""Workers, brokers and gateways that die, freeze or are told to stop."""

import asyncio
import signal

import httpx
import pytest

from omnibus import Client, OmnibusError
from tests.support.bare import publisher
from tests.support.processes import health, sync_http, wait_until
from tests.support.sound import samples_of
from tests.support.stand_ins import PCM


async def read_all(frames):
    return [frame async for frame in frames]


async def test_a_killed_workers_streams_fail_and_its_unstarted_requests_move(site, http):
    doomed, gateway = site.stand_in("tone", "--max-jobs", 2), site.gateway()
    endless = {"model": "tone", "input": "occupy", "response_format": "pcm"}
    async with (
        publisher(site.nats) as bare,
        Client(site.nats) as client,
        http.stream("POST", gateway.speech, json=endless) as response,
        client.speak("tone", endless["input"]) as frames,
    ):
        await anext(frames)
        queued = asyncio.create_task(http.post(gateway.speech, json=endless | {"input": "a b c"}))
        await bare.load_becomes(2, 1)
        await asyncio.to_thread(site.stand_in, "tone")

        doomed.kill()
        async with asyncio.timeout(5):
            chunked, direct = await asyncio.gather(response.aread(), read_all(frames), return_exceptions=True)
    assert isinstance(chunked, httpx.RemoteProtocolError)
    assert direct.code == "worker_lost"
    assert (await queued).raise_for_status().content == 3 * PCM


@pytest.mark.parametrize("replica", [True, False])
async def test_a_whole_reply_starts_again_on_a_replica_or_else_is_a_502(site, http, replica):
    doomed, gateway = site.stand_in("tone"), site.gateway()
    with doomed.holding():
        whole = asyncio.create_task(http.post(gateway.speech, json={"input": "a b slow hold c"}))
        await asyncio.to_thread(wait_until, lambda: "held word" in doomed.output)
        if replica:
            await asyncio.to_thread(site.stand_in, "tone")
        assert not whole.done()
        doomed.kill()
    if replica:
        assert len((await whole).content) == 44 + 5 * 8000
    else:
        response = await asyncio.wait_for(whole, 5)
        assert (response.status_code, response.json()["error"]["code"]) == (502, "worker_lost")


async def test_a_frozen_workers_request_moves_with_the_input_that_it_was_given(site):
    frozen = site.stand_in("tone")
    moved = asyncio.Event()

    async def write():
        yield "one two"
        await moved.wait()
        yield " three"

    async with publisher(site.nats) as bare, Client(site.nats) as client:
        speech = asyncio.create_task(samples_of(client.speak("tone", "", more=write())))
        await bare.load_becomes(1, 0)
        await asyncio.to_thread(site.stand_in, "tone")
        frozen.signal(signal.SIGSTOP)
        moved.set()
        await asyncio.sleep(1)
        frozen.kill()
        assert len(await speech) == 3 * 4000


async def test_a_frozen_worker_with_no_replica_is_an_error_not_a_hang(site):
    site.stand_in("tone").signal(signal.SIGSTOP)
    async with Client(site.nats) as client, asyncio.timeout(15):
        with pytest.raises(OmnibusError) as caught:
            await samples_of(client.speak("tone", "a"))
    assert caught.value.code == "worker_lost"


async def test_requests_fail_at_once_without_a_broker_and_succeed_after_its_restart(site, http):
    site.stand_in("tone")
    gateway = site.gateway()
    async with http.stream(
        "POST", gateway.speech, json={"input": "slow " * 100, "stream_format": "audio"}
    ) as cut:
        site.broker.kill()
        with pytest.raises(httpx.RemoteProtocolError):
            async with asyncio.timeout(2):
                await cut.aread()
    for _ in range(10):
        async with asyncio.timeout(1):
            response = await http.post(gateway.speech, json={"input": "a", "model": "tone"})
        assert (response.status_code, response.json()["error"]["code"]) == (503, "broker_unavailable")
        await asyncio.sleep(0.2)
    assert "broker" in (await http.get(f"{gateway.url}/health")).json()["reason"]

    site.broker.start()
    wait_until(lambda: health(gateway.url) == 200, 10)
    assert (await http.post(gateway.speech, json={"input": "a"})).status_code == 200
    async with publisher(site.nats) as bare:
        assert await bare.load() == (0, 0)


def test_gateway_and_worker_may_start_before_their_broker(site):
    worker = site.stand_in("tone")
    site.broker.kill()
    worker.kill()
    worker.start()
    gateway = site.gateway(connected=False)
    wait_until(lambda: "Trying until" in worker.output)
    assert sync_http.post(gateway.speech, json={"input": "a"}).status_code == 503
    site.broker.start()
    wait_until(lambda: health(gateway.url) == 200, 10)


async def test_sigterm_finishes_running_and_held_requests_and_takes_no_more(site, http):
    worker, gateway = site.stand_in("tone", "--max-jobs", 1), site.gateway()
    request = {"model": "tone", "input": "a hold b c d e", "response_format": "pcm"}
    with worker.holding():
        async with publisher(site.nats) as bare:
            accepted = [asyncio.create_task(http.post(gateway.speech, json=request)) for _ in range(2)]
            await bare.load_becomes(1, 1)
        worker.signal(signal.SIGTERM)
        wait_until(lambda: "Finishing 2 requests" in worker.output)
        assert (await http.post(gateway.speech, json=request)).status_code == 503
        gateway.signal(signal.SIGTERM)
        wait_until(lambda: health(gateway.url) is None)
    assert [len(response.content) for response in await asyncio.gather(*accepted)] == [6 * 8000] * 2
    assert worker.popen.wait(5) == 0
    assert gateway.popen.wait(5) in (0, -signal.SIGTERM)


async def test_a_second_signal_fails_the_remaining_requests(site):
    worker = site.stand_in("tone")
    async with Client(site.nats) as client, client.speak("tone", "slow " * 100) as frames:
        await anext(frames)
        worker.signal(signal.SIGTERM)
        wait_until(lambda: "Finishing" in worker.output)
        worker.signal(signal.SIGTERM)
        with pytest.raises(OmnibusError, match="shut down"):
            async for _ in frames:
                pass
    assert worker.popen.wait(5) == 0
