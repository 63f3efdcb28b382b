"""Large bodies wait for room in the gateway's memory, and hold up no smaller ones."""

import asyncio
import json

import pytest

from omnibus_gateway.middleware.body_budget import ARRIVING_BYTES, SERVED_BYTES
from tests.support.costly_bodies import MIB, peak_memory
from tests.support.processes import in_parallel

SIZE = 15 * MIB


def padded(text, size):
    return json.dumps({"model": "tone", "input": text, "stream": False, "padding": "a" * size}).encode()


async def start_post(gateway, length, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(b"POST /v1/audio/speech HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length)
    writer.write(data)
    return reader, writer


@pytest.fixture
def gateway(site):
    gateway, site.tone = in_parallel(site.gateway, lambda: site.stand_in("tone"))
    return gateway


async def test_bodies_that_do_not_fit_wait_and_smaller_ones_pass(site, gateway, http):
    body = padded("hold", SIZE)
    with peak_memory({"gateway": gateway}) as growth:
        with site.tone.holding():
            posts = [await start_post(gateway, len(body), body) for _ in range(40)]
            # The gateway has stopped reading once the unsent bytes no longer shrink.
            before, unsent = None, 0
            while before != unsent:
                await asyncio.sleep(0.7)
                before, unsent = unsent, sum(writer.transport.get_write_buffer_size() for _, writer in posts)
            assert unsent > 0
            for size in (0, MIB):  # The worker refuses these, though its model is held.
                reply = await http.post(gateway.speech, content=padded(" ", size), timeout=20)
                assert reply.json()["error"]["param"] == "input"
        assert {await reader.readline() for reader, _ in posts} == {b"HTTP/1.1 200 OK\r\n"}
    for _, writer in posts:
        writer.close()
    assert growth["gateway"] < 1.2 * (ARRIVING_BYTES + SERVED_BYTES) < len(posts) * SIZE


@pytest.mark.parametrize("sent", [0, 100_000])
async def test_clients_that_declare_a_large_body_and_stop_hold_up_nobody(gateway, http, sent):
    silent = [await start_post(gateway, SIZE, b" " * sent) for _ in range(100)]
    assert (await http.post(gateway.speech, content=padded("Hi", SIZE), timeout=9)).status_code == 200
    for _, writer in silent:
        writer.close()


async def test_a_client_that_leaves_gives_its_room_back(gateway, http):
    for _ in range(ARRIVING_BYTES // SIZE + 2):
        _, writer = await start_post(gateway, SIZE, b" " * (SIZE - 1))
        writer.close()
        await asyncio.wait_for(writer.wait_closed(), 20)

    async def chunks():
        yield padded("Hi", SIZE)

    assert (await http.post(gateway.speech, content=chunks(), timeout=20)).status_code == 200
    assert "Traceback" not in gateway.output


@pytest.mark.slow
async def test_bodies_that_trickle_give_way_to_one_that_waits(gateway, http):
    # Each takes all that it may of what is left, which leaves less than the last request needs.
    sizes, slow = [SIZE] * 7 + [11 * MIB, 5 * MIB, 3 * MIB, MIB], []
    for size in sizes:
        slow.append(await start_post(gateway, size, b" " * (size - 100_000)))
        await slow[-1][1].drain()
    await asyncio.sleep(1)
    waiting = asyncio.create_task(http.post(gateway.speech, content=padded("Hi", 4 * MIB), timeout=25))
    while not waiting.done():
        for _, writer in slow:
            writer.write(b" " * 1000)
        await asyncio.sleep(0.5)
    assert (await waiting).status_code == 200
    done, _ = await asyncio.wait([asyncio.create_task(reader.readline()) for reader, _ in slow], timeout=1)
    assert {line.result() for line in done} == {b"HTTP/1.1 408 Request Timeout\r\n"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "key"), [("occupy", "one"), ("hold", "two")], ids=["started", "another key"]
)
async def test_whole_bodies_that_take_long_hold_up_no_other(site, http, text, key):
    gateway, tone = in_parallel(lambda: site.gateway("--api-key", "one,two"), lambda: site.stand_in("tone"))

    def post(key, body):
        headers = {"Authorization": f"Bearer {key}"}
        return asyncio.create_task(http.post(gateway.speech, content=body, headers=headers, timeout=30))

    with tone.holding():
        long = []
        for size in [SIZE] * 16 + [7 * MIB, 4 * MIB, 2 * MIB, MIB]:
            long.append(post("one", padded(text, size)))
            await asyncio.sleep(0.3)
        assert (await post(key, padded(" ", 2 * MIB))).json()["error"]["param"] == "input"
    for request in long:
        request.cancel()
    await asyncio.wait(long)
