"""What one body may cost the gateway, a pipeline and a thinker."""

import asyncio
import json
from functools import reduce

import msgpack
import pytest

from tests.support.bare import publisher
from tests.support.costly_bodies import (
    CASES,
    CHAT,
    HELLO,
    MIB,
    SPEECH,
    called_with,
    chat,
    chat_stack,
    data_uri,
    peak_memory,
    prepare,
    said,
    speech,
    tools,
)
from tests.support.processes import sync_http, wait_until

SMALL_BODY_MEMORY = 16 * MIB  # A small body of many values may take this much.


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with chat_stack(tmp_path_factory.mktemp("bodies")) as site:
        # A process's first request loads code, and a forked one copies pages.
        sync_http.post(site.front.url + CHAT, json=chat()).raise_for_status()
        sync_http.post(site.front.url + SPEECH, json=speech()).raise_for_status()
        yield site


@pytest.mark.parametrize("case", CASES)
async def test_a_request_costs_at_most_ten_times_its_size(stack, case):
    size, send = prepare(stack, case)
    with peak_memory(stack.parts) as growth:
        reply = await send()
    words = CASES[case][2]
    assert words in reply if words else "error" not in reply
    assert len(reply) < 10_000
    assert max(growth.values()) < max(10 * size, SMALL_BODY_MEMORY)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, lambda: chat(temperature="hot", padding="a" * 10 * MIB)),
        (CHAT, lambda: chat([{"role": "nobody", "content": "a" * 7 * MIB}])),
        (CHAT, lambda: said("a" * 7 * MIB)),
        (CHAT, lambda: said("a" * 7 * MIB) | {"stream": True, "model": "nobody"}),
        (CHAT, lambda: said("a" * 7 * MIB) | {"modalities": ["audio"]}),
        (SPEECH, lambda: speech(ref_audio=data_uri(7 * MIB))),
        (SPEECH, lambda: speech(ref_audio=data_uri(7 * MIB) + "A")),
    ],
    ids=["field", "message", "thinker", "no model", "pipeline", "speech worker", "base64"],
)
def test_a_refused_body_is_freed_at_once(stack, path, body):
    def refuse(times):
        for _ in range(times):
            assert sync_http.post(stack.front.url + path, content=content).status_code in (400, 404)

    content = json.dumps(body())
    refuse(2)  # A worker's allocator keeps some of what has been freed.
    before = {part: part.megabytes for part in stack.parts.values()}
    refuse(6)
    wait_until(lambda: all(part.megabytes < size + 25 for part, size in before.items()), 3)


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 1)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (2**64, "64 bits"),
        (-(2**63) - 1, "64 bits"),
        (float("nan"), "finite"),
        ({"\ud800": 1}, "surrogate"),
        (nested(300), "64 deep"),
    ],
    ids=["large", "small", "nan", "surrogate", "deep"],
)
@pytest.mark.parametrize(
    "field", ["tools", "tool_choice", "sampling_params_list", "guided_json", "extra_params"]
)
def test_a_value_that_cannot_be_passed_on_is_a_400(stack, field, value, words):
    path, body = CHAT, chat(**{field: [{"a": value}] if field == "sampling_params_list" else {"a": value}})
    if field == "tools":
        body = tools({"maximum": value})
    elif field == "extra_params":
        path, body = "/v1/images/generations", {"prompt": "A cat", field: {"a": value}}
    reply = sync_http.post(stack.front.url + path, content=json.dumps(body))
    error = reply.json()["error"]
    assert reply.status_code == 400
    assert words in error["message"]
    assert words == "64 deep" or error["param"] in (field, "a")


@pytest.mark.parametrize(
    "body",
    [
        chat(**{"\ud800": 1}),
        chat(logit_bias={"\ud800": "x"}),
        said([{"type": "\ud800"}]),
        called_with(json.dumps(nested(900)), 1),
        called_with("9" * 5000, 1),
    ],
    ids=["key", "inner key", "tag", "deep arguments", "long arguments"],
)
def test_other_values_that_cannot_be_read_or_quoted_are_a_400(stack, body):
    assert sync_http.post(stack.front.url + CHAT, content=json.dumps(body)).status_code == 400


@pytest.mark.parametrize(
    "value",
    [b"bytes", msgpack.ExtType(1, b""), float("inf"), nested(500)],
    ids=lambda value: type(value).__name__,
)
async def test_a_publisher_cannot_put_more_than_json_in_a_tool(stack, value):
    async with publisher(stack.nats) as bare:
        (error,) = await (await bare.call("thinker.qwen", tools({"a": value}))).rest()
    assert (error["code"], error["param"]) == ("invalid_request", "tools")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_large_body_may_be_in_any_encoding(stack, encoding):
    text = 'Zoë 😀 "said" \\ so.\n' * 100_000
    body = json.dumps(said(text) | {"model": "everything"}, ensure_ascii=False).encode(encoding)
    reply = await asyncio.to_thread(sync_http.post, stack.front.url + CHAT, content=body)
    assert reply.json()["choices"][0]["message"]["content"] == text


def test_the_longest_chat_passes_through_a_pipeline(stack):
    messages = [*HELLO, *called_with("{}", 1)["messages"][1:], *said("a b " * 9)["messages"] * 4094]
    reply = sync_http.post(stack.front.url + CHAT, json=chat(messages))
    assert "context is 32768" in reply.text
