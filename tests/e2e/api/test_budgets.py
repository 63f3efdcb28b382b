"""The memory that one socket may take, and the disk that one reply may."""

import base64
import json

import pytest
import websockets

from tests.support.processes import Site, in_parallel, sync_http
from tests.support.responses import SocketClient
from tests.support.scaled_gateway import scaled_gateway

LARGE = "x" * 3_000_000
WORDS_IN_LIMIT = 131  # A word is 8,000 bytes.
STACK = '[pipelines.talker]\nthinker = "parrot"\ntts = "tone"'


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("budgets")) as site:
        site.tone, site.front = in_parallel(
            lambda: site.stand_in("tone"),
            lambda: scaled_gateway(site, MAX_AUDIO_BYTES=2**20, MAX_CHAT_AUDIO_BYTES=2**20),
        )
        yield site
        assert "Traceback" not in site.front.output


def connect(stack, path):
    return websockets.connect(f"ws://127.0.0.1:{stack.front.port}{path}", max_size=None, max_queue=None)


def texts(text):
    return [{"content": [{"type": "input_text", "text": text}]}]


async def errors_so_far(client):
    """Send an unknown event, and return the errors before the one that it gets."""
    await client.send("marker")
    errors = []
    while "marker" not in (error := json.dumps((await client.until("error"))[-1])):
        errors.append(error)
    return errors


@pytest.mark.parametrize(
    "fields",
    [
        {"ref_audio": "data:audio/wav;base64," + base64.b64encode(LARGE.encode()).decode()},
        {"extra_params": {"a": LARGE}},
    ],
    ids=["ref_audio", "extra_params"],
)
async def test_a_speech_socket_holds_a_bounded_number_of_bytes(stack, fields):
    async with connect(stack, "/v1/audio/speech/stream") as socket:
        client, before = SocketClient(socket), stack.front.megabytes
        with stack.tone.holding():
            for settings in [{}, *[fields] * 40]:
                await client.send("session.config", model="tone", **settings)
                await client.send("input.text", text="hold")
                await client.send("input.done")
            for _ in range(3 * 34):
                assert "16 MiB" in (await client.until("error"))[-1]["message"]
            assert stack.front.megabytes - before < 60
        # What was accepted is answered, and then there is room again.
        while (await client.until("session.done"))[-1]["utterance_index"] < 5:
            pass
        await client.send("session.config", model="tone")
        await client.send("input.text", text="a")
        await client.send("input.done")
        while not any(isinstance(message, bytes) for message in await client.until("session.done")):
            pass


async def test_many_small_pieces_are_bounded_too(stack):
    async with connect(stack, "/v1/audio/speech/stream") as socket:
        client, before = SocketClient(socket), stack.front.megabytes
        with stack.tone.holding():
            await client.send("session.config", model="tone", split_granularity="clause")
            for text in ("hold", "好，" * 49_000, "好，" * 49_000):
                await client.send("input.text", text=text)
                await client.send("input.done")
            await client.until("error")
            assert stack.front.megabytes - before < 60


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"a": LARGE}},
        {"metadata": {"a": [{"b": []}] * 12_000}},
        {"instructions": LARGE},
        {"input": texts(LARGE)},
        {"audio": {"output": {"voice": LARGE}}},
    ],
    ids=["metadata", "small values", "instructions", "input", "voice"],
)
async def test_a_realtime_socket_holds_a_bounded_number_of_bytes(stack, fields):
    async with connect(stack, "/v1/realtime?model=tone") as socket:
        client, before = SocketClient(socket), stack.front.megabytes
        with stack.tone.holding():
            for extra in [{}] * 4 + [fields] * 20:
                await client.send("response.create", response={"input": texts("hold")} | extra)
            errors = await errors_so_far(client)
            assert len(errors) >= 14
            assert all("16 MiB" in error for error in errors)
            assert stack.front.megabytes - before < 60
            await client.send("response.cancel")
            await errors_so_far(client)
        await client.send("response.create", response={"input": texts("a")})
        assert (await client.until("response.done"))[-1]["response"]["status"] == "completed"


@pytest.mark.parametrize("late", ["{", b"x", "[]", '{"type": "input.text", "text": "a"}'])
async def test_a_message_after_the_close_gets_an_error_and_cancels_nothing(stack, late):
    async with connect(stack, "/v1/audio/speech/stream") as socket:
        client = SocketClient(socket)
        with stack.tone.holding():
            await client.send("session.config", model="tone")
            await client.send("input.text", text="hold")
            await client.send("input.done")
            await client.send("session.close")
            await socket.send(late)
            assert "after `session.close`" in (await client.until("error"))[-1]["message"]
        _, _, done, _ = await client.until("session.done")
        assert done["total_bytes"] > 8000
        assert [message async for message in socket] == []


def test_a_whole_reply_past_its_limit_is_refused_and_a_stream_is_not(stack):
    def speak(words, **fields):
        return sync_http.post(stack.front.speech, json={"model": "tone", "input": "a " * words, **fields})

    assert speak(WORDS_IN_LIMIT).status_code == 200
    for name in ("wav", "mp3"):
        refused = speak(WORDS_IN_LIMIT + 1, response_format=name, stream=False)
        assert (refused.status_code, refused.json()["error"]["param"]) == (413, "stream")
        assert "1 MiB of audio, before compression. Stream it" in refused.text
    assert len(speak(2 * WORDS_IN_LIMIT, stream_format="audio").content) > 2_000_000


def test_a_batchs_items_share_the_limit(stack):
    body = {"model": "tone", "items": [{"input": "a " * 50}] * 6}
    results = sync_http.post(f"{stack.front.speech}/batch", json=body).json()["results"]
    errors = [result["error"] for result in results if result["status"] == "error"]
    assert len(errors) in (4, 5)
    assert all("Split a batch" in error for error in errors)


async def test_a_sockets_files_do_not_share_it(stack):
    async with connect(stack, "/v1/audio/speech/stream") as socket:
        client = SocketClient(socket)
        await client.send("session.config", model="tone")
        for words in (100, 100, 200):
            await client.send("input.text", text="a " * words)
            await client.send("input.done")
            assert (await client.until("session.done"))[-2]["error"] is (words > WORDS_IN_LIMIT)


def test_a_whole_chat_has_a_limit_too(stack):
    (stack.folder / "stack.toml").write_text(STACK)
    stack.stand_in("parrot")
    stack.worker("talker", "--stack", stack.folder / "stack.toml")
    for words, status in ((100, 200), (200, 413)):
        body = {"model": "talker", "modalities": ["text", "audio"]}
        body["messages"] = [{"role": "user", "content": "a " * words}]
        assert sync_http.post(f"{stack.front.url}/v1/chat/completions", json=body).status_code == status
