"""The worker's side of the wire, as a bare NATS publisher sees it."""

import asyncio
import hashlib
import json
import re

import msgpack
import nats.errors
import pytest

from omnibus import Client, OmnibusError
from tests.support.bare import publisher
from tests.support.processes import STAND_INS, Site
from tests.support.sound import samples_of


@pytest.fixture
async def bare(shared_site):
    async with publisher(shared_site.nats) as bare:
        yield bare


async def test_input_alone_is_a_whole_request(bare):
    call = await bare.call("tts.piper", {"input": "Hello."})
    *audio, end = frames = await call.rest()
    assert [frame["seq"] for frame in frames] == list(range(len(frames)))
    assert {(frame["type"], frame["sample_rate"], frame["samples"]["dtype"]) for frame in audio} == {
        ("audio", 22050, "float32")
    }
    assert end["usage"]["audio_seconds"] == sum(len(frame["samples"]["data"]) for frame in audio) / 4 / 22050
    assert re.fullmatch(r"omnibus\.job\.[0-9a-f]{32}", call.control)


@pytest.mark.parametrize(
    ("junk", "param"),
    [
        (b"", None),
        (b'{"input": "JSON"}', None),
        (b"\xc1", None),
        (b"\x91" * 5000, None),
        (b"\x81\xa5input\xa2\xff\xfe", None),
        ([1, 2], None),
        ({1: 2}, None),
        ({}, "input"),
        ({"input": 7}, "input"),
        ({"input": " \n"}, "input"),
        ({"input": msgpack.ExtType(1, b"x")}, "input"),
        ({"input": "a", "speed": float("nan")}, "speed"),
        ({"input": "a", "window": 0}, "window"),
    ],
)
async def test_junk_gets_an_error_frame(bare, junk, param):
    (error,) = await (await bare.call("tts.tone", junk)).rest()
    assert error["type"] == "error"
    assert error["seq"] == 0
    assert error["code"] == "invalid_request"
    assert error["stage"] == "tts"
    assert error.get("param") == param


@pytest.mark.parametrize("reply", ["orders.new", "_INBOX.*", "_INBOX." + "x" * 4040])
async def test_a_reply_subject_that_is_no_inbox_gets_nothing(bare, reply):
    watched = await bare.connection.subscribe(reply.partition(".")[0] + ".*")
    for subject in ("omnibus.run.tts.tone", "$SRV.INFO.omnibus", "$SRV.PING"):
        await bare.connection.publish(subject, msgpack.packb({"input": "a"}), reply)
    with pytest.raises(nats.errors.TimeoutError):
        while (await watched.next_msg(0.7)).subject != reply:  # The workers have inboxes of their own.
            pass
    await watched.unsubscribe()
    assert (await (await bare.call("tts.tone", {"input": "a"})).rest())[-1]["type"] == "end"


@pytest.mark.parametrize(
    "message",
    [
        b"PUB omnibus.run.tts.tone _INBOX.\xff 1\r\n\x80",
        b"HPUB omnibus.run.tts.tone _INBOX.a 2 3\r\nab\x80",
        b"HPUB omnibus.run.tts.tone _INBOX.a 15 16\r\nNATS/1.0 \xff\xff\r\n\r\n\x80",
    ],
)
async def test_a_malformed_subject_or_header_affects_no_other_request(shared_site, client, message):
    async with client.speak("tone", "slow slow slow") as stream:
        await anext(stream)
        _, writer = await asyncio.open_connection("127.0.0.1", shared_site.nats_port)
        writer.write(b'CONNECT {"verbose":false,"headers":true}\r\n' + message + b"\r\n")
        assert len([frame async for frame in stream]) == 3
        writer.close()
    async with asyncio.timeout(2):
        assert len(await samples_of(client.speak("tone", "a")))


async def test_a_request_at_the_brokers_payload_limit_arrives_whole(bare):
    blob = bytes(bare.connection.max_payload - 11)
    assert len(msgpack.packb({"blob": blob})) == bare.connection.max_payload
    frames = await (await bare.call("echo.echo", {"blob": blob})).rest()
    assert frames[0]["text"] == hashlib.sha256(blob).hexdigest()


async def test_a_large_frame_comes_in_numbered_parts(bare):
    call = await bare.call("echo.echo", {"texts": [3_000_000]})
    _, *parts, end = await call.rest()
    assert [(part["type"], part["last"]) for part in parts] == [("part", False)] * 5 + [("part", True)]
    assert msgpack.unpackb(b"".join(part["data"] for part in parts)) == {
        "type": "text",
        "text": "x" * 3_000_000,
    }
    assert end["seq"] == 7
    assert max(call.sizes) <= 512 * 1024


async def test_a_request_in_parts_may_go_on_with_input(bare):
    call = await bare.call("tts.tone", {"parts": True, "more": True})
    assert await call.numbered() == {"type": "ready", "seq": 0}
    packed = msgpack.packb({"input": "one "})
    await call.tell(type="part", seq=0, data=packed[:4], last=None)
    await call.tell(type="part", seq=1, data=packed[4:], last=True)
    await call.tell(type="input", seq=0, text="two", last=True)
    assert [frame["type"] for frame in await call.rest()] == ["audio", "audio", "end"]


async def test_a_missing_part_is_an_error(bare):
    call = await bare.call("tts.tone", {"parts": True})
    await call.numbered()
    await call.tell(type="part", seq=1, data=b"x", last=True)
    assert (await call.numbered())["param"] == "seq"


async def test_parts_beyond_the_limit_are_refused(bare):
    call = await bare.call("tts.tone", {"parts": True})
    await call.numbered()
    for seq in range(34):
        await call.tell(type="part", seq=seq, data=bytes(1_000_000), last=False)
    assert (await call.numbered())["code"] == "too_large"


async def test_the_window_holds_frames_back_until_credit_and_heartbeats_go_on(bare):
    call = await bare.call("tts.tone", {"input": "word " * 9, "window": 2})
    assert [(await call.numbered())["seq"] for _ in range(2)] == [0, 1]
    assert [await call.frame(1.0) for _ in range(2)] == [{"type": "wait"}] * 2
    await call.tell(type="credit", seq=0)
    await call.tell(type="later", anything=1)
    assert (await call.numbered())["seq"] == 2
    assert await call.frame() == {"type": "wait"}
    await call.tell(type="cancel")
    error = await call.numbered()
    assert (error["seq"], error["code"]) == (3, "cancelled")


async def test_without_a_window_output_stops_after_20_mib(bare):
    call = await bare.call("echo.echo", {"texts": [500_000] * 60})
    assert (await call.rest())[-1]["code"] == "window_required"
    assert 20 * 2**20 < sum(call.sizes) < 21 * 2**20


@pytest.mark.parametrize(
    "request_", [{"input": "a b c", "window": 1}, {"parts": True}, {"input": "", "more": True}]
)
async def test_a_frozen_caller_loses_its_slot(site, request_):
    site.stand_in("tone", "--stall-seconds", 1)
    async with publisher(site.nats) as bare:
        assert (await (await bare.call("tts.tone", request_)).rest())[-1]["code"] == "caller_stalled"
        assert await bare.counts("running", "queued", "paused") == (0, 0, 0)


async def test_queued_requests_get_heartbeats_and_run_in_order_but_not_if_abandoned(site):
    worker = site.stand_in("tone", "--max-jobs", 1)
    async with publisher(site.nats) as bare:
        running = await bare.call("tts.tone", {"input": "occupy"})
        await running.numbered()
        abandoned = [await bare.call("tts.tone", {"input": "slow"}) for _ in range(10)]
        first, second = [await bare.call("tts.tone", {"input": "occupy"}) for _ in range(2)]
        assert await second.frame(0.4) == {"type": "wait"}
        (junk,) = await (await bare.call("tts.tone", {})).rest()
        assert junk["code"] == "invalid_request"
        for call in abandoned:
            await call.subscription.unsubscribe()
        await running.tell(type="cancel")
        assert (await first.numbered())["type"] == "audio"
        assert await bare.load() == (1, 1)
    assert "slow word" not in worker.output


async def test_discovery_gives_each_workers_card(bare, client):
    cards = {card.name: card for card in await client.discover(0.5)}
    piper = cards["piper"]
    assert sorted(cards) == ["echo", "piper", "tone"]
    assert piper.stage == "tts"
    assert piper.subject == "omnibus.run.tts.piper"
    assert piper.capabilities["supported_speakers"] == ["en_US-ljspeech-medium"]
    info = json.loads((await bare.connection.request(f"$SRV.INFO.omnibus.{piper.id}")).data)
    assert info["type"] == "io.nats.micro.v1.info_response"
    assert info["endpoints"][0]["subject"] == piper.subject
    assert all(isinstance(value, str) for value in info["metadata"].values())


async def test_namespaces_keep_stacks_apart(site):
    site.stand_in("tone", "--namespace", "blue")
    async with Client(site.nats, "blue") as blue, Client(site.nats) as other:
        assert len(await samples_of(blue.speak("tone", "a")))
        assert await other.discover() == []
        with pytest.raises(OmnibusError) as caught:
            await samples_of(other.speak("tone", "a"))
    assert caught.value.code == "no_worker"


def test_a_worker_refuses_a_subject_that_is_served_under_another_name(site):
    site.stand_in("tone", "--name", "my.voice")
    clash = site.spawn([*STAND_INS, "tone", "--nats", site.nats, "--name", "my/voice"], "", fork=True)
    assert clash.popen.wait(30) == 1
    assert "'my.voice' is already served on omnibus.run.tts.my_voice" in clash.output


ACCOUNTS = """
accounts {
  MODELS { users: [{user: models, password: m}], exports: [{service: "omnibus.>", response_type: stream}] }
  APP { users: [{user: app, password: a}], imports: [{service: {account: MODELS, subject: "omnibus.>"}}] }
}
"""


async def test_a_caller_in_another_account_is_answered(tmp_path):
    with Site(tmp_path, ACCOUNTS, jetstream=False) as site:
        models = site.nats.replace("//", "//models:m@")
        site.stand_in("tone", nats=models)
        async with publisher(models) as inside, Client(site.nats.replace("//", "//app:a@")) as client:
            watched = await inside.connection.subscribe("omnibus.run.>")
            await inside.load()
            assert len(await samples_of(client.speak("tone", "word " * 20))) == 20 * 4000
            assert (await watched.next_msg()).reply.startswith("_R_.")
