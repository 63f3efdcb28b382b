"""Large requests share a connection to the broker with everyone's streams, and cut none."""

import asyncio
import hashlib

import pytest

from omnibus import Client
from omnibus.protocol import wire
from tests.support.processes import STAND_INS
from tests.support.slow_link import slow_link
from tests.support.sound import samples_of


async def upload(client, blob):
    async with client.run("echo", "echo", {"blob": blob}) as frames:
        digest, _ = [frame async for frame in frames]
    return digest.text == hashlib.sha256(blob).hexdigest()


async def uploads_beside_speech(client, blobs):
    uploads = asyncio.gather(*(upload(client, blob) for blob in blobs))
    while not uploads.done():
        assert len(await samples_of(client.speak("tone", "slow a b c d e"))) == 6 * 4000
    assert all(await uploads)
    assert client.broker.outages == 0


@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(1, 25 * 2**20), (50, 500_000)], ids=["in parts", "whole"])
@pytest.mark.parametrize("slow_side", ["caller", "worker"])
async def test_25_mb_over_a_link_of_20_mbit(site, count, size, slow_side):
    async with slow_link(site.nats_port, 20e6) as port:
        urls = {"caller": site.nats, "worker": site.nats, slow_side: f"nats://127.0.0.1:{port}"}
        site.stand_in("tone")
        command = [*STAND_INS, "echo", "--nats", urls["worker"]]
        await asyncio.to_thread(site.spawn(command, "Serving", fork=True).ready)
        async with Client(urls["caller"]) as client:
            while len(await client.discover(0.5)) < 2:
                pass
            await uploads_beside_speech(client, [bytes(size)] * count)


@pytest.mark.slow
async def test_twenty_uploads_of_25_mib_at_once_cut_no_stream(site, http):
    site.stand_in("everything", "--name", "model")
    gateway = site.gateway()
    form = {"data": {"model": "model"}, "files": {"file": bytes(25 * 2**20)}}
    uploads = asyncio.gather(
        *(http.post(f"{gateway.url}/v1/audio/transcriptions", **form) for _ in range(20))
    )
    body = {"model": "model", "input": "slow a b c d e", "response_format": "pcm"}
    while not uploads.done():
        assert len((await http.post(gateway.speech, json=body)).content) == 6 * 8000
    assert [response.status_code for response in await uploads] == [200] * 20
    assert "Lost the broker" not in gateway.output


async def test_a_caller_has_at_most_two_parts_unacknowledged(site):
    async with Client(site.nats) as client, Client(site.nats) as deaf_worker:
        broker, parts = deaf_worker.broker, []

        async def collect(message):
            parts.append(message)

        async def answer_ready(message):
            await broker.publish(message.reply, wire.pack({"type": "ready", "seq": 0}), "omnibus.job.deaf")

        await broker.subscribe("omnibus.job.deaf", collect)
        await broker.subscribe("omnibus.run.echo.echo", answer_ready)
        await deaf_worker.discover()
        uploads = asyncio.gather(*(upload(client, bytes(2**21)) for _ in range(5)))
        await asyncio.sleep(1)
        assert len(parts) == 2
        uploads.cancel()
        await asyncio.wait([uploads])
