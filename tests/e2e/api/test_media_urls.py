"""Media that a request names by URL or by path."""

import base64

import pytest

from omnibus import Audio, Client
from omnibus.protocol.requests.speech import SECOND_RECORDINGS
from tests.support.file_server import SAMPLE, file_server
from tests.support.processes import Site, sync_http
from tests.support.responses import speech_socket


@pytest.fixture(scope="module")
def servers():
    """The operator allows the first server, and no request may reach the second."""
    with file_server() as allowed, file_server() as other:
        yield allowed, other
    assert other.asked == []


@pytest.fixture(scope="module")
def stack(tmp_path_factory, servers):
    with Site(tmp_path_factory.mktemp("media")) as site:
        (folder := site.folder / "media").mkdir()
        (folder / "a b.wav").write_bytes(SAMPLE)
        (folder / "link").symlink_to(site.folder / "nats.conf")
        site.stand_in("mimic")
        site.stand_in("parrot")
        site.front = site.gateway(
            "--allowed-media-domains", servers[0].place, "--allowed-local-media-path", folder
        )
        yield site


def mimic(stack, **fields):
    return sync_http.post(stack.front.speech, json={"model": "mimic", "input": "a", **fields})


def clone_voice(stack, uri, field="ref_audio"):
    return mimic(stack, **{field: uri})


def test_an_allowed_url_acts_as_the_inline_file_in_speech_and_in_a_chat(stack, servers):
    inline = f"data:audio/wav;base64,{base64.b64encode(SAMPLE).decode()}"
    home, expected = f"http://{servers[0].place}", clone_voice(stack, inline).raise_for_status().content
    for uri in (f"{home}/a", f"{home}/to/{home}/a", (stack.folder / "media" / "a b.wav").as_uri()):
        assert clone_voice(stack, uri).content == expected
        parts = [{"type": kind, kind: {"url": uri}} for kind in ("audio_url", "image_url")]
        chat = {"model": "parrot", "messages": [{"role": "user", "content": parts}]}
        answer = sync_http.post(f"{stack.front.url}/v1/chat/completions", json=chat).json()
        assert answer["choices"][0]["message"]["content"] == 2 * SAMPLE.decode()

    servers[0].asked.clear()
    batch = {"model": "mimic", "ref_audio": f"{home}/a", "items": [{"input": "a"}] * 3}
    results = sync_http.post(f"{stack.front.speech}/batch", json=batch).json()["results"]
    assert [base64.b64decode(each["audio_data"]) for each in results] == [expected] * 3
    assert servers[0].asked == ["/a"]


async def test_a_second_recording_reaches_the_model_by_every_route(stack, servers):
    url = f"http://{servers[0].place}/a"
    second, emotion = (
        clone_voice(stack, url, field).raise_for_status().content for field in SECOND_RECORDINGS
    )
    assert len({second, emotion, mimic(stack).content}) == 3
    assert mimic(stack, extra_params={"emo_audio": url, "emo_vector": [0.5] * 8}).content == emotion
    assert "not both" in mimic(stack, ref_audio_2=url, emo_audio=url).json()["error"]["message"]

    servers[0].asked.clear()
    batch = {"model": "mimic", "extra_params": {"emo_audio": url}, "items": [{"input": "a"}] * 2}
    results = sync_http.post(f"{stack.front.speech}/batch", json=batch).json()["results"]
    assert [base64.b64decode(each["audio_data"]) for each in results] == [emotion] * 2
    assert servers[0].asked == ["/a"]

    async with Client(stack.nats) as client:
        for fields, file in (
            ({"ref_audio_2": SAMPLE}, second),
            ({"extra_params": {"emo_audio": SAMPLE}}, emotion),
        ):
            async with client.speak("mimic", "a", dtype="int16", **fields) as frames:
                samples = [frame.samples.tobytes() async for frame in frames if isinstance(frame, Audio)]
            assert b"".join(samples) == file[44:]


async def test_a_sound_needs_no_text_over_http_or_a_socket(stack):
    rain = mimic(stack, input="", ambient_sound="Rain.").raise_for_status().content
    assert rain != mimic(stack).content
    async with speech_socket(stack.front.url) as client:
        await client.send("session.config", model="mimic", ambient_sound="Rain.")
        await client.send("input.done")
        assert rain in await client.until("session.done")
        await client.send("input.text", text=" ")
        await client.send("input.done")
        assert rain in await client.until("session.done")


@pytest.mark.parametrize("field", ["ref_audio", *SECOND_RECORDINGS])
@pytest.mark.parametrize(
    ("uri", "status", "words"),
    [
        ("http://{other}/a", 400, "--allowed-media-domains"),
        ("http://{allowed}@{other}/a", 400, "--allowed-media-domains"),
        ("http://{allowed}/to/http://{other}/a", 400, "--allowed-media-domains"),
        ("http://{allowed}/to/file://{folder}/nats.conf", 400, "--allowed-media-domains"),
        ("http://{allowed}/loop", 400, "redirects more than 5"),
        ("http://{allowed}/missing", 400, "answered 404"),
        ("http://{allowed}/endless", 413, "10 MiB"),
        ("http://[", 400, "--allowed-media-domains"),
        ("file://{folder}/media/../nats.conf", 400, "--allowed-local-media-path"),
        ("file://{folder}/media/link", 400, "--allowed-local-media-path"),
        ("file://{folder}/media/%00", 400, "--allowed-local-media-path"),
        ("{folder}/media/a b.wav", 400, "inline"),
    ],
)
def test_any_other_url_is_refused(stack, servers, field, uri, status, words):
    reply = clone_voice(
        stack, uri.format(allowed=servers[0].place, other=servers[1].place, folder=stack.folder), field
    )
    error = reply.json()["error"]
    assert reply.status_code == status
    assert error["param"] == field
    assert words in error["message"]
