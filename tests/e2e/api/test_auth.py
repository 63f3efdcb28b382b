"""API keys, their limit on concurrent requests, and CORS."""

import asyncio
import json
from contextlib import AsyncExitStack

import httpx
import openai
import pytest
import websockets

from tests.support.processes import Site, sync_http, wait_until

ANN, BOB = ({"Authorization": f"Bearer {key}"} for key in ("ann-key", "bob-key"))
PAGE = "https://app.example"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("auth")) as site:
        site.stand_in("tone")
        site.front = site.gateway(
            *("--api-key", "ann-key", "--api-key", "bob-key,spare", "--max-requests-per-key", 2),
            *("--allowed-origins", PAGE),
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
    assert [model.id for model in openai.OpenAI(base_url=f"{url}/v1", api_key="spare").models.list()] == [
        "tone"
    ]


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
    wait_until(lambda: "under_way 1.0" in sync_http.get(f"{stack.front.url}/metrics", headers=ANN).text)
    for body in ({}, {}, {"model": "tone", "input": "fail"}):  # A failed request frees its place too.
        assert (await http.post(stack.front.speech, json=body, headers=ANN)).status_code in (400, 500)
    both = await asyncio.gather(*(http.post(stack.front.speech, json=short, headers=ANN) for _ in range(2)))
    assert [response.status_code for response in both] == [200, 200]


def test_only_a_listed_origin_may_read_replies_and_refusals(stack):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = sync_http.options(stack.front.speech, headers={"Origin": PAGE} | asking)
    assert "authorization" in preflight.headers["access-control-allow-headers"].lower()
    for key, status in ((ANN, 200), ({}, 401)):
        reply = sync_http.post(
            stack.front.speech, json={"model": "tone", "input": "a"}, headers={"Origin": PAGE} | key
        )
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, PAGE)
        exposed = reply.headers["access-control-expose-headers"].split(", ")
        assert {"X-Sample-Rate", "X-Word-Timestamps", "X-Word-Timestamps-Omitted"} <= set(exposed)
    stranger = sync_http.get(f"{stack.front.url}/health", headers={"Origin": f"{PAGE}.org"})
    assert "access-control-allow-origin" not in stranger.headers
