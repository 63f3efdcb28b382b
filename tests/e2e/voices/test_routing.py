"""A request that names a voice and no model goes to the model that has the voice."""

import base64
import json

import pytest
import websockets

from omnibus import Client
from tests.support.processes import Site, fork_omnibus, in_parallel, sync_http, wait_until
from tests.support.responses import SocketClient, speech_socket

STACK = """
[models.usual]
[models.other]
[models.mimic]
[aliases.models]
tts-1-hd = "other"
[aliases.voices]
onyx = "Zoë"
"""
TOKENS = [base64.urlsafe_b64encode(name.encode()).rstrip(b"=") for name in ("plain", "zoë", "upload")]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("routing")) as site:
        (site.folder / "stack.toml").write_text(STACK)
        site.front, *_ = in_parallel(
            lambda: site.gateway("--stack", site.folder / "stack.toml"),
            lambda: site.worker("voices"),
            lambda: site.stand_in("tone", "--name", "usual"),
            lambda: site.stand_in("tone", "--name", "other", "--voice", "Zoë", "--voice", "echo"),
            lambda: site.stand_in("mimic"),
        )
        for name in ("Upload", "sage"):
            form = {"name": name, "consent": "yes", "speaker_embedding": "[1, 1, 1, 1]"}
            sync_http.post(f"{site.front.url}/v1/audio/voices", data=form).raise_for_status()
        yield site


@pytest.fixture
async def subjects(stack):
    """Gives a function that returns the subjects of the messages sent since its last call."""
    seen = []

    async def note(message):
        # The voices service also reads the store by itself, but not under these names.
        is_lookup = any(token in message.subject.encode() + message.data for token in TOKENS)
        if is_lookup or not message.subject.startswith("$JS"):
            seen.append("store" if is_lookup else message.subject)

    async def take():
        await client.gather("nobody", 5)  # The broker answers this after the earlier messages.
        taken, seen[:] = list(seen), []
        return taken

    async with Client(stack.nats) as client:
        for pattern in ("omnibus.run.tts.*", "$SRV.>", "$JS.>"):
            await client.broker.subscribe(pattern, note)
        await take()
        yield take


def models(subjects):
    return [subject.removeprefix("omnibus.run.tts.") for subject in subjects if ".run." in subject]


@pytest.mark.parametrize(
    ("fields", "model", "status"),
    [
        ({"voice": "plain"}, "usual", 200),
        ({"voice": "ZOE\u0308"}, "other", 200),
        ({"voice": "zoë", "model": "tts-1"}, "other", 200),
        ({"voice": "plain", "model": "tts-1-hd"}, "other", 200),
        ({"voice": "builtin", "model": "tts-1-hd"}, "mimic", 200),
        ({"voice": "onyx"}, "other", 200),
        ({"voice": "echo"}, "usual", 200),
        ({"voice": "Echo", "voice_aliases": {"ECHO": {"voice": "Zoë", "rate": 2}}}, "other", 200),
        ({"voice": "onyx", "voice_aliases": {"Onyx": "plain"}, "allow_voice_tags": True}, "usual", 200),
        ({"voice": "onyx", "allow_voice_tags": True}, "other", 200),
        ({"input": "a [voice:ONYX] b", "allow_voice_tags": True}, "other", 200),
        ({"input": "a [voice:Zoë] b"}, "usual", 200),
        ({"input": '<speak><voice name="Zoë">a</voice></speak>', "ssml": True}, "other", 200),
        ({"voice": "upload"}, "mimic", 200),
        ({"voice": "sage"}, "mimic", 200),
        ({"voice": "Zoë(2)+plain(1)"}, "other", 400),  # The stand-in has both voices, but does not blend.
        ({"voice": "Zoë+builtin"}, "usual", 400),
        ({"voice": "nobody"}, "usual", 400),
        ({"voice": "Zoë", "model": "usual"}, "usual", 400),
        ({"voice": "Zoë", "speaker_embedding": [1, 1, 1, 1]}, "usual", 400),
    ],
    ids=str,
)
async def test_the_voice_chooses_the_model(stack, subjects, http, fields, model, status):
    response = await http.post(stack.front.speech, json={"input": "a", **fields})
    assert (models(await subjects()), response.status_code) == ([model], status)


async def test_a_models_own_voice_costs_no_discovery_and_no_store_lookup(stack, subjects, http):
    for _ in range(2):
        await subjects()
        for voice in ("plain", "Zoë"):
            await http.post(stack.front.speech, json={"input": "a", "voice": voice})
    assert await subjects() == ["omnibus.run.tts.usual", "omnibus.run.tts.other"]
    await http.post(stack.front.speech, json={"input": "a", "voice": "upload"})
    assert (await subjects())[:2] == ["store", "omnibus.run.tts.mimic"]


async def test_each_item_of_a_batch_is_routed_unless_it_clones(stack, subjects, http):
    items = [{"input": "a", "voice": voice} for voice in ("Zoë", "plain", "upload")]
    assert (await http.post(f"{stack.front.speech}/batch", json={"items": items})).json()["succeeded"] == 3
    assert sorted(models(await subjects())) == ["mimic", "other", "usual"]
    cloning = {"items": items, "ref_audio": f"data:audio/wav;base64,{base64.b64encode(b'RIFF').decode()}"}
    await http.post(f"{stack.front.speech}/batch", json=cloning)
    assert models(await subjects()) == ["usual"] * 3


async def test_the_sockets_and_captions_are_routed(stack, subjects, http):
    async with speech_socket(stack.front.url) as stream:
        await stream.send("session.config", voice="Zoë")
        await stream.send("input.text", text="a")
        await stream.send("input.done")
        await stream.until("session.done")
    async with websockets.connect(
        f"ws://127.0.0.1:{stack.front.port}/v1/realtime?model=gpt-realtime"
    ) as socket:
        text = [{"content": [{"type": "input_text", "text": "a"}]}]
        response = {"input": text, "audio": {"output": {"voice": "Zoë"}}}
        await SocketClient(socket).send("response.create", response=response)
        await SocketClient(socket).until("response.done")
    for voice in ("Zoë", None):
        body = {"model": "kokoro", "input": "a", "voice": voice, "stream": False}
        response = await http.post(f"{stack.front.url}/dev/captioned_speech", json=body)
        assert json.loads(response.content)["timestamps"]
    assert models(await subjects()) == ["other", "other", "other", "usual"]


@pytest.mark.parametrize(
    ("arguments", "model"),
    [
        (["a", "--voice", "zoë"], "other"),
        (["a", "--voice", "upload"], "mimic"),
        (["[voice:Zoë] a", "--voice-tags"], "other"),
    ],
)
def test_say_is_routed(stack, tmp_path, arguments, model):
    result = fork_omnibus("say", *arguments, "--nats", stack.nats, cwd=tmp_path)
    assert f"spoken by {model}" in result.stderr


def test_a_model_that_joins_takes_its_voices_and_is_a_503_once_it_is_down(stack):
    def status():
        return sync_http.post(stack.front.speech, json={"input": "a", "voice": "newcomer"}).status_code

    assert status() == 400
    worker = stack.stand_in("tone", "--name", "late", "--voice", "newcomer")
    assert status() == 200
    worker.kill()
    wait_until(lambda: "omnibus.run.tts.late" not in stack.subscriptions())
    assert [status(), status()] == [503, 503]
