"""Client secrets: what they open, on which gateways, and for how long."""

import base64
import json
import random
import time
from contextlib import asynccontextmanager

import msgpack
import openai
import pytest
import websockets
from openai.types.realtime import ClientSecretCreateResponse

import nats
from omnibus_gateway.client_secrets import ClientSecrets
from tests.support.processes import Site, in_parallel, sync_http

ROUTE = "/v1/realtime/client_secrets"
PAGE = "https://app.example"
SESSION = {"type": "realtime", "instructions": "Sei höflich.", "audio": {"output": {"voice": "plain"}}}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("secrets")) as site:
        _, site.front, site.other, site.keyless = in_parallel(
            lambda: site.stand_in("everything"),
            lambda: site.gateway(
                "--api-key", "ann-key,bob-key,ek_key", "--allowed-origins", PAGE, "--log-level", "debug"
            ),
            lambda: site.gateway("--api-key", "cat-key,ann-key", "--max-requests-per-key", 1),
            site.gateway,
        )
        yield site


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def ask(gateway, key="ann-key", **body):
    return sync_http.post(gateway.url + ROUTE, content=json.dumps(body), headers=bearer(key))


def mint(gateway, key="ann-key", **body):
    return ask(gateway, key, **body).raise_for_status().json()["value"]


@asynccontextmanager
async def opened(gateway, secret, path="/v1/realtime", **settings):
    """Connect as a browser does, and yield the socket with its opening settings."""
    protocols = ["realtime", f"openai-insecure-api-key.{secret}"]
    url = f"ws://127.0.0.1:{gateway.port}{path}"
    async with websockets.connect(url, subprotocols=protocols, **settings) as socket:
        socket.session = json.loads(await socket.recv())["session"]
        yield socket


async def refusal(gateway, secret, **settings):
    with pytest.raises(websockets.InvalidStatus) as refused:
        async with opened(gateway, secret, **settings):
            pass
    response = refused.value.response
    return response.status_code, json.loads(response.body)["error"]["message"]


@pytest.mark.parametrize(
    ("session", "model"), [(SESSION, "gpt-realtime"), ({"type": "transcription"}, "whisper-1")]
)
async def test_the_sdk_makes_a_secret_and_opens_a_session_with_its_settings(stack, session, model):
    async with openai.AsyncOpenAI(base_url=f"{stack.front.url}/v1", api_key="ann-key") as sdk:
        before = int(time.time())
        reply = await sdk.realtime.client_secrets.with_raw_response.create(
            expires_after={"anchor": "created_at", "seconds": 600}, session=session
        )
        secret = ClientSecretCreateResponse.model_validate_json(reply.content)
        assert before + 600 <= secret.expires_at <= time.time() + 600
        assert reply.headers["cache-control"] == "no-store"
        async with sdk.with_options(api_key=secret.value).realtime.connect(model=model) as socket:
            created = json.loads(await socket.recv_bytes())["session"]
    for settings in (created, secret.session.to_dict()):
        assert (settings["type"], settings.get("instructions")) == (
            session["type"],
            session.get("instructions"),
        )
    assert secret.value not in stack.front.output
    assert secret.value.rpartition(".")[2] not in stack.front.output


async def test_a_secret_opens_nothing_else(stack):
    url, secret = stack.front.url, mint(stack.front)
    for path, methods in sync_http.get(f"{url}/docs/openapi.json").json()["paths"].items():
        for method in methods if path != "/health" else ():
            assert sync_http.request(method, url + path, headers=bearer(secret)).status_code == 401, path
    assert "opens only" in ask(stack.front, secret).json()["error"]["message"]
    assert (await refusal(stack.front, secret, path="/v1/audio/speech/stream"))[0] == 401


async def test_a_secret_works_wherever_its_key_does_and_counts_toward_that_keys_limit(stack):
    async with opened(stack.other, secret := mint(stack.front, session=SESSION)) as socket:
        assert socket.session["instructions"] == SESSION["instructions"]
        assert socket.subprotocol == "realtime"
        assert (await refusal(stack.other, mint(stack.other)))[0] == 429
        assert sync_http.get(f"{stack.other.url}/v1/models", headers=bearer("ann-key")).status_code == 429
    assert (await refusal(stack.other, mint(stack.front, "bob-key")))[0] == 401
    assert (await refusal(stack.front, mint(stack.keyless)))[0] == 401
    assert (await refusal(stack.front, secret, origin="https://other.example"))[0] == 403
    async with opened(stack.front, secret, origin=PAGE), opened(stack.front, "ek_key"):
        pass


async def test_workers_see_a_secrets_holder_as_the_caller_that_its_key_is(stack):
    text = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]}
    async with await nats.connect(stack.nats) as observer:
        requests = await observer.subscribe("omnibus.run.tts.everything")
        await observer.flush()
        for key in (mint(stack.front), "ann-key", "bob-key"):
            async with opened(stack.front, key) as socket:
                response = {"conversation": "none", "input": [text]}
                await socket.send(json.dumps({"type": "response.create", "response": response}))
                while json.loads(await socket.recv())["type"] != "response.done":
                    pass
        by_secret, ann, bob = [
            msgpack.unpackb((await requests.next_msg(30)).data)["caller"] for _ in range(3)
        ]
    assert by_secret == ann != bob


async def test_an_expired_or_altered_secret_is_refused(stack):
    expired = ClientSecrets(["ann-key"]).create("ann-key", {}, int(time.time()) - 1)
    assert await refusal(stack.front, expired) == (401, "This client secret has expired. Ask for a new one.")
    good, other = (
        mint(stack.front, key, session={"instructions": key}).split(".") for key in ("ann-key", "bob-key")
    )
    other[1] = str(int(good[1]) + 9999)
    for index in range(len(good)):
        altered = ".".join([*good[:index], other[index], *good[index + 1 :]])
        assert (await refusal(stack.front, altered))[0] == 401
    assert (await refusal(stack.front, "ek_"))[0] == 401


async def test_a_gateway_without_keys_gives_secrets_that_carry_their_settings(stack):
    async with opened(stack.keyless, mint(stack.keyless, "unused", session=SESSION)) as socket:
        assert socket.session["instructions"] == SESSION["instructions"]
    assert (await refusal(stack.keyless, mint(stack.front, session=SESSION)))[0] == 401


async def test_the_largest_secret_fits_in_a_handshake(stack):
    noise = base64.b85encode(random.Random(1).randbytes(8000)).decode()
    lengths = range(5000, 10_000, 20)
    too_long = next(n for n in lengths if ask(stack.front, session={"instructions": noise[:n]}).is_error)
    assert too_long > 5000
    assert "7,800 characters" in ask(stack.front, session={"instructions": noise[:too_long]}).text
    largest = mint(stack.front, session={"instructions": noise[: too_long - 20]})
    async with opened(stack.front, largest) as socket:
        assert socket.session["instructions"] == noise[: too_long - 20]


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"expires_after": {"seconds": 9}}, 400, "expires_after"),
        ({"expires_after": {"seconds": 7201}}, 400, "expires_after"),
        ({"session": []}, 400, "session"),
        ({"session": {"audio": {"output": {"speed": 9}}}}, 400, "audio.output.speed"),
        ({"session": {"temperature": 1}}, 400, "temperature"),
        ({"session": {"tracing": "\ud800"}}, 400, "session"),
        ({"session": {"instructions": "a" * 70_000}}, 413, None),
    ],
)
def test_a_bad_request_names_its_field(stack, body, status, param):
    reply = ask(stack.front, **body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
