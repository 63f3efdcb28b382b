"""Chat's formats, tools and faults, on a tiny Qwen3 with trained replies and a model that speaks in tones."""

import asyncio
import base64
import json
from functools import partial

import openai
import pytest

from omnibus import Client, OmnibusError
from tests.support.checkpoints import tiny_chat
from tests.support.checkpoints.tiny_chat import ASK, LESSONS, TOOLS
from tests.support.hub import hub
from tests.support.processes import Site, fork_omnibus, free_port, health, in_parallel, sync_http, wait_until
from tests.support.realtime import audio_of, deltas, kinds, message, of_type, open_call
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
    # With this context, a reply that ignores its end token runs for longer than any test waits.
    checkpoint = tiny_chat.checkpoint(folder / "qwen", trained=True, context=32_768, max_shard_size="200KB")
    (checkpoint / "pytorch_model.bin").write_text("a second copy")
    (folder / "stack.toml").write_text(STACK)
    with (
        Site(folder) as site,
        Site(other_folder) as other,
        hub({"some/qwen": checkpoint}, folder / "cache") as source,
    ):

        def start_forwarding():
            site.other = other.serve("some/qwen", **source.environment)
            site.worker(f"{site.other.url}/v1", "--served-model-name", "far")

        stack_flag = "--stack", folder / "stack.toml"
        gateway, site.tone, *_ = in_parallel(
            partial(site.gateway, *stack_flag),
            partial(site.stand_in, "tone"),
            start_forwarding,
            partial(site.worker, checkpoint, "--served-model-name", "qwen"),
            *(partial(site.worker, name, *stack_flag) for name in ("talker", "relay", "deaf")),
        )
        site.url, site.hub = f"{gateway.url}/v1", source
        yield site


@pytest.fixture(scope="module")
def chat(stack):
    return openai.OpenAI(base_url=stack.url, api_key="unused", max_retries=0).chat.completions


def user_turn(content):
    return [{"role": "user", "content": content}]


def post(stack, content="Count.", **fields):
    return sync_http.post(f"{stack.url}/chat/completions", json={"messages": user_turn(content)} | fields)


def parse_chunks(response):
    *events, done = (line.removeprefix("data: ") for line in response.text.split("\n\n")[:-1])
    assert done == "[DONE]"
    return list(map(json.loads, events))


def stream(chat, **request):
    with chat.stream(**request) as events:
        events.until_done()
        return events.current_completion_snapshot


def spoken_words(message):
    return len(base64.b64decode(message.audio.data, validate=True)) / WORD_BYTES


def test_a_second_copy_of_the_weights_is_not_downloaded(stack):
    assert "config.json" in stack.hub.asked
    assert "pytorch_model.bin" not in stack.hub.asked


@each_thinker
@pytest.mark.parametrize(
    "ask", [lambda chat, **request: chat.create(**request), stream], ids=["whole", "streamed"]
)
def test_an_agent_calls_tools_speaks_no_call_and_answers_from_the_results(chat, model, ask):
    (choice,) = ask(chat, model=model, messages=[ASK], tools=TOOLS, **SPOKEN).choices
    calls = choice.message.tool_calls
    assert [(call.function.name, json.loads(call.function.arguments)["city"]) for call in calls] == [
        ("weather", "Zürich"),
        ("weather", "Oslo"),
    ]
    assert (choice.finish_reason, choice.message.content.strip()) == ("tool_calls", "Let me look.")
    assert spoken_words(choice.message) == 3
    assert calls[0].id != calls[1].id

    results = [
        result | {"tool_call_id": call.id} for result, call in zip(tiny_chat.RESULTS, calls, strict=True)
    ]
    called = choice.message.model_dump(include={"role", "tool_calls"}) | {"content": "Let me look.\n"}
    (choice,) = ask(chat, model=model, messages=[ASK, called, *results], tools=TOOLS, **SPOKEN).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "Only in Zürich.")
    assert spoken_words(choice.message) == 3


def test_tools_can_be_switched_off_or_held_to_one_call(chat):
    request = {"model": "qwen", "messages": [ASK], "tools": TOOLS}
    assert chat.create(**request, tool_choice="none").choices[0].message.content == "No idea."
    assert len(chat.create(**request, parallel_tool_calls=False).choices[0].message.tool_calls) == 1


@each_thinker
def test_reasoning_is_kept_apart_and_not_spoken(chat, model):
    message = chat.create(model=model, messages=user_turn("Ponder."), **SPOKEN).choices[0].message
    assert (message.reasoning_content.strip(), message.content) == ("A secret plan.", "Yes it is.")
    assert spoken_words(message) == 3


@each_thinker
def test_a_reasoning_effort_of_none_turns_thinking_off(chat, model):
    def answer(**fields):
        reply = chat.create(
            model=model, messages=user_turn("Ponder."), max_tokens=8, modalities=["text"], **fields
        )
        return reply.usage.prompt_tokens, reply.choices[0].message

    unthinking = answer(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert answer(reasoning_effort="none") == unthinking != answer()


@each_thinker
def test_the_last_sentence_is_spoken_without_its_full_stop_or_when_it_is_cut(chat, model):
    for limit, reason in ((100, "stop"), (4, "length")):
        whole = stream(
            chat,
            model=model,
            messages=user_turn("Count."),
            max_completion_tokens=limit,
            stream_options={"include_usage": True},
            **SPOKEN,
        )
        (choice,) = whole.choices
        assert LESSONS["Count."].startswith(choice.message.content)
        assert choice.finish_reason == reason
        assert spoken_words(choice.message) == len(choice.message.content.split())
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
def test_the_request_and_the_pipeline_decide_on_speech_and_its_voice(stack, fields, loudness):
    message = post(stack, **fields).json()["choices"][0]["message"]
    assert message["content"] == LESSONS["Count."]
    heard = "audio" in message and read_wav(base64.b64decode(message["audio"]["data"]))[0].max()
    assert (round(float(heard), 2) or None) == loudness


def test_without_audio_voice_a_stream_has_vllm_omnis_shape(stack):
    chunks = parse_chunks(post(stack, modalities=["text", "audio"], stream=True))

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
        ({"messages": user_turn([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "messages"),
        ({"messages": user_turn([{"type": "audio_url", "audio_url": {"url": "file:///a.wav"}}])}, "messages"),
        ({"messages": user_turn([{"type": "input_audio", "input_audio": {"data": "AAAA"}}])}, "messages"),
        ({"messages": [{"role": "assistant", "audio": {"id": "audio_abc123"}}]}, "messages"),
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"messages": [{"role": "assistant", "content": [{"type": "refusal"}]}]}, "messages.content"),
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
def test_an_invalid_or_unsupported_field_is_a_400_also_for_a_stream(stack, fields, param):
    response = post(stack, **fields, stream=True)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param), response.text


def test_truncated_speech_sets_the_finish_reason_to_length(chat):
    whole = chat.create(
        model="talker", messages=user_turn("Count."), extra_body={"instructions": "runaway"}, **SPOKEN
    )
    assert whole.choices[0].finish_reason == "length"
    assert whole.usage.completion_tokens > 4


def test_max_completion_tokens_overrides_max_tokens(stack):
    assert post(stack, max_completion_tokens=2, max_tokens=5).json()["usage"]["completion_tokens"] == 2


def test_a_voice_alone_gives_a_transcript_only_with_its_audio(chat):
    request = {"messages": user_turn("Count."), "audio": SPOKEN["audio"]}
    assert stream(chat, model="talker", **request).choices[0].message.audio is None
    message = stream(chat, model="relay", **request).choices[0].message
    assert (message.audio.transcript, spoken_words(message)) == (LESSONS["Count."], 6)


def test_fields_that_change_nothing_are_accepted(stack):
    harmless = {"n": 1, "logprobs": None, "user": "a", "store": True, "stop": ""}
    harmless["response_format"] = {"type": "text"}
    assert post(stack, **harmless, tools=[]).json()["choices"][0]["message"]["content"] == LESSONS["Count."]


async def test_a_failure_names_its_stage(stack, chat):
    with pytest.raises(openai.APIError, match="In the tts stage, 'tone'"):
        stream(chat, model="talker", messages=user_turn("Break."), **SPOKEN)
    assert post(stack, "Break.", **SPOKEN).status_code == 500
    recording = user_turn([{"type": "input_audio", "input_audio": {"data": b"a"}}])
    async with Client(stack.nats) as client, client.chat("deaf", recording) as frames:
        with pytest.raises(OmnibusError) as caught:
            await anext(frames)
    assert (caught.value.code, caught.value.stage) == ("no_worker", "transcriber")


@each_thinker
async def test_one_hang_up_stops_every_stage(stack, http, model):
    """The thinker would write until its context is full, and 20 slow words follow the held one."""
    request = {"model": model, "messages": user_turn("Drag."), "stream": True, "ignore_eos": True} | SPOKEN
    async with Client(stack.nats) as near, Client(stack.other.nats) as far:

        async def busy():
            rounds = await asyncio.gather(near.discover(), far.discover())
            return {card.name for cards in rounds for card in cards if card.load.running}

        async def wait_until_idle(*exceptions):
            async with asyncio.timeout(20):
                while await busy() - {*exceptions}:
                    pass

        before = stack.tone.output.count("slow word")
        with stack.tone.holding():
            async with http.stream("POST", f"{stack.url}/chat/completions", json=request) as response:
                lines = response.aiter_lines()
                while '"modality": "audio"' not in await anext(lines):
                    pass
                thinkers = {"qwen"} if model == "talker" else {"far", "some/qwen"}
                assert await busy() == {model, "tone", *thinkers}
            await wait_until_idle("tone")
        await wait_until_idle()
    assert stack.tone.output.count("slow word") - before < 10


def test_a_server_that_is_not_there_fails_the_start_in_one_line():
    result = fork_omnibus("worker", f"http://127.0.0.1:{free_port()}/v1")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "lists no model" in line


def test_a_forwarded_server_that_dies_is_a_failure_and_then_a_503(stack, chat):
    (gateway,) = (child for child in stack.other.system.children() if "gateway" in child.cmdline())
    chunks = chat.create(
        model="far", messages=user_turn("Drag."), stream=True, extra_body={"ignore_eos": True}
    )
    next(chunks)
    stack.other.system.suspend()  # Otherwise its supervisor would restart the gateway at once.
    try:
        gateway.kill()
        with pytest.raises(openai.APIError, match="stopped answering"):
            list(chunks)
        response = post(stack, model="relay")
    finally:
        stack.other.system.resume()
        wait_until(lambda: health(stack.other.url) == 200)
    assert response.status_code == 503
    assert "thinker stage" in response.text


@each_thinker
async def test_a_live_conversation_calls_tools_and_reads_their_results(stack, model):
    async with open_call(stack.url, f"model={model}") as call:
        await call.update(tools=[{"type": "function", **TOOLS[0]["function"]}])
        await call.add(message(ASK["content"]))
        events = await call.respond()
        said, *calls = events[-1]["response"]["output"]
        assert said["content"][0]["transcript"].strip() == "Let me look."
        assert len(audio_of(events)) == pytest.approx(3 * WORD_BYTES, abs=100)
        assert [json.loads(each["arguments"]) for each in calls] == [{"city": "Zürich"}, {"city": "Oslo"}]
        added = [event["item"] for event in of_type(events, "response.output_item.added")]
        assert {item["status"] for item in added} == {"in_progress"}
        done = of_type(events, "response.function_call_arguments.done")
        assert [event["output_index"] for event in done] == [1, 2]
        for event, degrees in zip(done, ("21", "4"), strict=True):
            await call.add({"type": "function_call_output", "call_id": event["call_id"], "output": degrees})
        answer = deltas(await call.respond(), "response.output_audio_transcript")
    assert answer == "Only in Zürich."


@each_thinker
async def test_a_live_history_over_the_context_is_cut_or_else_fails(stack, model):
    async with open_call(stack.url, f"model={model}") as call:
        await call.update(truncation="disabled", output_modalities=["text"])
        for item in (
            message("é" * 40_000, id="old"),
            message("Yes.", "assistant", id="yes"),
            message("Count."),
        ):
            await call.add(item)
        assert "context" in (await call.respond())[-1]["response"]["status_details"]["error"]["message"]
        await call.update(truncation="auto")
        await call.add(message("é" * 40_000, id="huge"))
        assert kinds(await call.respond()) == ["response.created", "response.done"]  # No cut could help.
        await call.ask("conversation.item.delete", "conversation.item.deleted", item_id="huge")
        events = await call.respond()
    assert [event["item_id"] for event in of_type(events, "conversation.item.deleted")] == ["old", "yes"]
    assert deltas(events, "response.output_text") == LESSONS["Count."]
