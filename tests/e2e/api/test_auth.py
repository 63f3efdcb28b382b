"""Keys, their limit, CORS, and media by URL."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack

import httpx
import openai
import pytest
import websockets

from tests.support.file_server import SAMPLE, file_server
from tests.support.processes import Site, wait_until

ANN, BOB = ({"Authorization": f"Bearer {key}"} for key in ("ann-key", "bob-key"))
PAGE = "https://app.example"


@pytest.fixture(scope="module")
def servers():
    """The operator allows the first server, and no request may reach the second."""
    with file_server() as allowed, file_server() as other:
        yield allowed, other
    assert other.asked == []


@pytest.fixture(scope="module")
def stack(tmp_path_factory, servers):
    with Site(tmp_path_factory.mktemp("access")) as site:
        (site.folder / "media").mkdir()
        (site.folder / "media" / "a b.wav").write_bytes(SAMPLE)
        (site.folder / "media" / "link").symlink_to(site.folder / "nats.conf")
        site.stand_in("tone")
        site.stand_in("mimic")
        site.stand_in("parrot")
        site.front = site.gateway(
            *("--api-key", "ann-key", "--api-key", "bob-key,spare", "--max-requests-per-key", 2),
            *("--allowed-origins", PAGE, "--allowed-media-domains", servers[0].place),
            *("--allowed-local-media-path", site.folder / "media"),
        )
        yield site


def test_every_route_needs_a_key_but_health_and_the_pages(stack):
    url = stack.front.url
    with httpx.Client() as http:
        paths = http.get(f"{url}/docs/openapi.json").json()["paths"]
        statuses = {
            path: http.request(method, url + path, headers={"Authorization": "Bearer ann-ke"}).status_code
            for path, methods in paths.items()
            for method in methods
        }
        assert len(statuses) > 12
        assert {path: status for path, status in statuses.items() if status != 401} == {"/health": 200}
        assert [http.get(url + path).status_code for path in ("/", "/page/main.js", "/docs")] == [200] * 3
        assert http.get(f"{url}/docs/%2e%2e/v1/models").status_code in (401, 404)
        for header in (
            b"",
            b"Bearer",
            b"ann-key",
            b"Basic ann-key",
            b"Bearer ann-key,bob-key",
            b"Bearer \xff",
        ):
            refused = http.get(f"{url}/v1/models", headers={"Authorization": header})
            assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
    with pytest.raises(openai.AuthenticationError, match="Send a valid key"):
        openai.OpenAI(base_url=f"{url}/v1", api_key="nope").models.list()
    assert len(openai.OpenAI(base_url=f"{url}/v1", api_key="spare").models.list().data) == 3


@pytest.mark.parametrize("path", ["/v1/realtime", "/v1/audio/speech/stream"])
async def test_a_socket_needs_a_key_too(stack, path):
    url = stack.front.url.replace("http", "ws") + path
    with pytest.raises(websockets.InvalidStatus) as refused:
        await websockets.connect(url, subprotocols=["realtime", "openai-insecure-api-key.nope"])
    assert json.loads(refused.value.response.body)["error"]["code"] == "invalid_api_key"
    for key in (
        {"additional_headers": ANN},
        {"subprotocols": ["realtime", "openai-insecure-api-key.bob-key"]},
    ):
        async with websockets.connect(url, **key) as socket:
            assert socket.response.headers["x-request-id"]


async def test_a_key_at_its_limit_is_refused_alone_until_a_request_ends(stack, http):
    short = {"model": "tone", "input": "a"}
    async with AsyncExitStack() as under_way:
        long = short | {"input": "slow " * 500, "stream_format": "audio"}
        stream = await under_way.enter_async_context(
            http.stream("POST", stack.front.speech, json=long, headers=ANN)
        )
        socket = websockets.connect(f"ws://127.0.0.1:{stack.front.port}/v1/realtime", additional_headers=ANN)
        await under_way.enter_async_context(socket)
        refused = await http.post(stack.front.speech, json=short, headers=ANN)
        assert (stream.status_code, refused.status_code, refused.headers["retry-after"]) == (200, 429, "1")
        assert (await http.post(stack.front.speech, json=short, headers=BOB)).status_code == 200
        assert (await http.get(f"{stack.front.url}/metrics", headers=ANN)).status_code == 200
    wait_until(lambda: "under_way 1.0" in httpx.get(f"{stack.front.url}/metrics", headers=ANN).text)
    for body in ({}, {}, {"model": "tone", "input": "fail"}):  # nor does a failure keep its place
        assert (await http.post(stack.front.speech, json=body, headers=ANN)).status_code in (400, 500)
    both = await asyncio.gather(*(http.post(stack.front.speech, json=short, headers=ANN) for _ in range(2)))
    assert [response.status_code for response in both] == [200, 200]


def test_only_a_listed_origin_may_read_replies_and_refusals(stack):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = httpx.options(stack.front.speech, headers={"Origin": PAGE} | asking)
    assert "authorization" in preflight.headers["access-control-allow-headers"].lower()
    for key, status in ((ANN, 200), ({}, 401)):
        reply = httpx.post(
            stack.front.speech, json={"model": "tone", "input": "a"}, headers={"Origin": PAGE} | key
        )
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, PAGE)
        assert "X-Sample-Rate" in reply.headers["access-control-expose-headers"]
    stranger = httpx.get(f"{stack.front.url}/health", headers={"Origin": f"{PAGE}.org"})
    assert "access-control-allow-origin" not in stranger.headers


def cloned(stack, uri):
    return httpx.post(
        stack.front.speech, json={"model": "mimic", "input": "a", "ref_audio": uri}, headers=BOB
    )


def test_an_allowed_url_is_the_file_itself_in_speech_and_in_a_chat(stack, servers):
    inline = f"data:audio/wav;base64,{base64.b64encode(SAMPLE).decode()}"
    home, expected = f"http://{servers[0].place}", cloned(stack, inline).raise_for_status().content
    for uri in (f"{home}/a", f"{home}/to/{home}/a", (stack.folder / "media" / "a b.wav").as_uri()):
        assert cloned(stack, uri).content == expected
        parts = [{"type": kind, kind: {"url": uri}} for kind in ("audio_url", "image_url")]
        chat = {"model": "parrot", "messages": [{"role": "user", "content": parts}]}
        answer = httpx.post(f"{stack.front.url}/v1/chat/completions", json=chat, headers=BOB).json()
        assert answer["choices"][0]["message"]["content"] == 2 * SAMPLE.decode()

    servers[0].asked.clear()
    batch = {"model": "mimic", "ref_audio": f"{home}/a", "items": [{"input": "a"}] * 3}
    results = httpx.post(f"{stack.front.speech}/batch", json=batch, headers=BOB).json()["results"]
    assert ([base64.b64decode(each["audio_data"]) for each in results], servers[0].asked) == (
        [expected] * 3,
        ["/a"],
    )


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
def test_any_other_is_refused(stack, servers, uri, status, words):
    reply = cloned(stack, uri.format(allowed=servers[0].place, other=servers[1].place, folder=stack.folder))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], words in error["message"]) == (status, "ref_audio", True)
