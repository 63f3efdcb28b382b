"""Chat's shapes, tools and faults: a small Qwen3 that knows its answers by heart, and a tone a word."""

import asyncio
import base64
import json

import httpx
import openai
import pytest

from omnibus import Client, OmnibusError
from tests.support.checkpoints import tiny_chat
from tests.support.checkpoints.tiny_chat import ASK, LESSONS, TOOLS
from tests.support.hub import hub
from tests.support.processes import OMNIBUS, Site, free_port, run_omnibus
from tests.support.sound import decode, read_wav

SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
WORD_BYTES = 24_000 // 4 * 2
STACK = """
[pipelines.talker]
thinker = "qwen"
tts = "tone"
[pipelines.relay]
thinker = "far"
tts = "tone"
voice = "Nova"
modalities = ["text", "audio"]
[pipelines.deaf]
transcriber = "nobody"
thinker = "qwen"
[defaults]
chat = "talker"
[aliases.voices]
onyx = "Nova"
"""
each_thinker = pytest.mark.parametrize("model", ["talker", "relay"])


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """`far` forwards to a second Omnibus, on a broker of its own, whose thinker came from a hub."""
    folder, other_folder = tmp_path_factory.mktemp("chat"), tmp_path_factory.mktemp("other")
    checkpoint = tiny_chat.checkpoint(folder / "qwen", trained=True, max_shard_size="200KB")
    (checkpoint / "pytorch_model.bin").write_text("a second copy")
    (folder / "stack.toml").write_text(STACK)
    with (
        Site(folder) as site,
        Site(other_folder) as other,
        hub({"some/qwen": checkpoint}, folder / "cache") as source,
    ):
        starting = site.spawn(
            [*OMNIBUS, "worker", checkpoint, "--served-model-name", "qwen", "--nats", site.nats], "Serving"
        )
        site.other = other.serve("some/qwen", **source.environment)
        assert "pytorch_model.bin" not in source.asked
        starting.ready()
        site.worker(f"{site.other.url}/v1", "--served-model-name", "far")
        site.tone = site.stand_in("tone")
        for name in ("talker", "relay", "deaf"):
            site.worker(name, "--stack", folder / "stack.toml")
        site.url = f"{site.gateway('--stack', folder / 'stack.toml').url}/v1"
        yield site


@pytest.fixture
def chat(stack):
    return openai.OpenAI(base_url=stack.url, api_key="unused", max_retries=0).chat.completions


def asking(content):
    return [{"role": "user", "content": content}]


def post(stack, content="Count.", **fields):
    return httpx.post(
        f"{stack.url}/chat/completions", json={"messages": asking(content)} | fields, timeout=60
    )


def chunks_of(response):
    *events, done = (line.removeprefix("data: ") for line in response.text.split("\n\n")[:-1])
    assert done == "[DONE]"
    return list(map(json.loads, events))


def streamed(chat, **request):
    with chat.stream(**request) as events:
        events.until_done()
        return events.current_completion_snapshot


def spoken_words(message):
    return len(base64.b64decode(message.audio.data, validate=True)) / WORD_BYTES


@each_thinker
@pytest.mark.parametrize(
    "ask", [lambda chat, **request: chat.create(**request), streamed], ids=["whole", "streamed"]
)
def test_an_agent_calls_tools_speaks_no_call_and_answers_from_the_results(chat, model, ask):
    (choice,) = ask(chat, model=model, messages=[ASK], tools=TOOLS, **SPOKEN).choices
    calls = choice.message.tool_calls
    assert [(call.function.name, json.loads(call.function.arguments)["city"]) for call in calls] == [
        ("weather", "Zürich"),
        ("weather", "Oslo"),
    ]
    assert (choice.finish_reason, choice.message.content.strip(), spoken_words(choice.message)) == (
        "tool_calls",
        "Let me look.",
        3,
    )
    assert calls[0].id != calls[1].id

    results = [
        result | {"tool_call_id": call.id} for result, call in zip(tiny_chat.RESULTS, calls, strict=True)
    ]
    called = choice.message.model_dump(include={"role", "tool_calls"}) | {"content": "Let me look.\n"}
    (choice,) = ask(chat, model=model, messages=[ASK, called, *results], tools=TOOLS, **SPOKEN).choices
    assert (choice.message.content, choice.finish_reason, spoken_words(choice.message)) == (
        "Only in Zürich.",
        "stop",
        3,
    )


def test_tools_can_be_switched_off_or_held_to_one_call(chat):
    request = {"model": "qwen", "messages": [ASK], "tools": TOOLS}
    assert chat.create(**request, tool_choice="none").choices[0].message.content == "No idea."
    assert len(chat.create(**request, parallel_tool_calls=False).choices[0].message.tool_calls) == 1


@each_thinker
def test_reasoning_is_kept_apart_and_not_spoken(chat, model):
    message = chat.create(model=model, messages=asking("Ponder."), **SPOKEN).choices[0].message
    assert (message.reasoning_content.strip(), message.content, spoken_words(message)) == (
        "A secret plan.",
        "Yes it is.",
        3,
    )


@each_thinker
def test_the_last_sentence_is_spoken_without_its_full_stop_or_when_it_is_cut(chat, model):
    for limit, reason in ((100, "stop"), (4, "length")):
        whole = streamed(
            chat,
            model=model,
            messages=asking("Count."),
            max_completion_tokens=limit,
            stream_options={"include_usage": True},
            **SPOKEN,
        )
        (choice,) = whole.choices
        assert LESSONS["Count."].startswith(choice.message.content)
        assert (choice.finish_reason, spoken_words(choice.message)) == (
            reason,
            len(choice.message.content.split()),
        )
    assert (whole.usage.completion_tokens, whole.usage.total_tokens) == (4, whole.usage.prompt_tokens + 4)


@pytest.mark.parametrize("name", ["wav", "mp3", "flac", "opus", "aac"])
def test_whole_audio_comes_in_the_format_asked_for(stack, name):
    (choice,) = post(stack, modalities=["audio"], audio={"format": name}).json()["choices"]
    samples, rate = decode(base64.b64decode(choice["message"]["audio"]["data"]), name)
    assert samples.shape[1] / rate == pytest.approx(6 / 4, abs=0.15)
    assert choice["audio_metadata"]["format"] == name


@pytest.mark.parametrize(
    ("fields", "loudness"),
    [
        ({}, None),
        ({"model": "relay"}, 0.25),
        ({"model": "relay", "modalities": ["text"]}, None),
        ({"speaker": "nova"}, 0.25),
        ({"sampling_params_list": [{"temperature": 0}, {}]}, 0.5),
        ({"modalities": ["audio"], "audio": {"voice": "onyx"}}, 0.25),
        ({"modalities": ["audio"], "audio": {"voice": {"id": "Nova"}}}, 0.25),
    ],
)
def test_whether_it_speaks_and_in_which_voice(stack, fields, loudness):
    message = post(stack, **fields).json()["choices"][0]["message"]
    assert message["content"] == LESSONS["Count."]
    heard = "audio" in message and read_wav(base64.b64decode(message["audio"]["data"]))[0].max()
    assert (round(float(heard), 2) or None) == loudness


def test_without_audio_voice_a_stream_has_vllm_omnis_shape(stack):
    chunks = chunks_of(post(stack, modalities=["text", "audio"], stream=True))

    def contents(modality):
        return [
            chunk["choices"][0]["delta"].get("content", "")
            for chunk in chunks
            if chunk["modality"] == modality
        ]

    assert "".join(contents("text")) == LESSONS["Count."]
    assert sum(len(read_wav(base64.b64decode(file))[0]) for file in contents("audio")) == 6 * 4000
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages.role"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": asking([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "messages"),
        ({"messages": asking([{"type": "audio_url", "audio_url": {"url": "file:///a.wav"}}])}, "messages"),
        ({"messages": asking([{"type": "input_audio", "input_audio": {"data": "AAAA"}}])}, "messages"),
        ({"messages": [{"role": "assistant", "audio": {"id": "audio_abc123"}}]}, "messages"),
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"model": "relay", "response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"logit_bias": {"416": 1}}, "logit_bias"),
        ({"temperature": 3}, "temperature"),
        ({"modalities": ["image"]}, "modalities"),
        ({"model": "qwen", "modalities": ["audio"]}, "modalities"),
        ({"model": "deaf", "modalities": ["audio"]}, "modalities"),
        ({"model": "tone"}, "model"),
        (SPOKEN | {"audio": {"voice": "nobody"}}, "voice"),
        (SPOKEN | {"audio": {"voice": "alloy", "format": "mp3"}}, "audio.format"),
    ],
)
def test_what_is_wrong_or_not_served_is_a_400_also_for_a_stream(stack, fields, param):
    response = post(stack, **fields, stream=True)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param), response.text


def test_speech_that_was_cut_makes_the_answer_cut(chat):
    whole = chat.create(
        model="talker", messages=asking("Count."), extra_body={"instructions": "runaway"}, **SPOKEN
    )
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens > 4) == ("length", True)


def test_the_newer_name_of_the_limit_wins(stack):
    assert post(stack, max_completion_tokens=2, max_tokens=5).json()["usage"]["completion_tokens"] == 2


def test_a_voice_alone_gives_a_transcript_only_with_its_audio(chat):
    request = {"messages": asking("Count."), "audio": SPOKEN["audio"]}
    assert streamed(chat, model="talker", **request).choices[0].message.audio is None
    message = streamed(chat, model="relay", **request).choices[0].message
    assert (message.audio.transcript, spoken_words(message)) == (LESSONS["Count."], 6)


def test_fields_that_change_nothing_are_taken(stack):
    harmless = {
        "n": 1,
        "logprobs": None,
        "response_format": {"type": "text"},
        "user": "a",
        "store": True,
        "stop": "",
    }
    assert post(stack, **harmless, tools=[]).json()["choices"][0]["message"]["content"] == LESSONS["Count."]


async def test_a_failure_names_its_stage(stack, chat):
    with pytest.raises(openai.APIError, match="In the tts stage, 'tone'"):
        streamed(chat, model="talker", messages=asking("Break."), **SPOKEN)
    assert post(stack, "Break.", **SPOKEN).status_code == 500
    recording = asking([{"type": "input_audio", "input_audio": {"data": b"a"}}])
    async with Client(stack.nats) as client, client.chat("deaf", recording) as frames:
        with pytest.raises(OmnibusError) as caught:
            await anext(frames)
    assert (caught.value.code, caught.value.stage) == ("no_worker", "transcriber")


@each_thinker
async def test_one_hang_up_stops_every_stage(stack, http, model):
    """The thinker would write on for a thousand tokens, and the speech for four seconds."""
    request = {"model": model, "messages": asking("Drag."), "stream": True, "ignore_eos": True} | SPOKEN
    async with Client(stack.nats) as near, Client(stack.other.nats) as far:

        async def busy():
            rounds = await asyncio.gather(near.discover(), far.discover())
            return {card.name for cards in rounds for card in cards if card.load.running}

        before = stack.tone.output.count("slow word")
        async with http.stream("POST", f"{stack.url}/chat/completions", json=request) as response:
            lines = response.aiter_lines()
            while '"modality": "audio"' not in await anext(lines):
                pass
            assert await busy() == {model, "tone"} | ({"qwen"} if model == "talker" else {"far", "some/qwen"})
        await asyncio.sleep(0.8)
        assert await busy() == set()
    assert stack.tone.output.count("slow word") - before < 10


def test_a_server_that_is_not_there_fails_the_start_in_one_line():
    result = run_omnibus("worker", f"http://127.0.0.1:{free_port()}/v1")
    assert (result.returncode, result.stderr.count("\n"), "lists no model" in result.stderr) == (1, 1, True)


def test_a_forwarded_server_that_dies_is_a_failure_and_then_a_503(stack, chat):
    """Last, since the second Omnibus stays dead."""
    chunks = chat.create(model="far", messages=asking("Drag."), stream=True, extra_body={"ignore_eos": True})
    next(chunks)
    for process in [stack.other.system, *stack.other.system.children()]:
        process.kill()
    with pytest.raises(openai.APIError, match="stopped answering"):
        list(chunks)
    response = post(stack, model="relay")
    assert (response.status_code, "thinker stage" in response.text) == (503, True)
