"""A session's settings, items and responses, in text."""

import json
import signal

import pytest
import websockets

from omnibus import Client
from tests.support.realtime import audio_of, deltas, kinds, message, of_type, open_call

pytestmark = pytest.mark.real_weights
TEXT = {"output_modalities": ["text"]}


def text_of(item):
    return item["content"][0].get("text", item["content"][0].get("transcript"))


async def test_an_update_merges_and_null_turns_off(call):
    assert call.session["audio"]["input"]["turn_detection"]["silence_duration_ms"] == 500
    await call.listen_with(turn_detection={"silence_duration_ms": 900})
    await call.listen_with(turn_detection={"type": "server_vad", "threshold": 0.7, "idle_timeout_ms": 90_000})
    await call.update(
        instructions="Be brief.", tracing="auto", voice=None, audio={"output": {"voice": {"id": "plain"}}}
    )
    session = await call.listen_with(
        turn_detection={"idle_timeout_ms": None}, format=None, noise_reduction={}
    )
    detection = session["audio"]["input"]["turn_detection"]
    assert [detection[key] for key in ("silence_duration_ms", "threshold", "idle_timeout_ms")] == [
        900,
        0.7,
        None,
    ]
    assert (session["instructions"], session["audio"]["output"]["voice"]) == ("Be brief.", "plain")
    assert (await call.listen_with(turn_detection=None))["audio"]["input"]["turn_detection"] is None
    assert (await call.update(instructions=""))["audio"]["input"]["turn_detection"] is None


@pytest.mark.parametrize(
    ("session", "param"),
    [
        ({"temperature": 0}, "temperature"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"include": ["item.input_audio_transcription.logprobs"]}, "include"),
        ({"input_audio_format": "g711_ulaw"}, "input_audio_format"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, "tools.type"),
        ({"audio": {"input": {"format": {"type": "audio/opus"}}}}, "audio.input.format.type"),
        ({"audio": {"input": {"turn_detection": {"patience": 1}}}}, "patience"),
        ({"audio": {"input": {"turn_detection": {"threshold": 2}}}}, "audio.input.turn_detection.threshold"),
        ({"audio": {"input": {"transcription": {"model": "nobody"}}}}, "model"),
        ({"audio": {"input": {"transcription": {"language": "klingon"}}}}, "language"),
        ({"audio": {"output": {"voice": "nobody"}}}, "voice"),
        ({"model": "talker", "audio": {"output": {"voice": "nobody"}}}, "voice"),
        ({"audio": {"output": {"format": {"type": "audio/pcmu", "rate": 16_000}}}}, "audio.output.format"),
        ({"model": "nobody"}, "model"),
        ({"instructions": "\ud800"}, "instructions"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
async def test_a_setting_that_is_not_served_is_an_error_and_changes_nothing(call, session, param):
    error = await call.refused("session.update", session={"instructions": "New."} | session, event_id="mine")
    assert (error["param"], error["event_id"]) == (param, "mine")
    assert await call.update() == call.session


@pytest.mark.parametrize("intent", ["", "transcription"])
async def test_a_bad_model_in_the_url_is_an_error_before_the_socket_closes(live_site, intent):
    url = f"ws://127.0.0.1:{live_site.front.port}/v1/realtime?intent={intent}&model=nobody"
    async with websockets.connect(url) as socket:
        (event,) = [json.loads(text) async for text in socket]
    assert event["error"]["code"] == "model_not_found"


async def test_items_are_placed_retrieved_and_deleted_and_the_thinker_sees_that(call, prompts):
    await call.update(instructions="Be brief.", **TEXT)
    for item, after, previous in [
        (message("Second?", id="second"), None, None),
        (message("First?", id="first"), "root", None),
        (message("Yes.", "assistant", id="yes"), "first", "first"),
        (message("Never mind.", id="extra"), None, "second"),
    ]:
        assert (await call.add(item, previous_item_id=after))["previous_item_id"] == previous
    assert text_of(await call.retrieve("yes")) == "Yes."
    await call.ask("conversation.item.delete", "conversation.item.deleted", item_id="extra")
    events = await call.respond(metadata={"n": "1"})
    assert await prompts.wait_for(1) == [
        ("system", "Be brief."),
        ("user", "First?"),
        ("assistant", "Yes."),
        ("user", "Second?"),
    ]
    assert kinds(events) == [
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
        "response.content_part.added",
        "response.output_text.delta",
        "response.output_text.done",
        "response.content_part.done",
        "conversation.item.done",
        "response.output_item.done",
        "response.done",
    ]
    done = events[-1]["response"]
    assert (done["status"], done["metadata"], text_of(done["output"][0])) == (
        "completed",
        {"n": "1"},
        "Second?",
    )
    assert events[2]["previous_item_id"] == "second"


async def test_each_call_is_followed_by_an_output_however_late_that_comes(call, prompts):
    calls = [
        {"type": "function_call", "call_id": name, "name": f"get_{name}", "arguments": "{}"} for name in "abc"
    ]
    outputs = [{"type": "function_call_output", "call_id": name, "output": name.upper()} for name in "abc"]
    for item in [message("Go."), *calls, outputs[1], outputs[0], message("Well?"), outputs[2]]:
        await call.add(item)
    await call.respond(**TEXT)
    assert await prompts.wait_for(1) == [
        ("user", "Go."),
        ("assistant", ""),
        ("tool", "A"),
        ("tool", "B"),
        ("tool", "(The call has not returned yet.)"),
        ("user", "Well? (An earlier call of get_c has now returned: C)"),
    ]


async def test_each_mistake_gets_its_code_and_the_socket_stays_open(call):
    await call.add(message("Hello.", id="a"))
    image = {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    for kind, fields, code in [
        ("conversation.item.retrieve", {"item_id": "b"}, "item_retrieve_invalid_item_id"),
        ("conversation.item.delete", {"item_id": "b"}, "item_delete_invalid_item_id"),
        ("conversation.item.truncate", {"item_id": "a", "audio_end_ms": 1}, "invalid_request"),
        ("conversation.item.create", {"item": message("Again.", id="a")}, "invalid_request"),
        ("conversation.item.create", {"item": message("B"), "previous_item_id": "b"}, "invalid_request"),
        ("conversation.item.create", {"item": {"type": "mcp_call"}}, "invalid_request"),
        ("conversation.item.create", {"item": image}, "unsupported"),
        ("conversation.item.create", {"item": message("a" * 1_000_001)}, "too_large"),
        ("input_audio_buffer.append", {"audio": "A"}, "invalid_request"),
        ("input_audio_buffer.commit", {}, "input_audio_buffer_commit_empty"),
        ("response.create", {"response": {"audio": {"input": {"turn_detection": None}}}}, "unsupported"),
        ("response.cancel", {}, "response_cancel_not_active"),
    ]:
        assert (await call.refused(kind, **fields))["code"] == code, kind
    assert deltas(await call.respond(**TEXT), "response.output_text") == "Hello."


async def test_one_response_writes_to_the_conversation_while_another_stays_out_of_it(
    call, live_site, prompts
):
    await call.add(message("a hold", id="a"))
    with live_site.tone.holding():
        await call.ask("response.create", "response.output_audio_transcript.delta")
        assert (await call.refused("response.create"))["code"] == "conversation_already_has_active_response"
        given = [{"type": "item_reference", "id": "a"}, message("Rate that.")]
        events = await call.respond(conversation="none", input=given, **TEXT)
        assert deltas(events, "response.output_text") == "a holdRate that."
        assert not of_type(events, "conversation.item.added")
        done = (await call.ask("response.cancel", "response.done"))["response"]
    assert (done["status_details"]["reason"], done["output"][0]["status"]) == (
        "client_cancelled",
        "incomplete",
    )
    await call.add(message("Next."))
    await call.respond(**TEXT)
    assert "Rate that." not in str(await prompts.wait_for(3))


async def test_an_answer_stands_before_what_came_while_it_was_awaited(call, live_site, prompts):
    await call.update(**TEXT)
    await call.add(message("First?", id="first"))
    live_site.talker.signal(signal.SIGSTOP)
    try:
        await call.ask("response.create", "response.created")
        await call.add(message("Second?"))
    finally:
        live_site.talker.signal(signal.SIGCONT)
    assert (
        of_type(await call.until("response.done"), "conversation.item.added")[0]["previous_item_id"]
        == "first"
    )
    assert deltas(await call.respond(), "response.output_text") == "Second?"
    assert [role for role, _ in prompts[-1]] == ["user", "assistant", "user"]


async def test_a_truncated_answer_keeps_the_words_that_were_played(call, prompts):
    await call.add(message(text := "One two, three four. Five six"))
    events = await call.respond()
    assert len(audio_of(events)) == pytest.approx(6 * 12_000, abs=100)
    answer = events[-1]["response"]["output"][0]
    assert text_of(answer) == deltas(events, "response.output_audio_transcript") == text
    for milliseconds, heard in [
        (0, ""),
        (99_000, text),
        (1100, "One two, three four."),
        (700, "One two, three"),
    ]:
        fields = {"item_id": answer["id"], "content_index": 0, "audio_end_ms": milliseconds}
        assert (
            await call.ask("conversation.item.truncate", "conversation.item.truncated", **fields)
        ).items() >= fields.items()
        assert text_of(await call.retrieve(answer["id"])) == heard
    await call.add(message("Stop."))
    await call.respond(**TEXT)
    assert (await prompts.wait_for(2))[1:] == [("assistant", "One two, three"), ("user", "Stop.")]


async def test_input_is_read_aloud_only_where_no_conversation_is_meant(live_site, prompts):
    for query, item, asked in [
        ("", None, 0),
        ("model=tone", None, 0),
        ("model=tts-1", None, 0),
        ("model=talker", None, 1),
        ("", "Hi", 2),
    ]:
        async with open_call(live_site.front.url, query) as call:
            if item:
                await call.add(message(item))
            events = await call.respond(conversation="none", input=[message("a b")])
        assert (len(audio_of(events)), len(prompts)) == (pytest.approx(24_000, abs=100), asked), events[-1]


async def test_a_full_conversation_drops_its_oldest_turns_unless_told_not_to(call):
    await call.add(message("Be brief.", "system", id="rule"))
    for name in "abc":
        await call.add(message(name * 300_000, id=name))
    await call.update(truncation="disabled")
    assert (await call.refused("conversation.item.create", item=message("d" * 300_000)))[
        "code"
    ] == "too_large"
    await call.update(truncation="auto")
    await call.send("conversation.item.create", item=message("d" * 300_000))
    events = await call.until("conversation.item.done")
    assert [event["item_id"] for event in of_type(events, "conversation.item.deleted")] == ["a", "b"]
    assert text_of(await call.retrieve("rule")) == "Be brief."


async def test_a_call_follows_a_reload_to_another_model(live_site, tmp_path):
    stack = tmp_path / "stack.toml"
    stack.write_text('[defaults]\nchat = "parrot"\n')
    gateway = live_site.gateway("--stack", stack)
    async with open_call(gateway.url) as call, Client(live_site.nats) as client:
        await call.add(message("Hello there."))
        assert "has no speech" in str(await call.respond())
        stack.write_text('[defaults]\nchat = "talker"\n')
        while not await client.gather("omnibus.routing.apply", 0.5):
            pass
        assert audio_of(await call.respond())
    gateway.kill()
