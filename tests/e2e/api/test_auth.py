"""Keys, their limit, CORS, and media by URL."""

import asyncio
import base64
import gzip
import json
import threading
import time
from contextlib import AsyncExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest
import websockets

from omnibus import OmnibusError
from omnibus.errors import SetupError
from omnibus_gateway.dispatch import media
from omnibus_gateway.policy import Policy
from tests.support.processes import Site, wait_until

ANN, BOB = ({"Authorization": f"Bearer {key}"} for key in ("ann-key", "bob-key"))
PAGE = "https://app.example"
SAMPLE = b"stands for a recording"


class _Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, *rest = self.path.split("/", 2)
        status = {"to": 302, "loop": 302, "missing": 404}.get(kind, 200)
        self.send_response(status)
        if status == 302:
            self.send_header("Location", rest[0] if rest else "/loop")
        if kind == "packed":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(gzip.compress(bytes(20_000_000)) if kind == "packed" else SAMPLE)
            while kind in ("endless", "slow", "to"):
                self.wfile.write(bytes(1 if kind == "slow" else 65_536))
                time.sleep(0.05 * (kind == "slow"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def servers():
    """One that the operator allows, and one that no request may reach."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _Files) as allowed,
        ThreadingHTTPServer(("127.0.0.1", 0), _Files) as other,
    ):
        for server in (allowed, other):
            server.asked, server.place = [], f"127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, daemon=True).start()
        yield allowed, other
        allowed.shutdown()
        other.shutdown()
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


async def test_a_download_is_bounded_in_time_and_is_not_unpacked(servers, monkeypatch):
    fetcher, home = (
        media.MediaFetcher(Policy(media_domains=(servers[0].place,))),
        f"http://{servers[0].place}",
    )
    (packed,) = (await fetcher.fetch([f"{home}/packed"], "f", 2**20)).values()
    assert len(packed) < 100_000
    with pytest.raises(OmnibusError, match="may have"):  # a file counts each time that it is named
        await fetcher.fetch([f"{home}/packed"] * 60, "f", 2**20)
    with pytest.raises(OmnibusError, match="allowed-media-domains"):
        await media.MediaFetcher(Policy()).fetch([f"{home}/a"], "f", 100)
    monkeypatch.setattr(media, "FETCH_SECONDS", 0.3)
    with pytest.raises(OmnibusError, match="did not come within"):
        await fetcher.fetch([f"{home}/slow"], "f", 2**20)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://cdn.example/a", True),
        ("http://CDN.example:80/a", True),
        ("https://a.b.files.example/a", True),
        ("https://tls.example/a", True),
        ("http://tls.example/a", False),
        ("https://cdn.example:8443/a", False),
        ("https://cdn.example.org/a", False),
        ("https://myfiles.example/a", False),
        ("https://files.example/a", False),
    ],
)
def test_a_domain_allows_its_name_and_port_alone(url, allowed):
    fetcher = media.MediaFetcher(Policy(media_domains=("cdn.example", "*.files.example", "tls.example:443")))
    assert fetcher.allows(media.httpx2.URL(url)) == allowed


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"keys": ("",)}, "--api-key"),
        ({"requests_per_key": 2}, "--api-key"),
        ({"origins": ("app.example",)}, "--allowed-origins"),
        ({"media_domains": ("https://cdn.example",)}, "--allowed-media-domains"),
    ],
)
def test_a_setting_that_would_not_guard_is_refused(settings, flag):
    with pytest.raises(SetupError, match=flag):
        Policy(**settings)
