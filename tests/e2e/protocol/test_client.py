import asyncio
import hashlib
import random

import msgpack
import numpy as np
import pytest

from omnibus import Audio, Client, End, OmnibusError, Text
from omnibus.protocol import wire
from tests.support.bare import publisher
from tests.support.processes import Site, free_port, wait_until
from tests.support.sound import samples_of
from tests.support.stand_ins import WORD, noise

MIB = 1024 * 1024


async def echo(client, **request):
    async with client.run("echo", "echo", request) as frames:
        return [frame async for frame in frames]


async def test_speech_comes_as_audio_frames_and_an_end(client):
    async with client.speak("tone", "one two") as stream:
        first, second, end = [frame async for frame in stream]
    assert (first.sample_rate, first.samples.dtype) == (16_000, np.float32)
    np.testing.assert_array_equal(second.samples, WORD)
    assert (end.finish_reason, end.usage.audio_seconds) == ("stop", 0.5)


async def test_a_10_mb_request_arrives_whole(client):
    blob = random.Random(0).randbytes(10_000_000)
    assert (await echo(client, blob=blob))[0].text == hashlib.sha256(blob).hexdigest()


@pytest.mark.parametrize("limit", [MIB, wire.MAX_MESSAGE_BYTES])
async def test_values_near_a_limit_arrive_whole_both_ways(client, limit):
    for size in range(limit - 200, limit + 201, 8):
        blob = random.Random(size).randbytes(size)
        digest, text, _ = await echo(client, blob=blob, texts=[size])
        assert (digest.text, text.text) == (hashlib.sha256(blob).hexdigest(), "x" * size)


async def test_a_3_mb_frame_arrives_whole(client):
    _, image, _ = await echo(client, pixels=[1000, 1000, 3])
    np.testing.assert_array_equal(image.pixels, noise((1000, 1000, 3), np.uint8))


async def test_long_audio_is_split_by_time(client):
    frames = [frame for frame in await echo(client, samples=[2, 750_000]) if isinstance(frame, Audio)]
    assert len(frames) == 6
    np.testing.assert_array_equal(
        np.hstack([frame.samples for frame in frames]), noise((2, 750_000), np.int16)
    )


async def test_parts_follow_a_broker_with_a_small_payload_limit(tmp_path):
    with Site(tmp_path, "max_payload: 65536") as site:
        site.stand_in("echo")
        async with Client(site.nats) as client:
            digest, text, _ = await echo(client, blob=bytes(300_000), texts=[300_000])
    assert (digest.text, len(text.text)) == (hashlib.sha256(bytes(300_000)).hexdigest(), 300_000)


async def test_a_request_over_the_limit_is_refused(client):
    with pytest.raises(OmnibusError, match="32 MiB") as caught:
        await echo(client, blob=bytes(33 * MIB))
    assert caught.value.code == "too_large"


async def test_a_workers_error_is_raised_with_its_fields(client):
    with pytest.raises(OmnibusError, match="plain") as caught:
        await samples_of(client.speak("tone", "hello", voice="nobody"))
    assert (caught.value.code, caught.value.param, caught.value.stage) == ("unknown_voice", "voice", "tts")


async def test_a_cancelled_stream_does_not_end_like_a_whole_one(client):
    async with client.speak("tone", "word " * 100) as stream:
        await anext(stream)
        await stream.cancel()
        with pytest.raises(OmnibusError) as caught:
            await anext(stream)
    assert caught.value.code == "cancelled"


async def test_speech_starts_while_its_text_is_still_being_written(client):
    heard = asyncio.Event()

    async def write():
        yield "One two. Thr"
        await heard.wait()
        yield "ee four five"

    words = 0
    async with client.speak("tone", "", more=write()) as stream:
        async for frame in stream:
            words += isinstance(frame, Audio)
            heard.set()
    assert words == 5


async def test_a_failure_of_the_input_fails_the_stream(client):
    async def write():
        yield "One. Two"
        raise KeyError("the writer's own")

    with pytest.raises(KeyError, match="the writer's own"):
        await samples_of(client.speak("tone", "", more=write()))


async def test_no_broker_is_a_quick_error_without_the_password():
    with pytest.raises(OmnibusError) as caught:
        await Client(f"nats://user:secret@127.0.0.1:{free_port()}").__aenter__()
    assert caught.value.code == "broker_unavailable"
    assert "secret" not in caught.value.message


async def receive(site, frames):
    """Return what the client yields when a foreign worker sends these frames."""
    async with publisher(site.nats) as other, Client(site.nats) as client:

        async def answer(message):
            for frame in frames:
                await other.connection.publish(message.reply, msgpack.packb(frame))

        await other.connection.subscribe("omnibus.run.echo.echo", cb=answer)
        await asyncio.to_thread(wait_until, lambda: "omnibus.run.echo.echo" in site.subscriptions())
        return await echo(client)


async def test_unknown_types_and_keys_are_skipped(site):
    frames = [
        {"type": "later", "seq": 0},
        {"type": "text", "seq": 1, "text": "a", "new": 1},
        {"type": "end", "seq": 2},
    ]
    assert await receive(site, frames) == [Text(seq=1, text="a"), End(seq=2)]


async def test_a_lost_frame_is_an_error_though_the_end_arrives(site):
    with pytest.raises(OmnibusError, match="lost"):
        await receive(site, [{"type": "text", "seq": 0, "text": "a"}, {"type": "end", "seq": 2}])


async def test_a_malformed_frame_is_our_error(site):
    with pytest.raises(OmnibusError, match="malformed `audio`"):
        await receive(site, [{"type": "audio", "seq": 0}])


async def test_a_reply_may_hold_more_text_than_a_request(client):
    assert len((await echo(client, texts=[6_000_000]))[1].text) == 6_000_000
