"""Audio is streamed to the turns stage through a real broker, with credit and in bounded memory."""

import asyncio
import signal
import socket
import subprocess
import sys
from contextlib import AsyncExitStack
from functools import cache

import pytest

from omnibus import Client, End, OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.frames import Turn
from omnibus.transport.input_credit import INPUT_WINDOW
from tests.support.bare import publisher
from tests.support.hub import hub
from tests.support.manual import examples
from tests.support.processes import Site, clean_environment, fork_omnibus, health, sync_http, wait_until
from tests.support.recordings import said, saved
from tests.support.turns import RATE, in_room

pytestmark = pytest.mark.real_weights

REQUEST = {"sample_rate": RATE, "more": True}


@pytest.fixture(scope="module")
def turns_site(tmp_path_factory):
    """The worker's hub has no Smart Turn."""
    folder = tmp_path_factory.mktemp("turns")
    with Site(folder) as site, hub({}, folder / "cache") as server:
        site.turns = site.worker("turns", fork=False, **server.environment)
        site.stand_in("tone")
        yield site


@pytest.fixture
async def client(turns_site):
    async with Client(turns_site.nats) as client:
        yield client


@cache
def two_turns():
    return in_room(4.0, said("Hello there."), 3.0, said("Stop."), 1.0)


async def pieces(pcm, size=3201):
    for start in range(0, len(pcm), size):
        yield pcm[start : start + size]


async def open_microphone():
    yield bytes(3200)
    await asyncio.Event().wait()


async def events_of(stream):
    async with stream:
        return [(frame.event, frame.audio_ms) async for frame in stream if isinstance(frame, Turn)]


async def test_a_bare_publisher_gets_the_clients_turns_and_credit(turns_site, client):
    expected = await events_of(client.detect_turns(pieces(two_turns()), RATE))
    assert [name for name, _ in expected].count("end") == 2
    async with publisher(turns_site.nats) as bare:
        call = await bare.call("turns.detect", REQUEST)
        assert (await call.numbered())["type"] == "ready"
        frames, seq = [], 0
        async for piece in pieces(two_turns(), wire.INPUT_CREDIT_BYTES):
            await call.tell(type="input", seq=seq, audio=piece)
            seq += 1
            while (frame := await call.frame()).get("inputs") != seq:
                frames.append(frame)
        await call.tell(type="input", seq=seq, last=True)
        *frames, end = frames + await call.rest()
    assert [(frame["event"], frame["audio_ms"]) for frame in frames if frame["type"] == "turn"] == expected
    assert end["usage"] == {"audio_seconds": len(two_turns()) / 2 / RATE}


def test_the_manuals_example_finds_the_turns(turns_site, tmp_path):
    (tmp_path / "call.wav").write_bytes(saved(said("Hello there."), subtype="PCM_16"))
    code = examples("docs/turn-detection.md", "python")[0].replace("nats://127.0.0.1:4222", turns_site.nats)
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=clean_environment(), text=True
    )
    assert [line.split()[0] for line in output.splitlines()][-2:] == ["pause", "end"]


async def test_a_stream_of_any_length_is_read_no_faster_than_it_is_consumed(turns_site, client):
    second, pulled, leads, sizes = in_room(1.0, rate=96_000), 0, [], []

    async def source():
        nonlocal pulled
        while pulled < 2 * wire.MAX_REQUEST_BYTES:
            pulled += len(second)
            yield second

    async with client.detect_turns(source(), 96_000) as stream:
        async for frame in stream:
            if isinstance(frame, Turn):
                leads.append(pulled / len(second) - frame.audio_ms / 1000)
                sizes.append(turns_site.turns.megabytes)
        assert not stream._inputs
    assert frame.usage.audio_seconds == pulled / len(second)
    assert max(leads) < 15  # The window of frames allows 10 s, and that of input under two.
    assert sizes[-1] - sizes[len(sizes) // 4] < 20


async def test_a_publisher_that_ignores_credit_is_stopped_at_the_limit(turns_site):
    async with publisher(turns_site.nats) as bare:
        call = await bare.call("turns.detect", REQUEST | {"window": 1})  # The job waits at its first event.
        await call.numbered()
        for seq in range(34):
            await call.tell(type="input", seq=seq, audio=bytes(1_000_000))
        error = await call.numbered()
    assert error["code"] == "too_large"
    assert "`inputs`" in error["message"]


async def test_the_longest_text_may_be_written_before_anything_is_read(client):
    written = asyncio.Event()

    async def write():
        for _ in range(1000):
            yield " " * 99
        yield "Done."
        written.set()

    async with client.speak("tone", "", more=write()) as stream:
        await asyncio.wait_for(written.wait(), 30)
        assert isinstance([frame async for frame in stream][-1], End)


async def test_a_caller_that_does_not_read_is_asked_for_one_window_of_input(client):
    pulled = []

    async def source():
        for _ in range(100):
            pulled.append(wire.INPUT_CREDIT_BYTES)
            yield bytes(wire.INPUT_CREDIT_BYTES)

    async with client.run("turns", "detect", {"sample_rate": 192_000}, more=source()) as stream:
        await client.discover()
        assert sum(pulled) == INPUT_WINDOW
        assert isinstance([frame async for frame in stream][-1], End)
    assert len(pulled) == 100


@pytest.mark.parametrize(
    ("target", "fields", "more", "param"),
    [
        ("turns.detect", {"sample_rate": RATE}, None, "more"),
        ("turns.detect", {"more": True}, None, "sample_rate"),
        ("turns.detect", REQUEST | {"threshold": 2}, None, "threshold"),
        ("turns.detect", REQUEST, {"text": "Hello."}, "text"),
        ("turns.detect", REQUEST, {"audio": "AAAA"}, "audio"),
        ("tts.tone", {"input": "", "more": True}, {"audio": b"\0\0"}, "audio"),
    ],
)
async def test_bad_input_names_its_field(turns_site, target, fields, more, param):
    async with publisher(turns_site.nats) as bare:
        call = await bare.call(target, fields)
        if more:
            await call.numbered()
            await call.tell(type="input", seq=0, **more)
        error = (await call.rest())[-1]
    assert (error["code"], error["param"]) == ("invalid_request", param)


async def test_without_smart_turn_the_log_says_so_once_and_silence_ends_the_turn(turns_site, client):
    expected = await events_of(client.detect_turns(pieces(two_turns()), RATE))
    for _ in range(2):
        assert (
            await events_of(client.detect_turns(pieces(two_turns()), RATE, type="semantic_vad")) == expected
        )
        wait_until(lambda: "Smart Turn is missing" in turns_site.turns.output)
    assert turns_site.turns.output.count("Smart Turn is missing") == 1


def test_the_service_is_a_worker_and_no_model(site):
    site.worker("turns")
    front = site.gateway()
    assert sync_http.get(f"{front.url}/v1/models").json()["data"] == []
    assert health(front.url) == 503
    assert '"turns"' in sync_http.get(f"{front.url}/v1/workers").text
    assert "0/256" in fork_omnibus("status", "--nats", site.nats).stdout


async def test_calls_keep_their_places_until_a_shutdown_which_nothing_holds_up(site):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        endpoint = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        cache = str(site.folder / "cache")
        worker = site.worker("turns", "--max-jobs", 2, fork=False, HF_ENDPOINT=endpoint, HF_HUB_CACHE=cache)
        async with Client(site.nats) as client, Client(site.nats) as other, AsyncExitStack() as stack:
            calls = [client.detect_turns(open_microphone(), RATE, type="semantic_vad") for _ in range(2)]
            for call in calls:
                await anext(await stack.enter_async_context(call))
            (card,) = await client.discover(0.5)
            assert (card.load.running, card.load.paused) == (2, 0)
            with pytest.raises(OmnibusError) as caught:
                await events_of(other.detect_turns(pieces(bytes(100)), RATE))
            assert caught.value.code == "overloaded"
            worker.signal(signal.SIGTERM)
            for call in calls:
                with pytest.raises(OmnibusError, match="shut down"):
                    await asyncio.wait_for(anext(call), wire.DRAIN_SECONDS / 2)
        assert worker.popen.wait(wire.DRAIN_SECONDS / 2) == 0
