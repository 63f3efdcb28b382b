"""One stack goes through all that an operator does to it. Each test leaves `reader` in it."""

import asyncio
import json

import pytest
from websockets.sync.client import connect

from omnibus import Client, OmnibusError
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.piper.files import DEFAULT_VOICE, fetch
from tests.support.bare import publisher
from tests.support.processes import Site, fork_omnibus, health, sync_http, wait_until
from tests.support.traffic import steady_traffic

pytestmark = pytest.mark.real_weights

READER = '[models.reader]\nsource = "piper"\nthreads = 1\n'
BROKEN = '[models.broken]\nsource = "broken"\n'
ALIAS = '[aliases.models]\nnarrator = "reader"\n'


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("on-demand")
    (folder / "broken").mkdir()
    for name in ("voice.onnx", "voice.onnx.json"):
        (folder / "broken" / name).write_text("{}")
    (folder / "stack.toml").write_text(READER + BROKEN + ALIAS)
    with Site(folder) as site:
        stack = site.serve("stack.toml")
        stack.file = folder / "stack.toml"
        yield stack


def post(stack, path, **body):
    return sync_http.post(f"{stack.url}/v1/{path}", json=body)


def states(stack):
    return {row["model"]: row for row in sync_http.get(f"{stack.url}/v1/stack/models").json()["data"]}


def processes(stack, model):
    return [child for child in stack.system.children() if child.cmdline()[4:6] == ["worker", model]]


def reload(stack, text):
    stack.file.write_text(text)
    return post(stack, "stack/reload")


@pytest.fixture
def healthy(stack):
    if list(states(stack)) != ["reader"]:
        assert reload(stack, READER + ALIAS).status_code == 200
    assert post(stack, "stack/load", model="narrator").json()["data"][0]["state"] == "ready"
    return stack


def test_a_model_that_fails_to_start_leaves_the_others_serving_and_says_why(stack):
    assert "The reader worker is starting." in stack.output
    assert "The reader worker is ready after" in stack.output
    assert "the stack runs without broken" in stack.output
    assert post(stack, "audio/speech", input="Hi.").status_code == 200
    refusal = post(stack, "audio/speech", model="broken", input="Hi.")
    assert (refusal.status_code, health(stack.url)) == (503, 503)
    assert "broken has failed to start" in refusal.json()["error"]["message"]
    assert "broken has failed to start" in sync_http.get(f"{stack.url}/v1/models/broken").text
    again = fork_omnibus("reload", "--nats", stack.nats)
    assert again.returncode == 1 and "runs without broken" in again.stderr
    wait_until(lambda: "Reloaded the stack, and running: reader\n" in stack.output)
    for command in (["status"], ["models", "list"]):
        *rows, problem = fork_omnibus(*command, "--nats", stack.nats).stdout.splitlines()
        (row,) = [row.split() for row in rows if row.startswith("reader")]
        state, device, megabytes, unit = row[row.index("ready") :][:4]
        assert (state, device, unit) == ("ready", "cpu", "MB")
        assert 100 < int(megabytes) < 900
        assert problem.startswith("broken has failed: ")
        assert "does not load as a Piper voice" in problem


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        ("stack/load", {"model": "kokoro"}, 404, "The stack has no model 'kokoro'. It has: "),
        ("stack/load", {"model": "reeder"}, 404, "Did you mean 'reader'?"),
        ("stack/unload", {}, 400, "model: Field required"),
        ("omni/sleep", {"stage_ids": [-1]}, 400, "stage_ids"),
        ("omni/sleep", {"stage_ids": [0], "level": 3}, 400, "level"),
    ],
)
def test_only_the_stacks_own_models_can_be_named(stack, path, body, status, says):
    response = post(stack, path, **body)
    assert (response.status_code, says in response.json()["error"]["message"]) == (status, True)


async def test_an_unloaded_model_stays_listed_and_a_bare_publisher_waits_for_it(healthy):
    stack = healthy
    result = fork_omnibus("models", "unload", "reader", "--nats", stack.nats)
    assert result.stdout.splitlines()[1].split() == ["reader", "tts", "unloaded", "cpu"]
    assert processes(stack, "reader") == []
    assert health(stack.url) == 200
    assert [model["id"] for model in sync_http.get(f"{stack.url}/v1/models").json()["data"]] == ["reader"]
    assert DEFAULT_VOICE.lower() in sync_http.get(f"{stack.url}/v1/audio/voices").json()["voices"]
    assert states(stack)["reader"]["state"] == "unloaded"

    stack.file.write_text("An edit that is half done must not reach the worker.")
    async with publisher(stack.nats) as bare:
        calls = [await bare.call("tts.reader", {"input": "Hello.", "window": 1}) for _ in range(2)]
        wrong_voice = await bare.call("tts.reader", {"input": "Hello.", "voice": "nobody"})
        waiting, cancelling = calls
        for call in calls:
            assert (await call.frame())["type"] == "wait"
        control = waiting.control
        await cancelling.tell(type="cancel")
        assert (await cancelling.numbered())["code"] == "cancelled"
        while (frame := await waiting.numbered())["type"] == "audio":
            assert waiting.control == control
            await waiting.tell(type="credit", seq=frame["seq"])
        assert (frame["type"], frame["seq"] > 0) == ("end", True)
        assert (await wrong_voice.numbered())["code"] == "unknown_voice"


def test_sleep_and_wakeup_answer_as_vllm_omnis_do(healthy):
    stack = healthy
    assert post(stack, "omni/wakeup", stage_ids=[0]).json()["status"] == "SKIPPED"
    reply = post(stack, "omni/sleep", stage_ids=[0, 1], level=2).json()
    assert (reply["status"], [ack["stage_id"] for ack in reply["acks"]]) == ("SUCCESS", [0, 1])
    assert processes(stack, "reader") == []
    assert post(stack, "omni/wakeup", stage_ids=[0]).json()["status"] == "SUCCESS"
    assert len(processes(stack, "reader")) == 1


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (READER + "max_job = 2\n", "Did you mean 'max_jobs'?"),
        ("[models", "is not TOML"),
        ("", "The stack file has no model"),
        (READER + '[aliases.voices]\nonyx = "nobody"\n', "'nobody' is no voice of the stack"),
        ('[models.reader]\nsource = "broken"\n', "does not load as a Piper voice"),
    ],
)
def test_a_reload_that_fails_changes_nothing(healthy, text, says):
    before = processes(healthy, "reader")
    error = reload(healthy, text).json()["error"]
    assert error["message"].startswith("Nothing was changed.")
    assert says in error["message"]
    assert processes(healthy, "reader") == before
    assert post(healthy, "audio/speech", model="narrator", input="Hi.", voice="onyx").status_code == 200


def test_a_reload_restarts_only_what_has_changed(healthy):
    before = processes(healthy, "reader")
    text = READER + "idle_unload = 3600\n" + ALIAS + 'teller = "reader"\n'
    assert post(healthy, "audio/speech", model="teller", input="Hi.").status_code == 404
    assert reload(healthy, text).status_code == 200
    assert post(healthy, "audio/speech", model="teller", input="Hi.").status_code == 200
    assert processes(healthy, "reader") == before


def test_a_request_waits_for_a_worker_that_is_being_restarted(healthy):
    processes(healthy, "reader")[0].kill()
    wait_until(lambda: "The reader worker exited with status -9" in healthy.output)
    assert post(healthy, "audio/speech", input="Hi.").status_code == 200


@pytest.mark.slow
def test_no_request_fails_as_a_model_is_changed_unloaded_and_renamed(healthy):
    stack = healthy
    renamed = READER.replace("reader", "speaker") + '[aliases.models]\nreader = "speaker"\n'
    bodies = {"input": "Hi."}, {"input": "Hi.", "model": "reader"}
    with steady_traffic(stack.url, *bodies, pause=0.2) as outcomes:
        stack.file.write_text(READER + "max_jobs = 3\n")
        assert fork_omnibus("reload", "--nats", stack.nats).returncode == 0
        cards = sync_http.get(f"{stack.url}/v1/workers").json()["data"]
        assert [card["load"]["max_jobs"] for card in cards if card["stage"] == "tts"] == [3]
        assert post(stack, "stack/unload", model="reader").status_code == 200
        assert post(stack, "stack/load", model="reader").status_code == 200
        with connect(f"{stack.url.replace('http', 'ws')}/v1/audio/speech/stream") as socket:
            socket.send(json.dumps({"type": "session.config", "model": "reader"}))
            assert [row["model"] for row in reload(stack, renamed).json()["data"]] == ["speaker"]
            socket.send(json.dumps({"type": "input.text", "text": "Still here."}))
            socket.send(json.dumps({"type": "input.done"}))
            events = (json.loads(message) for message in socket if isinstance(message, str))
            assert [next(events)["type"] for _ in range(3)] == ["audio.start", "audio.done", "session.done"]
        sent = len(outcomes)
        wait_until(lambda: len(outcomes) > sent + 4)
    assert set(outcomes) == {"ok"}
    assert (processes(stack, "reader"), health(stack.url)) == ([], 200)


@pytest.mark.slow
async def test_a_model_that_cannot_load_again_fails_its_requests_and_recovers(healthy):
    stack, voice = healthy, healthy.file.parent / "voice"
    voice.mkdir()
    files = fetch(ModelSpec("piper", "piper"))[DEFAULT_VOICE]
    for file in (files.graph, files.config):
        (voice / file.name).symlink_to(file)
    assert reload(stack, READER + '[models.other]\nsource = "voice"\nthreads = 1\n').status_code == 200
    assert post(stack, "omni/sleep", stage_ids=[2]).json()["error"]["param"] == "stage_ids"
    assert post(stack, "omni/sleep", stage_ids=[1]).json()["acks"][0]["model"] == "other"
    moved = voice.rename(voice.with_name("moved"))
    async with Client(stack.nats) as client:
        with pytest.raises(OmnibusError, match="The worker of other failed to load"):
            await client.speak("other", "Hi.").result()
        assert [each.state for each in await client.models("list")] == ["ready", "failed"]
        assert health(stack.url) == 503
        moved.rename(voice)
        await asyncio.to_thread(wait_until, lambda: health(stack.url) == 200)
        await client.speak("other", "Hi.").result()
