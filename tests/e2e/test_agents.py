"""Real clients, the phone example and the playground, on the default stack with a scripted thinker."""

import asyncio
import base64
import json
import re
import subprocess
import sys
from collections import deque

import numpy as np
import pytest
from playwright.async_api import expect
from websockets.asyncio.client import connect

from tests.support.browser import playground, screenshot, unlock
from tests.support.clients.caller import INSTRUCTIONS, WEATHER, Caller, run_until_done
from tests.support.processes import ROOT, Site, free_port
from tests.support.recordings import said, saved
from tests.support.scripted_thinker import STORY, scripted_thinker
from tests.support.sound import transcribe, word_error_rate, words_of
from tests.support.tools import require_agents_python

pytestmark = [pytest.mark.slow, pytest.mark.real_weights]
KEY = "sesame"
QUESTIONS = ["Please tell me a long story.", "What is the weather like in London?"]
READ_ALOUD = "The train leaves at seven in the morning."


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with scripted_thinker() as thinker, Site(tmp_path_factory.mktemp("agents")) as site:
        stack = site.serve("--thinker", thinker.url, "--api-key", KEY)
        stack.thinker, stack.site = thinker, site
        yield stack
        assert not re.search("ERROR|Traceback", stack.output)


@pytest.fixture
def run_client(request, tmp_path):
    """Run a script of `support/clients/`, and return its result and the words of what its caller heard."""
    python = require_agents_python()
    stack = request.getfixturevalue("stack")

    def run_client(client, function, texts=()):
        for number, text in enumerate(texts):
            (tmp_path / f"said-{number}.pcm").write_bytes(
                saved(spoken(text, 24_000), 24_000, "RAW", "PCM_16")
            )
        script = ROOT / "tests" / "support" / "clients" / f"with_{client}.py"
        # With none of the user's variables, a library has no account to send anything to.
        environment = {"HOME": str(tmp_path), "OTEL_SDK_DISABLED": "true", "HF_HUB_OFFLINE": "1"}
        subprocess.run(
            [python, script, function, stack.url, KEY, tmp_path], env=environment, check=True, timeout=180
        )
        result = json.loads((tmp_path / "result.json").read_text())
        assert result["errors"] == []
        heard = [np.frombuffer(path.read_bytes(), "<i2") for path in sorted(tmp_path.glob("heard-*.pcm"))]
        return result, [transcribe(saved(samples, 24_000)) for samples in heard if len(samples)]

    return run_client


def spoken(text, rate):
    """Return the text's audio without the silence around it, so that two in a row make one turn."""
    samples = said(text, rate)
    loud = np.flatnonzero(abs(samples) > 0.01)
    return samples[loud[0] : loud[-1]]


def assert_history_and_answers(stack, heard):
    """The thinker's last request has the part of the story that the caller heard, and the tool's result."""
    system, *_, first, story, second, call, result = stack.thinker.requests[-1]["messages"]
    assert (system["role"], INSTRUCTIONS in system["content"]) == ("system", True)
    assert word_error_rate(" ".join(QUESTIONS), f"{first['content']} {second['content']}") < 0.2
    kept = words_of(story["content"])
    assert kept == words_of(STORY)[: len(kept)]
    assert len(kept) == pytest.approx(len(words_of(heard[0])), abs=4), (kept, heard)
    assert call["tool_calls"][0]["function"]["name"] == "get_weather"
    assert (result["tool_call_id"], WEATHER in result["content"]) == (call["tool_calls"][0]["id"], True)
    # Nothing of the story comes after the interruption.
    assert word_error_rate(f"The answer is {WEATHER}.", " ".join(heard[1:])) < 0.35, heard


@pytest.mark.parametrize("client", ["openai", "openai_agents", "pipecat", "livekit"])
def test_a_client_takes_a_turn_interrupts_the_answer_and_runs_a_tool(run_client, stack, client):
    result, heard = run_client(client, "converse", QUESTIONS)
    assert result["cities"] == ["London"]
    assert_history_and_answers(stack, heard)


@pytest.mark.parametrize("client", ["pipecat", "livekit"])
def test_a_client_gets_text_while_the_speaker_talks_and_the_final_text_of_each_turn(run_client, client):
    sentences = STORY.replace(",", "").split(". ")
    result, _ = run_client(client, "dictate", [*sentences, "Thank you very much."])
    assert result["while_speaking"], result
    is_final, text = result["while_speaking"][0]
    assert not is_final
    assert {*words_of(text)} & {*words_of(sentences[0])}
    first, second = result["finals"]
    assert word_error_rate(" ".join(sentences[: result["num_said"]]), first) < 0.2
    assert words_of(second) == ["thank", "you", "very", "much"]


@pytest.mark.parametrize(("client", "count"), [("pipecat", 1), ("livekit", 2)])
def test_a_client_reads_aloud_and_an_interruption_stops_the_work(run_client, client, count):
    result, heard = run_client(client, "read_aloud")
    assert (result["running"], len(heard)) == ([[1, 0]] * count, count)
    # Nothing of the interrupted text comes after it.
    for text in [*heard, *result["transcripts"]]:
        assert word_error_rate(READ_ALOUD, text.replace("7", "seven")) < 0.2, text


async def call_by_phone(url, caller):
    """Act as Twilio's media stream, which returns each mark once its audio has been played or cleared."""
    marks, received = deque(), 0

    async def send(event, **fields):
        await phone.send(json.dumps({"event": event, "streamSid": "MZ1", **fields}))

    async def speak():
        async for audio in caller.microphone():
            await send("media", media={"payload": base64.b64encode(audio).decode()})
            while marks and marks[0][0] <= received - len(caller.unplayed):
                await send("mark", mark=marks.popleft()[1])
            # A phone is not told that an answer has ended, so the caller goes by its length.
            if caller.seconds_heard > 1.5:
                caller.end_answer()

    async def listen():
        nonlocal received
        async for message in phone:
            if not received:
                await asyncio.sleep(2.5)  # With this lag, only the marks can tell how much was played.
            match json.loads(message):
                case {"event": "media", "streamSid": "MZ1", "media": {"payload": payload}}:
                    caller.play(audio := base64.b64decode(payload))
                    received += len(audio)
                case {"event": "mark", "streamSid": "MZ1", "mark": mark}:
                    marks.append((received, mark))
                case {"event": "clear", "streamSid": "MZ1"}:
                    caller.stop_playing()
                case other:
                    pytest.fail(f"Twilio has no such message: {other}")

    async with connect(url) as phone:
        await send("connected")
        await send("start", start={"mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000}})
        await run_until_done(caller.converse(), speak(), listen())
        await send("stop")
        await phone.wait_closed()


async def test_the_phone_example_takes_a_call_with_an_interruption_and_a_tool(stack):
    port = free_port()
    command = [
        sys.executable,
        ROOT / "examples" / "phone_agent.py",
        f"{stack.url.replace('http', 'ws')}/v1",
        port,
    ]
    agent = stack.site.spawn(command, "Taking calls", OMNIBUS_API_KEY=KEY)
    caller = Caller([saved(spoken(text, 8000), 8000, "RAW", "ULAW") for text in QUESTIONS], b"\xff", 8000)
    agent.ready()
    await call_by_phone(f"ws://127.0.0.1:{port}", caller)
    assert_history_and_answers(stack, [transcribe(bytes(audio), "mulaw") for audio in caller.heard])
    assert agent.output == f"Taking calls at ws://127.0.0.1:{port}\n"


async def test_the_playground_converses_on_a_client_secret_and_is_interrupted(stack, tmp_path):
    (question := tmp_path / "question.wav").write_bytes(saved(np.pad(said(QUESTIONS[0]), 16_000)))
    async with playground(stack.url, microphone=question) as page:
        sent = []
        page.on(
            "websocket", lambda socket: socket.on("framesent", lambda text: sent.append(json.loads(text)))
        )
        await unlock(page, KEY)
        talk = page.get_by_role("tabpanel", name="Talk")
        await talk.get_by_role("button", name="Talk").click()
        await expect(talk.locator(".user")).to_contain_text("long story")
        await expect(talk.get_by_text(re.compile(r"Delay \d+\.\d\d s"))).to_be_visible()
        await page.wait_for_function("() => ended.reduce((sum, seconds) => sum + seconds, 0) > 1")
        assert [name.split(".")[1][:3] for name in await page.evaluate("protocols.slice(1)")] == ["ek_"]

        # Chromium plays the file again when the microphone is opened again.
        await talk.get_by_role("button", name="Mute").click()
        await talk.get_by_role("button", name="Mute").click()
        await expect(talk.locator(".assistant").first).to_contain_text("…")
        await expect(talk.get_by_text(re.compile("Delay"))).to_have_count(2)
        kept = words_of(await talk.locator(".assistant").first.inner_text())
        assert 2 < len(kept) < len(words_of(STORY)) / 2
        assert kept == words_of(STORY)[: len(kept)]
        assert words_of(stack.thinker.requests[-1]["messages"][-2]["content"]) == kept
        assert await page.evaluate("stopped") > 0
        (played_ms,) = (event["audio_end_ms"] for event in sent if event["type"].endswith(".truncate"))
        assert 2 < 1000 * len(kept) / played_ms < 5  # Piper says about three words a second.
        await screenshot(page, "interrupted")

        await expect(talk.locator("output")).to_have_text("Listening…")
        await talk.get_by_role("button", name="Hang up").click()
        await expect(talk.locator("output")).to_have_text("Stopped.")
        assert await page.evaluate("microphones.map((stream) => stream.active)") == [False, False]
