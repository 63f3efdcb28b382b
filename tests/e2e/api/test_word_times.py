"""Word times in every delivery. The stand-in `tone` speaks each word for 250 ms."""

import base64
import json
import re

import httpx
import pytest
import websockets

from tests.support.processes import fork_omnibus
from tests.support.responses import SocketClient, events
from tests.support.sound import read_wav
from tests.support.stand_ins import PCM

TIMED = {"model": "tone", "word_timestamps": True}


def timed(text):
    return [
        {"word": word, "start_ms": 250 * index, "end_ms": 250 * (index + 1)}
        for index, word in enumerate(text.split())
    ]


@pytest.fixture
def speak(shared_site, http):
    return lambda **fields: http.post(shared_site.front.speech, json=TIMED | fields)


@pytest.fixture
def caption(shared_site, http):
    url = f"{shared_site.front.url}/dev/captioned_speech"
    return lambda **fields: http.post(url, json={"model": "tone"} | fields)


@pytest.mark.parametrize("fields", [{}, {"response_format": "mp3"}, {"voice": "alloy"}, {"stream": False}])
async def test_asking_for_word_times_gives_a_whole_file_with_the_header(speak, fields):
    text = 'Zoë said "hi" 你'
    response = await speak(input=text, normalize=False, **fields)
    assert int(response.headers["content-length"]) == len(response.content)
    assert response.headers["x-word-timestamps"].isascii()
    assert json.loads(response.headers["x-word-timestamps"]) == timed(text)


async def test_a_raw_stream_refuses_them(speak):
    error = (await speak(input="a", stream_format="audio")).json()["error"]
    assert (error["code"], error["param"]) == ("unsupported", "word_timestamps")


async def test_the_header_gives_way_past_4096_bytes_and_comes_only_by_request(speak):
    spare = 4096 - len((await speak(input="a " * 90)).headers["x-word-timestamps"])
    fits, over = [(await speak(input="a" * more + "a " * 90)).headers for more in (spare, spare + 1)]
    assert (len(fits["x-word-timestamps"]), "x-word-timestamps-omitted" in fits) == (4096, False)
    assert over["x-word-timestamps-omitted"] == "oversize; bytes=4097; limit=4096"
    assert "x-word-timestamps" not in over
    assert "x-word-timestamps" not in (await speak(input="a", word_timestamps=False)).headers


@pytest.mark.parametrize("response_format", ["pcm", "mp3"])
async def test_events_carry_every_word_as_the_audio_comes(speak, response_format):
    got = events((await speak(input="a b c d", stream=True, response_format=response_format)).text)
    kinds = [event["type"].removeprefix("speech.audio.") for event in got]
    assert [word for event in got for word in event.get("timestamps", ())] == timed("a b c d")
    assert "delta" in kinds[kinds.index("timestamps") :]
    assert kinds[-1] == "done"


async def test_each_item_of_a_batch_has_its_own_times(shared_site, http):
    items = [{"input": "a b"}, {"input": "c", "word_timestamps": False}, {"input": "fail"}, {"input": "d"}]
    body = (await http.post(f"{shared_site.front.speech}/batch", json=TIMED | {"items": items})).json()
    assert [result.get("timestamps") for result in body["results"]] == [timed("a b"), None, None, timed("d")]


async def test_the_socket_sends_json_chunks_and_times_each_sentence_from_its_start(stream):
    config = {"stream_audio": True, "response_format": "pcm", "split_granularity": "sentence"}
    await stream.send("session.config", **TIMED, **config)
    await stream.send("input.text", text="One two. Three four. Five fail")
    await stream.send("input.done")
    for index, text in enumerate(["One two.", "Three four."]):
        start, *chunks, last, done = await stream.until("audio.done")
        assert (start["sentence_text"], start["word_timestamps"]) == (text, True)
        assert b"".join(base64.b64decode(chunk["audio_b64"]) for chunk in chunks) == 2 * PCM
        assert [(chunk["chunk_id"], chunk["timestamps"]) for chunk in chunks] == [(0, None), (1, None)]
        assert [(chunk["chunk_start_ms"], chunk["chunk_end_ms"]) for chunk in chunks] == [
            (0, 250),
            (250, 500),
        ]
        assert last == {
            "type": "audio.chunk",
            "utterance_index": 0,
            "sentence_index": index,
            "chunk_id": 2,
            "chunk_start_ms": 0,
            "chunk_end_ms": 500,
            "sample_rate": 16_000,
            "audio_b64": "",
            "timestamps": timed(text),
        }
        assert done["total_bytes"] == 2 * len(PCM)
    *_, last, error, done = await stream.until("audio.done")
    assert (last["audio_b64"], last["timestamps"], error["action"], done["error"]) == (
        "",
        None,
        "discard",
        True,
    )


@pytest.mark.parametrize("config", [{"response_format": "pcm"}, {"stream_audio": True}])
async def test_a_socket_that_could_not_send_the_times_refuses_them(stream, config):
    await stream.send("session.config", **TIMED, **config)
    (error,) = await stream.until("error")
    assert error["message"].startswith("word_timestamps: Also set `stream_audio`")


async def test_the_realtime_socket_refuses_them(shared_site):
    async with websockets.connect(f"ws://127.0.0.1:{shared_site.front.port}/v1/realtime") as socket:
        await SocketClient(socket).send("session.update", session={"word_timestamps": True})
        assert "word_timestamps" in (await SocketClient(socket).until("error"))[-1]["error"]["message"]


async def test_captions_stream_by_default_and_join_into_the_whole_reply(caption):
    whole = (await caption(input="a b c", stream=False)).json()
    assert whole["audio_format"] == "audio/mpeg"
    assert whole["timestamps"] == [
        {"word": word, "start_time": index / 4, "end_time": (index + 1) / 4}
        for index, word in enumerate("abc")
    ]
    response = await caption(input="a b c")
    lines = [json.loads(line) for line in response.text.splitlines()]
    assert (response.headers["content-type"], len(lines) > 2) == ("application/json", True)
    assert b"".join(base64.b64decode(line["audio"]) for line in lines) == base64.b64decode(whole["audio"])
    assert [word for line in lines for word in line["timestamps"]] == whole["timestamps"]


async def test_captions_in_pcm_are_at_24_khz_and_keep_their_last_word(caption):
    lines = [
        json.loads(line) for line in (await caption(input="a b", response_format="pcm")).text.splitlines()
    ]
    assert sum(len(base64.b64decode(line["audio"])) for line in lines) == 24_000
    assert [word["word"] for line in lines for word in line["timestamps"]] == ["a", "b"]


async def test_with_voice_tags_each_caption_has_its_voice(caption):
    body = (await caption(input="a [voice:nova] b", allow_voice_tags=True, stream=False)).json()
    assert [(word["word"], word["voice"].lower(), word["start_time"]) for word in body["timestamps"]] == [
        ("a", "plain", 0),
        ("b", "nova", 0.25),
    ]


async def test_captions_take_their_own_fields(caption):
    async def seconds(**fields):
        body = (await caption(input="# a", stream=False, response_format="wav", **fields)).json()
        return len(read_wav(base64.b64decode(body["audio"]))[0]) / 16_000

    assert await seconds(normalization_options={"normalize": False}) > await seconds(lang_code="b")
    assert (await caption(input="a", stream=False, return_timestamps=False)).json()["timestamps"] == []
    for fields, says in (
        ({"lang_code": "f"}, "speaks en"),
        ({"return_download_link": True}, "keeps no files"),
    ):
        response = await caption(input="a", **fields)
        assert (response.status_code, says in response.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize("text", ["a b fail", "a runaway"])
async def test_captions_that_fail_midway_cut_the_connection(caption, text):
    with pytest.raises(httpx.RemoteProtocolError):
        await caption(input=text, response_format="wav")


@pytest.mark.parametrize(("suffix", "mark"), [("srt", ","), ("VTT", ".")])
def test_says_subtitles_run_on_across_the_passages_of_a_long_file(shared_site, tmp_path, suffix, mark):
    words = ("Antidisestablishmentarianism is a word. " * 80).split()
    (tmp_path / "book.txt").write_text(" ".join(words))
    flags = ["--file", "book.txt", "--model", "tone", "--subtitles", f"book.{suffix}"]
    result = fork_omnibus("say", *flags, "--nats", shared_site.nats, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    cues = re.findall(r"--> (\S+)\n(.*?)\n\n", (tmp_path / f"book.{suffix}").read_text(), re.S)
    assert [word for _, text in cues for word in text.split()] == words
    assert [end for end, _ in cues] == sorted({end for end, _ in cues})
    assert cues[-1][0] == f"00:01:20{mark}000"
    assert len(read_wav((tmp_path / "speech.wav").read_bytes())[0]) == 80 * 16_000
