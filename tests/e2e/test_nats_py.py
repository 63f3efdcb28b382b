"""Each test fails if nats-py drops, or stops using, a private name on which `Broker` relies."""

import asyncio
import signal

import pytest

from omnibus import Client
from tests.support.processes import Site, free_port, wait_until


@pytest.fixture
async def broker(site):
    async with Client(site.nats) as client:
        yield client.broker


async def until(condition):
    await asyncio.to_thread(wait_until, condition, 10)


async def test_a_frozen_broker_is_left_with_output_still_unsent(site, broker):
    """This needs `_attempt_reconnect` and `_transport._io_writer`."""
    site.broker.signal(signal.SIGSTOP)
    try:
        for _ in range(64):  # This is more than the kernel's socket buffers hold.
            await broker.publish("nowhere", bytes(broker.max_payload))
        await until(lambda: not broker._nats.pending_data_size)
        await broker._nats.force_reconnect()
        await until(lambda: broker.outages)
    finally:
        site.broker.signal(signal.SIGCONT)
    await until(lambda: broker.connected)


async def test_reading_goes_on_after_a_message_that_cannot_be_decoded(site, broker, caplog):
    """This needs `_process_msg`."""
    messages = asyncio.Queue()
    await broker.subscribe("topic.*", messages.put)
    await until(lambda: "topic.*" in site.subscriptions())
    _, writer = await asyncio.open_connection("127.0.0.1", site.nats_port)
    writer.write(b"CONNECT {}\r\nPUB topic.\xff 3\r\nbad\r\nPUB topic.a 4\r\ngood\r\n")
    try:
        assert (await asyncio.wait_for(messages.get(), 10)).data == b"good"
    finally:
        writer.close()
    assert "Dropped a message" in caplog.text


@pytest.mark.parametrize(("clustered", "replicas"), [(False, 1), (True, 3)])
async def test_a_node_of_a_cluster_is_recognised(tmp_path, clustered, replicas):
    """This needs `_server_info`."""
    config = f"cluster {{ name: test, listen: 127.0.0.1:{free_port()} }}" if clustered else ""
    with Site(tmp_path, config, jetstream=False) as site:
        async with Client(site.nats) as client:
            assert client.broker.replicas == replicas


async def test_reconnecting_outlasts_the_attempts_allowed_at_the_start(site, broker):
    """This needs nats-py to read `options` again after it has connected."""
    site.broker.kill()
    await until(lambda: broker.closed or any(server.reconnects > 2 for server in broker._nats.server_pool))
    assert not broker.closed
    site.broker.start()
    await until(lambda: broker.connected)
