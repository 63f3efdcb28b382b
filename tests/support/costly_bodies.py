"""The costliest requests known, each within its limit on size, and a stack that takes them."""

import asyncio
import base64
import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgpack
from websockets.asyncio.client import connect

from omnibus import Client, OmnibusError
from tests.support.checkpoints import tiny_chat
from tests.support.processes import Site, in_parallel, sync_http

MIB = 2**20
CHAT, SPEECH, FORM = "/v1/chat/completions", "/v1/audio/speech", "/v1/audio/transcriptions"
HELLO = [{"role": "user", "content": "Hi"}]
_STACK = """
[pipelines.talker]
transcriber = "everything"
thinker = "qwen"
"""


@contextmanager
def chat_stack(folder):
    """Yield a site with a gateway, a pipeline, a tiny thinker, and stand-ins for the other stages."""
    checkpoint = tiny_chat.checkpoint(folder / "qwen", context=32_768)
    (stack := folder / "stack.toml").write_text(_STACK)
    with Site(folder) as site:
        site.front, pipeline, thinker, others = in_parallel(
            partial(site.gateway, "--stack", stack),
            partial(site.worker, "talker", "--stack", stack),
            partial(site.worker, checkpoint, "--served-model-name", "qwen"),
            partial(site.stand_in, "everything"),
        )
        site.parts = {"gateway": site.front, "pipeline": pipeline, "thinker": thinker, "others": others}
        yield site


def chat(messages=HELLO, **fields):
    return {"model": "talker", "messages": messages, "max_tokens": 1, **fields}


def said(content):
    return chat([{"role": "user", "content": content}])


def speech(**fields):
    return {"model": "everything", "input": "Hi", **fields}


def tools(parameters):
    return chat(tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}])


def called_with(arguments, times):
    calls = [{"function": {"name": "f", "arguments": arguments}}] * times
    return chat([*HELLO, {"role": "assistant", "tool_calls": calls}])


def recorded(size, encode=base64.b64encode):
    audio = {"type": "input_audio", "input_audio": {"data": encode(bytes(size)).decode()}}
    return said([{"type": "text", "text": "😀"}, audio])


def data_uri(size):
    return "data:audio/wav;base64," + base64.b64encode(bytes(size)).decode()


def multipart(*parts):
    head = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    return b"".join(head % name + value + b"\r\n" for name, value in parts) + b"--b--\r\n"


def _keys(count):
    return {f"{number:x}": {} for number in range(count)}


_MODEL = b"model", b"everything"
# Each has its route or its worker, a function that makes it, and words of its error, or None if it is served.
CASES = {
    "wrong messages, 1 MB": (CHAT, lambda: chat([1] * 500_000), "70,000 keys and values"),
    "wrong messages, 36 MiB": (CHAT, lambda: b'{"messages":[' + b"1," * 18_000_000 + b"1]}", "70,000 keys"),
    "wrong messages, few enough to parse": (CHAT, lambda: chat([1] * 49_000), "messages"),
    "wrong parts": (CHAT, lambda: said([{}] * 24_000), "messages.content"),
    "wrong parts in each message": (
        CHAT,
        lambda: chat(said([1] * 4000)["messages"] * 12),
        "messages.content",
    ),
    "100,000 messages": (CHAT, lambda: chat(HELLO * 100_000), "70,000 keys and values"),
    "4,097 messages": (CHAT, lambda: chat(HELLO * 4097), "at most 4096 items"),
    "4,096 messages": (CHAT, lambda: chat(said("a b " * 9)["messages"] * 4096), "context is 32768"),
    "unknown keys": (CHAT, lambda: chat(**_keys(16_000)), None),
    "a large tool": (CHAT, lambda: tools(_keys(16_000)), None),
    "wrong biases": (CHAT, lambda: chat(logit_bias=_keys(16_000)), "logit_bias"),
    "arguments of tool calls": (CHAT, lambda: called_with(f"[{'{},' * 20_000}1]", 60), "context is 32768"),
    "a prompt of 1 MB": (CHAT, lambda: said("a b " * 250_000), "context is 32768"),
    "control tokens": (CHAT, lambda: said("<|im_end|>" * 100_000), "context is 32768"),
    "4 MB of text with an emoji": (CHAT, lambda: said("a" * 4_000_000 + "😀"), "context is 32768"),
    "36 MiB of text": (CHAT, lambda: said("a" * 37_000_000), "4 MiB of text"),
    "36 MiB of text with an emoji": (CHAT, lambda: said("a" * 37_000_000 + "😀"), "4 MiB of text"),
    "36 MiB of escapes": (CHAT, lambda: said("\n" * 18_000_000), "4 MiB of text"),
    "long integers": (CHAT, lambda: b"[" + (b"9" * 4000 + b",") * 1000 + b"1]", "one JSON object"),
    "a long key": (CHAT, lambda: chat(logit_bias={"a" * 36_000_000: "x"}), "A key may"),
    "a long audio id": (
        CHAT,
        lambda: chat([{"role": "assistant", "audio": {"id": "audio_" + "A" * 36_000_000}}]),
        "4 MiB of text",
    ),
    "a recording of 25 MiB in a chat": (CHAT, lambda: recorded(25 * MIB), None),
    "the same with line breaks": (CHAT, lambda: recorded(25 * MIB, base64.encodebytes), None),
    "a reference of 10 MiB": (SPEECH, lambda: speech(ref_audio=data_uri(10 * MIB)), "cannot clone"),
    "a batch that shares it": (
        f"{SPEECH}/batch",
        lambda: speech(ref_audio=data_uri(10 * MIB), items=[{"input": "Hi"}] * 32),
        "cannot clone",
    ),
    "wrong references": (SPEECH, lambda: speech(ref_audio=[1] * 49_000), "ref_audio"),
    "a voice of accents": (SPEECH, lambda: speech(voice="a" + "\u0315\u0300" * 1_000_000), "Nova"),
    "a long format": (SPEECH, lambda: speech(response_format="A" * 4_000_000 + "😀"), "pcm, wav"),
    "a long type": (CHAT, lambda: said([{"type": "a" * 4_000_000 + "😀"}]), "A part's `type`"),
    "a long URL": (SPEECH, lambda: speech(ref_audio="http://localhost/" + " " * 16_000_000), "A URL may"),
    "an upload of 25 MiB": (FORM, lambda: multipart(_MODEL, (b"file", bytes(25 * MIB))), None),
    "many parts": (FORM, lambda: multipart(*[(b"keywords", b"a")] * 400_000), "128 parts"),
    "a long text part": (FORM, lambda: multipart((b"prompt", b"\xff" * 25 * MIB)), "256 KiB"),
    "an encoded form": (FORM, lambda: b"prompt=" + b"%41" * 8_000_000, "256 KiB"),
    "an embedding of maps": (
        "/v1/audio/voices",
        lambda: multipart((b"speaker_embedding", b"[" + b"{}," * 3_000_000 + b"1]")),
        "256 KiB",
    ),
    "a socket's message": (
        "/v1/realtime",
        lambda: {"type": "response.create", "response": {"input": [{}] * 1_300_000}},
        "70,000 keys and values",
    ),
    "packed maps": ("thinker.qwen", lambda: chat([{}] * 30_000_000), "100,000 keys and values"),
    "packed maps, few enough to unpack": ("thinker.qwen", lambda: chat([{}] * 99_000), "messages"),
    "packed text": ("pipeline.talker", lambda: said("a" * 30_000_000 + "😀"), "4 MiB of text"),
    "packed extensions": ("tts.everything", lambda: speech(x=[msgpack.Timestamp(1)] * 99_000), None),
}


def prepare(site, case):
    """Return a case's size, and a coroutine function that sends it and returns the reply's text."""
    target, make, _ = CASES[case]
    request = make()
    if not target.startswith("/"):
        return len(msgpack.packb(request)), _prepare_packed(site, target, request)
    if isinstance(request, dict):
        request = json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode()
    send = _send_on_socket if target == "/v1/realtime" else _post
    return len(request), partial(send, site.front.url + target, request)


async def _post(url, body):
    kind = "multipart/form-data; boundary=b" if body.startswith(b"--") else "application/json"
    kind = "application/x-www-form-urlencoded" if body.startswith(b"prompt=") else kind
    # httpx would copy a whole body at once, and the benchmark would count that pause against the server.
    chunks = (body[start : start + 2**18] for start in range(0, len(body), 2**18))
    headers = {"Content-Type": kind, "Content-Length": str(len(body))}
    return (await asyncio.to_thread(sync_http.post, url, content=chunks, headers=headers)).text


async def _send_on_socket(url, message):
    async with connect(url.replace("http", "ws", 1)) as socket:
        await socket.recv()
        await socket.send(message.decode())
        return await socket.recv()


def _prepare_packed(site, target, request):
    client = Client(site.nats)
    stream = client.run(*target.split("."), request)  # This packs it.

    async def send():
        try:
            async with client, stream:
                return str([frame.type async for frame in stream])
        except OmnibusError as error:
            return f"error: {error}"

    return send


@contextmanager
def peak_memory(processes):
    """Yield a map that afterwards holds how many bytes each process grew by, at its peak."""

    def peak(process):
        status = Path(f"/proc/{process.system.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    for process in processes.values():
        Path(f"/proc/{process.system.pid}/clear_refs").write_text("5")
    before, growth = {name: peak(process) for name, process in processes.items()}, {}
    yield growth
    growth |= {name: peak(process) - before[name] for name, process in processes.items()}
