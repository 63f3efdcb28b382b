"""What OpenAI's clients and Open WebUI ask beside speech and chat, and what the log says of a refusal."""

import json
import re
from functools import partial

import openai
import pytest
import websockets

from tests.support.processes import Site, in_parallel, sync_http, wait_until
from tests.support.responses import SocketClient

KEY = {"Authorization": "Bearer key"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
STACK = """
[models.tone]
[models."Org/Parrot-1.0"]
[models.down]
[pipelines.talker]
thinker = "Org/Parrot-1.0"
tts = "tone"
modalities = ["text", "audio"]
[defaults]
chat = "Org/Parrot-1.0"
speech = "tone"
[aliases.models]
nickname = "talker"
lost = "down"
"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("clients")) as site:
        (stack := site.folder / "stack.toml").write_text(STACK)
        gateway, *_ = in_parallel(
            partial(site.gateway, "--stack", stack, "--api-key", "key", "--max-requests-per-key", 2),
            partial(site.stand_in, "tone"),
            partial(site.stand_in, "parrot", "--name", "Org/Parrot-1.0"),
            partial(site.stand_in, "echo", "--name", "/models/echo"),
            partial(site.worker, "talker", "--stack", stack),
            partial(site.worker, "voices"),
        )
        gateway.ws = gateway.url.replace("http", "ws")
        yield gateway


@pytest.fixture(scope="module")
def sdk(gateway):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="key", max_retries=0)


def ask(gateway, path, body=None, **options):
    method = "POST" if body or options else "GET"
    return sync_http.request(method, gateway.url + path, json=body, headers=KEY, **options)


def log_line(gateway, response):
    """Return a request's line, without its time and its id."""
    pattern = rf"^Request (.*) seconds=\S+(.*) request_id={response.headers['x-request-id']}$"
    return "".join(wait_until(lambda: re.search(pattern, gateway.output, re.M)).groups())


@pytest.mark.parametrize(
    ("name", "served"),
    [
        ("Org/Parrot-1.0", "Org/Parrot-1.0"),
        ("org/parrot-1.0", "Org/Parrot-1.0"),
        ("/models/echo", "/models/echo"),
        ("nickname", "talker"),
        ("gpt-4o-mini-tts", "tone"),
        ("gpt-4o", "Org/Parrot-1.0"),
    ],
)
def test_a_model_is_found_by_any_name_that_it_answers_to(gateway, sdk, name, served):
    (listed,) = [model for model in sdk.models.list() if model.id == served]
    expected = listed.to_dict() | {"id": name, "root": served}
    assert sdk.models.retrieve(name).to_dict() == ask(gateway, f"/v1/models/{name}").json() == expected


@pytest.mark.parametrize(
    ("name", "status", "says"),
    [
        ("Org/Other", 404, "Choose from: /models/echo, Org/Parrot-1.0, talker, tone."),
        ("gpt-4o-transcribe", 404, "No transcription model"),
        ("chatgpt-image-latest", 404, "No image model"),
        ("down", 503, "the model 'down'"),
        ("lost", 503, "the model 'down'"),
        ("x" * 257, 400, "1 to 256 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_model_that_is_not_there_is_explained(sdk, name, status, says):
    with pytest.raises(openai.APIStatusError, match=says) as caught:
        sdk.models.retrieve(name)
    assert (caught.value.status_code, caught.value.param) == (status, "model")


def test_the_names_of_openais_chat_models_mean_the_default(sdk):
    for name in ("o1", "o3", "o3-pro", "o4-mini", "o4-mini-2025-04-16", "chatgpt-4o-latest"):
        assert sdk.chat.completions.create(model=name, **CHAT).model == "Org/Parrot-1.0"
    with pytest.raises(openai.NotFoundError):
        sdk.chat.completions.create(model="olmo-2", **CHAT)


@pytest.mark.parametrize("turn", [{"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No."}])
def test_an_earlier_refusal_reaches_the_model_as_text(sdk, turn):
    reply = sdk.chat.completions.create(model="o3", messages=[{"role": "assistant", "content": None} | turn])
    assert reply.choices[0].message.content == "No."


@pytest.mark.parametrize(
    ("base", "right"), [("", "/v1"), ("/v1/v1", "/v1"), ("/open-webui", "/open-webui/v1")]
)
async def test_a_wrong_base_url_is_told_the_right_path(gateway, base, right):
    sdk = openai.OpenAI(base_url=gateway.url + base, api_key="wrong too")
    with pytest.raises(openai.NotFoundError, match=f"Use '{right}/chat/completions'") as caught:
        sdk.chat.completions.create(model="o3", **CHAT)
    assert log_line(gateway, caught.value.response).startswith(f"route={base}/chat/completions status=404")
    with pytest.raises(websockets.InvalidStatus) as refused:
        await websockets.connect(f"{gateway.ws}{base}/realtime?model=gpt-realtime")
    assert refused.value.response.status_code == 404
    assert f"Use '{right}/realtime'" in json.loads(refused.value.response.body)["error"]["message"]


def test_only_a_path_that_exists_is_suggested(gateway):
    assert "Use '/v1/models/a/b'" in (refused := ask(gateway, "/models/a/b")).text
    assert log_line(gateway, refused).startswith("route=/models/{model} status=404")
    assert "/v1" not in ask(gateway, "/embeddings").text


def test_open_webui_gets_voices_as_objects_and_only_chat_models(gateway):
    def names(path):
        return sorted(model["id"] for model in ask(gateway, path).json()["data"])

    voices = ["default", "nova", "plain"]
    assert ask(gateway, "/open-webui/v1/audio/voices").json() == {
        "voices": [{"id": name, "name": name} for name in voices]
    }
    assert ask(gateway, "/open-webui/v1/audio/models").json() == {"models": [{"id": "tone"}]}
    assert names("/open-webui/v1/models") == ["Org/Parrot-1.0", "talker"]
    assert ask(gateway, "/v1/audio/voices").json()["voices"] == voices
    assert names("/v1/models") == ["/models/echo", "Org/Parrot-1.0", "talker", "tone"]


def test_open_webui_gets_only_text_from_a_pipeline_that_speaks_by_default(gateway):
    def streamed(base):
        sdk = openai.OpenAI(base_url=gateway.url + base, api_key="key")
        chunks = sdk.chat.completions.create(model="talker", stream=True, **CHAT)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    assert streamed("/open-webui/v1") == "Hi"
    assert streamed("/v1").startswith("HiUklGR")


async def test_open_webuis_routes_share_the_keys_and_their_limit(gateway):
    base = f"{gateway.url}/open-webui/v1"
    speak = partial(ask, gateway, "/open-webui/v1/audio/speech", {"model": "tts-1", "input": "a"})
    for path in ("models", "audio/models", "audio/voices"):
        assert sync_http.get(f"{base}/{path}").status_code == 401
    for path in ("chat/completions", "audio/speech", "audio/transcriptions", "images/generations"):
        assert sync_http.post(f"{base}/{path}").status_code == 401
    assert speak().headers["content-type"] == "audio/mpeg"
    async with (
        websockets.connect(f"{gateway.ws}/v1/realtime", additional_headers=KEY),
        websockets.connect(f"{gateway.ws}/open-webui/v1/realtime", additional_headers=KEY),
    ):
        assert log_line(gateway, speak()) == "route=/open-webui/v1/audio/speech status=429 code=overloaded"
    wait_until(lambda: "under_way 1.0" in ask(gateway, "/metrics").text)


@pytest.mark.parametrize(
    ("path", "body", "logged"),
    [
        ("audio/speech", {"input": "a"}, "200"),
        (
            "audio/speech",
            {"model": "tts-1", "input": "a", "speed": 9},
            "400 code=invalid_request param=speed model=tts-1",
        ),
        ("audio/speech", {"input": "a", "voice": "nobody"}, "400 code=unknown_voice param=voice model=tone"),
        (
            "audio/speech",
            {"input": "a", "model": "tonne"},
            "404 code=model_not_found param=model model=tonne",
        ),
        ("audio/speech", {"input": "a", "model": ["a"]}, "400 code=invalid_request param=model"),
        (
            "audio/speech/batch",
            {"items": [{"input": "a"}, {"input": "fail"}]},
            "200 code=internal model=tone",
        ),
        ("chat/completions", CHAT | {"model": "lost"}, "503 code=no_worker param=model model=down"),
    ],
)
def test_a_refusal_is_logged_with_its_code_field_and_model(gateway, path, body, logged):
    assert log_line(gateway, ask(gateway, f"/v1/{path}", body)) == f"route=/v1/{path} status={logged}"


def test_so_is_a_form_a_polled_route_and_a_stream_that_fails_late(gateway):
    form = ask(gateway, "/v1/audio/transcriptions", data={"model": "whisper-1"})
    assert log_line(gateway, form).endswith("400 code=invalid_request param=file model=whisper-1")
    assert log_line(gateway, sync_http.get(f"{gateway.url}/metrics")).endswith("401 code=invalid_api_key")
    body = {"input": "a slow fail", "stream_format": "audio"}
    with sync_http.stream("POST", gateway.speech, json=body, headers=KEY) as stream:
        assert log_line(gateway, stream).endswith("200 code=internal model=tone")


async def test_a_sockets_line_has_its_first_error(gateway):
    async with websockets.connect(f"{gateway.ws}/v1/audio/speech/stream", additional_headers=KEY) as socket:
        await SocketClient(socket).send("session.config", model="tone", speed=9)
        await SocketClient(socket).until("error")
    assert log_line(gateway, socket.response).endswith("101 code=invalid_request param=speed model=tone")
    async with websockets.connect(f"{gateway.ws}/v1/realtime?model=tone", additional_headers=KEY) as socket:
        for update in ({"model": "tonne"}, {"audio": 1}):
            await SocketClient(socket).send("session.update", session=update)
            await SocketClient(socket).until("error")
    assert re.search(
        r"101 code=model_not_found param=\S*model model=tonne$", log_line(gateway, socket.response)
    )


def test_a_callers_text_cannot_pass_for_another_field_or_line(gateway):
    for name, logged in (
        ("a status=200", "'a status=200'"),
        ("a\nRequest\x1b[2J\u202e\u2028", r"'a\nRequest\x1b[2J\u202e\u2028'"),
        ("x" * 5000, f"'{'x' * 80}...'"),
    ):
        refused = ask(gateway, "/v1/audio/speech", {"input": "a", "model": name})
        assert log_line(gateway, refused).endswith(f" param=model model={logged}")
