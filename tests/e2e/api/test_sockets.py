import asyncio
import base64
import json

import openai
import pytest
import websockets
import websockets.sync.client

from tests.support.responses import SocketClient
from tests.support.sound import read_wav
from tests.support.stand_ins import PCM


def connect(site, path):
    return websockets.connect(f"ws://127.0.0.1:{site.front.port}{path}", max_size=None)


@pytest.fixture
async def realtime(shared_site):
    async with connect(shared_site, "/v1/realtime?model=tone") as socket:
        await SocketClient(socket).until("session.created")
        yield SocketClient(socket)


@pytest.fixture(scope="module", autouse=True)
def silent_socket(shared_site):
    """This is opened before the first test, so that the others run while its 10 s pass."""
    url = f"ws://127.0.0.1:{shared_site.front.port}/v1/audio/speech/stream"
    with websockets.sync.client.connect(url) as socket:
        yield socket


def kinds(messages):
    return ["bytes" if isinstance(message, bytes) else message["type"] for message in messages]


async def tone_jobs_become(client, count, seconds=2):
    async with asyncio.timeout(seconds):
        while [card.load.running for card in await client.discover() if card.name == "tone"] != [count]:
            pass


async def test_by_default_an_utterance_is_one_file_and_the_socket_goes_on(stream):
    await stream.send("session.config", model="tone")
    for utterance in range(2):
        for text in ("One. T", "wo."):
            await stream.send("input.text", text=text)
        await stream.send("input.done")
        start, wav, done, end = await stream.until("session.done")
        position = {"utterance_index": utterance, "sentence_index": 0}
        assert start == {
            "type": "audio.start",
            **position,
            "sentence_text": "One. Two.",
            "format": "wav",
            "sample_rate": 16_000,
        }
        assert len(read_wav(wav)[0]) == 8000
        assert done["total_bytes"] == len(wav)
        assert done["error"] is False
        assert end == {"type": "session.done", "utterance_index": utterance, "total_sentences": 1}
    await stream.send("session.close")
    await stream.socket.wait_closed()
    assert stream.socket.close_code == 1000


@pytest.mark.parametrize(
    ("granularity", "pieces"),
    [
        ("sentence", ["Dr. Lee paid 1,250.50, in cash.", "Bye"]),
        ("clause", ["Dr. Lee paid 1,250.50,", "in cash.", "Bye"]),
    ],
)
async def test_text_sent_a_character_at_a_time_is_spoken_before_it_is_done(stream, granularity, pieces):
    await stream.send(
        "session.config",
        model="tone",
        split_granularity=granularity,
        stream_audio=True,
        response_format="pcm",
    )
    for character in " ".join(pieces):
        await stream.send("input.text", text=character)
    got = await stream.until("audio.done")
    await stream.send("input.done")
    got += await stream.until("session.done")
    assert [m["sentence_text"] for m in got if isinstance(m, dict) and m["type"] == "audio.start"] == pieces
    assert [m for m in got if isinstance(m, bytes)] == [PCM] * 7


async def test_a_failed_sentence_says_so_and_the_next_is_spoken(stream):
    await stream.send("session.config", model="tone", split_granularity="sentence", stream_audio=True)
    await stream.send("input.text", text="We fail now. Fine.")
    await stream.send("input.done")
    got = await stream.until("session.done")
    assert kinds(got) == [
        "audio.start",
        "bytes",
        "error",
        "audio.done",
        "audio.start",
        "bytes",
        "audio.done",
        "session.done",
    ]
    assert got[2]["partial_audio"] is True
    assert got[3]["error"] is True
    assert got[6]["error"] is False


@pytest.mark.parametrize(
    "first", ['{"type": "input.text", "text": "a"}', '{"type": "session.config", "speed": 9}', "{", b"x"]
)
async def test_an_error_before_a_valid_config_is_fatal(stream, first):
    await stream.socket.send(first)
    assert kinds(await stream.until("error")) == ["error"]
    await asyncio.wait_for(stream.socket.wait_closed(), 2)


async def test_an_error_after_a_valid_config_is_not_fatal(stream):
    await stream.send("session.config", model="tone")
    await stream.send("input.text", text="a")
    for junk in (
        {"type": "input.text"},
        {"type": "input.text", "text": "a" * 100_000},
        {"type": "session.config"},
        {"type": "x"},
        [],
    ):
        await stream.socket.send(json.dumps(junk))
        assert kinds(await stream.until("error")) == ["error"]
    await stream.send("input.done")
    assert (await stream.until("session.done"))[0]["sentence_text"] == "a"


async def test_closing_lets_what_was_flushed_be_spoken(stream):
    await stream.send("session.config", model="tone")
    await stream.send("input.text", text="slow slow")
    await stream.send("input.done")
    await stream.send("session.close")
    assert kinds(await stream.until("session.done")) == ["audio.start", "bytes", "audio.done", "session.done"]
    await asyncio.wait_for(stream.socket.wait_closed(), 2)


async def test_an_emoji_split_across_messages_is_joined(stream):
    await stream.send("session.config", model="tone")
    for text in ("Hi \ud83d", "\ude00 there"):
        await stream.send("input.text", text=text)
    await stream.send("input.done")
    start, _, done, _ = await stream.until("session.done")
    assert start["sentence_text"] == "Hi 😀 there"
    assert done["error"] is False


async def test_waiting_text_is_bounded(stream):
    await stream.send("session.config", model="tone")
    for _ in range(3):
        await stream.send("input.text", text="slow " * 19_000)
        await stream.send("input.done")
    await stream.send("input.text", text="more")
    assert "Too much text" in (await stream.until("error"))[-1]["message"]


def read_aloud(text, **fields):
    message = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
    return {"conversation": "none", "input": [message], **fields}


async def test_a_hang_up_stops_the_work_of_either_socket(stream, realtime, client, shared_site):
    await stream.send("session.config", model="tone", stream_audio=True)
    await stream.send("input.text", text="slow " * 100)
    await stream.send("input.done")
    await realtime.send("response.create", response=read_aloud("slow " * 100))
    await tone_jobs_become(client, 2, seconds=30)
    stream.socket.transport.abort()
    await realtime.socket.close()
    await tone_jobs_become(client, 0)
    assert "Traceback" not in shared_site.front.output


async def test_openais_realtime_client_works_as_pipecat_drives_it(site):
    """A Realtime request has no seed, so the default model here is the deterministic stand-in."""
    site.stand_in("tone")
    base = f"ws://127.0.0.1:{site.gateway().port}/v1"
    async with (
        openai.AsyncOpenAI(api_key="unused", websocket_base_url=base) as sdk,
        sdk.realtime.connect(model="gpt-realtime-2.1-mini") as connection,
    ):
        output = {"format": {"type": "audio/pcm", "rate": 24_000}, "speed": 1.0}
        await connection.session.update(
            session={"type": "realtime", "audio": {"input": {"turn_detection": None}, "output": output}}
        )
        for number, text in enumerate(["slow " * 12, "a b c d"]):
            extras = {
                "metadata": {"n": str(number)},
                "instructions": "Read aloud.",
                "audio": {"output": {"voice": "marin"}},
            }
            await connection.response.create(response=read_aloud(text, **extras))
        numbers, audio, statuses = {}, {"0": "", "1": ""}, []
        async for event in connection:
            assert event.type != "error"
            if event.type == "response.created":
                numbers[event.response.id] = event.response.metadata["n"]
            elif event.type == "response.output_audio.delta":
                audio[numbers[event.response_id]] += event.delta
            elif event.type == "response.done":
                statuses.append((numbers[event.response.id], event.response.status))
                if len(statuses) == 2:
                    break
    # They run concurrently, so the short one ends first.
    assert statuses == [("1", "completed"), ("0", "completed")]
    long, short = (len(base64.b64decode(text, validate=True)) / 48_000 for text in audio.values())
    assert short == pytest.approx(1, abs=0.01)
    assert long == pytest.approx(3, abs=0.01)


async def test_an_interruption_stops_one_response_and_a_late_one_has_its_code(realtime, client, shared_site):
    with shared_site.tone.holding():
        for text in ("slow " * 100, "slow slow hold"):
            await realtime.send("response.create", response=read_aloud(text))
        long_id = (await realtime.until("response.output_audio.delta"))[0]["response"]["id"]
        await realtime.send("response.cancel", response_id=long_id)
        done = (await realtime.until("response.done"))[-1]["response"]
    assert (done["id"], done["status"]) == (long_id, "cancelled")
    rest = await realtime.until("response.done")
    assert rest[-1]["response"]["status"] == "completed"
    assert long_id not in str(rest)
    await tone_jobs_become(client, 0)

    await realtime.send("response.cancel", response_id=long_id, event_id="mine")
    (late,) = await realtime.until("error")
    assert (late["error"]["code"], late["error"]["event_id"]) == ("response_cancel_not_active", "mine")


async def test_a_session_keeps_what_an_update_leaves_out_or_gets_wrong(realtime):
    for output in ({"format": {"type": "audio/pcmu"}}, {"speed": 2}, {"speed": 9}):
        await realtime.send("session.update", session={"audio": {"output": output}})
    assert kinds(await realtime.until("error")) == ["session.updated", "session.updated", "error"]
    await realtime.send("response.create", response=read_aloud("a " * 8))
    deltas = [event["delta"] for event in await realtime.until("response.done") if "delta" in event]
    assert len(base64.b64decode("".join(deltas))) == pytest.approx(8000, rel=0.03)


async def test_a_failure_fails_its_response_and_other_events_get_an_error(realtime):
    for response, code in (
        (read_aloud("a fail"), "internal"),
        (read_aloud("a", audio={"output": {"voice": "x"}}), "unknown_voice"),
    ):
        await realtime.send("response.create", response=response)
        done = (await realtime.until("response.done"))[-1]["response"]
        assert (done["status"], done["status_details"]["error"]["code"]) == ("failed", code)
    for kind, says in (("output_audio_buffer.clear", "not served"), ("response.create", "input")):
        await realtime.send(kind)
        assert says in (await realtime.until("error"))[0]["error"]["message"]


def test_a_silent_client_is_turned_away(silent_socket):
    error = json.loads(silent_socket.recv(20))
    assert error["type"] == "error"
    assert "10 s" in error["message"]
    with pytest.raises(websockets.ConnectionClosed):
        silent_socket.recv(2)
