"""Deadlines for clients that stall, and the bounds on connections."""

import asyncio
import json
import resource
import socket
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import websockets
import websockets.sync.client
from websockets.frames import Frame, Opcode

from omnibus_gateway.middleware import connection_limits
from tests.support.processes import Site, sync_http, wait_until
from tests.support.responses import SocketClient
from tests.support.scaled_gateway import scaled_gateway

KEY = {"Authorization": "Bearer sesame"}
BODY = json.dumps({"model": "tone", "input": "a"}).encode()
PAGE = b"GET /docs/openapi.json HTTP/1.1\r\nHost: x\r\n\r\n"
# Each is what a client sends at once, and then what it repeats.
STALLS = {
    "no bytes": (b"", b""),
    "half a header": (b"GET / HTTP/1.1\r\nHo", b""),
    "a trickling header": (b"GET / HTTP/1.1\r\nX: ", b"x"),
    "half a second header": (b"GET /page/icon.svg HTTP/1.1\r\n\r\nGET", b" "),
    "a refused body that goes on": (b"POST /none HTTP/1.1\r\nContent-Length: 9999\r\n\r\n", b"x"),
}


def post(length, path="/v1/audio/speech", content_type="application/json"):
    return (
        f"POST {path} HTTP/1.1\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n\r\n".encode()
    )


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("connections")) as site:
        site.stand_in("tone")
        site.plain = site.gateway()
        site.front = scaled_gateway(site, HEADER_SECONDS=1, BODY_SECONDS=1, IDLE_SECONDS=1, STALL_SECONDS=2)
        yield site
        assert "Traceback" not in site.front.output + site.plain.output


async def reply_until_closed(gateway, first, repeated=b"", seconds=8):
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(first)
    reply = b""
    async with asyncio.timeout(seconds):
        with suppress(ConnectionError):
            while not reader.at_eof():
                writer.write(repeated)
                with suppress(TimeoutError):
                    reply += await asyncio.wait_for(reader.read(65536), 0.2)
    writer.close()
    return reply


def connect(gateway, first=b""):
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.settimeout(10)
    link.connect(("127.0.0.1", gateway.port))
    link.sendall(first)
    return link


def is_held(gateway, link):
    port = link.getsockname()[1]
    return any(each.raddr and each.raddr.port == port for each in gateway.system.net_connections("tcp"))


async def test_a_request_that_never_begins_in_full_is_closed(stack):
    replies = await asyncio.gather(*(reply_until_closed(stack.front, *stall) for stall in STALLS.values()))
    assert [reply[9:12] for reply in replies] == [b"", b"", b"", b"200", b"404"]


async def test_a_body_that_stops_or_trickles_gets_a_408(stack):
    form = post(9999, "/v1/audio/transcriptions", "multipart/form-data; boundary=b") + b"--b\r\n"
    chunked = b"POST /v1/chat/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    stalls = [(post(9999) + b"{", b""), (post(9999), b" "), (form, b""), (chunked, b"1\r\n \r\n")]
    stalls.append((post(999_999) + b" " * 500_000, b" "))  # A fast start buys no time for a trickle.
    for reply in await asyncio.gather(*(reply_until_closed(stack.front, *stall) for stall in stalls)):
        assert reply.startswith(b"HTTP/1.1 408")
        assert b"1,000 bytes a second" in reply


async def test_a_slow_upload_and_a_slow_reply_outlast_the_deadlines(stack, http):
    async def slowly():
        for _ in range(25):
            yield b" " * 1000
            await asyncio.sleep(0.1)
        yield BODY

    replies = await asyncio.gather(
        http.post(stack.front.speech, content=slowly()),
        http.post(stack.front.speech, json={"model": "tone", "input": "slow " * 12}),
    )
    assert [reply.status_code for reply in replies] == [200, 200]


async def test_the_time_before_the_app_asks_for_the_body_is_not_counted(monkeypatch):
    async def receive():
        await asyncio.sleep(0)
        return {"type": "http.request", "body": b"", "more_body": True}

    monkeypatch.setattr(connection_limits, "BODY_SECONDS", 0.3)
    receive_in_time = connection_limits._with_body_deadline(receive)
    for _ in range(2):
        await asyncio.sleep(0.4)
        assert (await receive_in_time())["more_body"]


async def test_a_realtime_socket_is_closed_once_it_is_idle(stack):
    async with websockets.connect(f"ws://127.0.0.1:{stack.front.port}/v1/realtime?model=tone") as link:
        client, text = SocketClient(link), {"type": "input_text", "text": "slow " * 10}
        await client.send("response.create", response={"input": [{"content": [text]}]})
        assert (await client.until("response.done"))[-1]["response"]["status"] == "completed"
        async with asyncio.timeout(8):
            assert [message async for message in link] == []
    assert (link.close_code, link.close_reason) == (1000, "No message came for 1 s.")


def test_a_client_that_never_reads_is_dropped(stack):
    speech = json.dumps({"model": "tone", "input": "a " * 500, "stream": True}).encode()
    with connect(stack.front, PAGE * 30) as pages, connect(stack.front, post(len(speech)) + speech) as stream:
        assert pages.recv(12) == stream.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not is_held(stack.front, pages) and not is_held(stack.front, stream), 10)


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"GET / HTTP/1.1\r\nX: " + b"x" * 40_000,
        b"GET /" + b"x" * 40_000 + b" HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\n" + b"X: x\r\n" * 101 + b"\r\n",
        b"GET /health HTTP/1.1\r\n\r\n" * 40,
    ],
    ids=["header", "url", "headers", "pipelined"],
)
async def test_what_comes_before_a_body_is_bounded(stack, request_bytes):
    reply = await reply_until_closed(stack.front, request_bytes)
    assert reply.startswith(b"HTTP/1.1 400")
    assert b"100 headers, of 32,768 bytes" in reply


@pytest.mark.parametrize(
    ("first", "repeated"),
    [
        (Frame(Opcode.TEXT, b"", fin=False), Frame(Opcode.CONT, b"x", fin=False)),
        (Frame(Opcode.PING, b""), Frame(Opcode.PING, b"x" * 125)),
    ],
    ids=["fragments", "pings"],
)
def test_frames_that_the_app_never_sees_are_bounded(stack, first, repeated):
    handshake = (
        b"GET /v1/realtime HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    with connect(stack.plain, handshake) as link:
        assert link.recv(12) == b"HTTP/1.1 101"
        with suppress(ConnectionError):
            link.sendall(first.serialize(mask=True) + repeated.serialize(mask=True) * 50_000)
        wait_until(lambda: not is_held(stack.plain, link), 10)


def test_connections_with_no_key_neither_keep_out_nor_stop_a_caller(stack):
    gateway = scaled_gateway(stack, "--api-key", "sesame", open_files=(64, 256))
    if psutil.LINUX:
        assert gateway.system.rlimit(resource.RLIMIT_NOFILE) == (256, 256)
    url = f"ws://127.0.0.1:{gateway.port}/v1/realtime"
    with ExitStack() as links, websockets.sync.client.connect(url, additional_headers=KEY) as earlier:
        assert "session.created" in earlier.recv(10)
        for first in (b"", b"GET / HTTP/1.1\r\nHo", post(99) + b"{", b"GET / HTTP/1.1\r\n\r\n" * 9):
            for _ in range(150):
                links.enter_context(connect(gateway, first))
            assert sync_http.post(gateway.speech, content=BODY, headers=KEY, timeout=5).status_code == 200
        earlier.send('{"type": "session.update"}')
        assert "session.updated" in earlier.recv(10)
    assert "Traceback" not in gateway.output


def test_a_full_gateway_says_so_until_a_connection_closes(stack):
    gateway = scaled_gateway(stack, open_files=(64, 64))
    url = f"ws://127.0.0.1:{gateway.port}/v1/realtime"
    with ExitStack() as links:
        for _ in range(32):
            links.enter_context(websockets.sync.client.connect(url))
        refused = sync_http.post(gateway.speech, content=BODY)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "32 connections" in refused.text
        with pytest.raises(websockets.InvalidStatus, match="429"):
            websockets.sync.client.connect(url)
    wait_until(lambda: sync_http.post(gateway.speech, content=BODY).status_code == 200, 10)


@pytest.mark.slow
async def test_the_default_deadlines_close_every_stalled_client(stack):
    started, stalls = time.monotonic(), [*STALLS.values(), (post(9999) + b"{", b"")]
    await asyncio.gather(*(reply_until_closed(stack.plain, *stall, seconds=60) for stall in stalls))
    assert time.monotonic() - started > connection_limits.BODY_SECONDS
