"""Media that a request names by URL or by path."""

import base64

import pytest

from tests.support.file_server import SAMPLE, file_server
from tests.support.processes import Site, sync_http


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


def clone_voice(stack, uri):
    return sync_http.post(stack.front.speech, json={"model": "mimic", "input": "a", "ref_audio": uri})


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
        ("http://[", 400, "ref_audio"),
        ("file://{folder}/media/../nats.conf", 400, "--allowed-local-media-path"),
        ("file://{folder}/media/link", 400, "--allowed-local-media-path"),
        ("file://{folder}/media/%00", 400, "--allowed-local-media-path"),
        ("{folder}/media/a b.wav", 400, "inline"),
    ],
)
def test_any_other_url_is_refused(stack, servers, uri, status, words):
    reply = clone_voice(
        stack, uri.format(allowed=servers[0].place, other=servers[1].place, folder=stack.folder)
    )
    error = reply.json()["error"]
    assert reply.status_code == status
    assert error["param"] == "ref_audio"
    assert words in error["message"]
