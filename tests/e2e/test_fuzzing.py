"""Each parser of ours gives a result or its own clear error, whatever it is fed."""

import asyncio
import io
import json
import zipfile
from contextlib import suppress

import httpx
import msgpack
import pytest
import schemathesis
import websockets.sync.client
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from PIL import Image
from schemathesis.checks import not_a_server_error

from omnibus import ChatRequest, OmnibusError
from omnibus.errors import SetupError, validate_fields
from omnibus.protocol import wire
from omnibus.protocol.requests.voices import blend_parts
from omnibus.transport.broker_url import BrokerUrl
from omnibus.transport.exchange import _parse_frame
from omnibus_deploy.bench import loadgen
from omnibus_deploy.cli import text_file, voice_backups
from omnibus_deploy.stack.config import SHIPPED_STACKS_DIR, Stack
from omnibus_gateway.client_secrets import ClientSecrets
from omnibus_gateway.dispatch.media import MediaFetcher, decode_data_uri
from omnibus_gateway.policy import Policy
from omnibus_gateway.responses.chat import decode_audio_id
from omnibus_gateway.routes import chat, transcriptions, voices
from omnibus_services.media.image_io import read_image
from omnibus_services.media.reference_audio import check_reference_audio
from omnibus_services.omni.hyperclovax.routing import OmniOutputParser
from omnibus_services.runtime.reply_channel import ReplyChannel
from omnibus_services.text.english.speller import normalize_english
from omnibus_services.text.languages import language_code
from omnibus_services.text.markdown import strip_markdown
from omnibus_services.thinker.output_parser import THINK_TAG, TOOL_CALL_TAG, OutputParser
from omnibus_services.transcriber.chunker import AudioChunker
from omnibus_services.tts.profiles import MANIFEST, load_profiles
from tests.support.fuzzing import made_of, mutated, prose, shaped_like
from tests.support.processes import Site, in_parallel
from tests.support.recordings import hum, saved
from tests.support.responses import DELTA, WAV

pytestmark = pytest.mark.slow

FORM = httpx.Request(
    "POST",
    "http://a",
    data={"name": "a", "speaker_embedding": "[1]", "stream": "1"},
    files={"file": b"x"},
    headers={"content-type": "multipart/form-data; boundary=b"},
)
PARTS = [
    {"type": "text", "text": "a"},
    {"type": "input_audio", "input_audio": {"data": "AAAA"}},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
]
CALLS = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}
]
CHAT = {
    "messages": [
        {"role": "user", "content": PARTS},
        {"role": "assistant", "audio": {"id": "audio_ME======"}, "tool_calls": CALLS},
    ],
    "tools": TOOLS,
    "extra_body": {"width": 8, "height": 8},
    "sampling_params_list": [{"top_k": 1}],
}
SECRETS = ClientSecrets(["key"])
FRAMES = [
    {"type": "audio", "seq": 0, "sample_rate": 1, "samples": {"dtype": "int16", "shape": [1], "data": b"ab"}},
    {"type": "part", "seq": 0, "data": b"a", "last": True},
    {"type": "input", "seq": 0, "codes": [1]},
]
packed_frames = mutated(*map(msgpack.packb, FRAMES)) | st.one_of(map(shaped_like, FRAMES)).map(msgpack.packb)
recordings = mutated(*(saved(hum(1.1, 8000), 8000, kind) for kind in ("wav", "flac", "ogg", "mp3")))
tagged = made_of(
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<",
    "f\n",
    '{"name": "f", "arguments": ',
    "{}",
    "}",
    "[",
    "<arg_key>a</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "STOP",
)


def encode_picture(kind):
    Image.linear_gradient("L").resize((8, 8)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def make_backup():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("0.json"), "{}")
    return file.getvalue()


def read_through(reader, text):
    for letter in text:
        reader.feed(letter)
    reader.feed("", last=True)


def in_a_file(parse, name="file"):
    def parse_file(data, folder):
        (folder / name).write_bytes(data)
        parse(folder / name)

    return parse_file


def parse_chat(fields):
    body = validate_fields(chat.ChatBody, fields)
    chat._media_uris(body.messages)
    chat._build_request(body, {})


async def measure_reply(body):
    kind = "text/event-stream" if b"data:" in body else "audio/wav"
    transport = loadgen.httpx2.MockTransport(
        lambda _: loadgen.httpx2.Response(200, content=body, headers={"content-type": kind})
    )
    async with loadgen.httpx2.AsyncClient(transport=transport) as http:
        await loadgen._measure_request(http, loadgen.Target("http://a", {}, {}, 1, 1), "a", 0)


PARSERS = {
    "replies": (packed_frames, lambda data: _parse_frame(wire.unpack(data))),
    "control messages": (
        packed_frames,
        lambda data: ReplyChannel(None, "", "", None, None, None)._handle_message(wire.unpack(data), 1),
    ),
    "chats": (shaped_like(CHAT), parse_chat),
    "voice forms": (
        mutated(FORM.read()),
        lambda body: voices._parse_upload(FORM.headers["content-type"], body),
    ),
    "transcription forms": (
        mutated(FORM.read()),
        lambda body: transcriptions._parse_form(FORM.headers["content-type"], body),
    ),
    "data URIs": (made_of("data:", ";base64", ",", "AAAA", "="), lambda uri: decode_data_uri(uri, "f")),
    # With no domain allowed, nothing is fetched.
    "media URLs": (
        st.tuples(
            st.sampled_from(["http://", "file:"]), made_of("/", "[", "]", ":", "@", "%00", "xn--", "..")
        ).map("".join),
        lambda url: asyncio.run(MediaFetcher(Policy()).fetch([url], "f", 1)),
    ),
    "audio ids": (made_of("ME======", "7777777Y", "A").map("audio_".__add__), decode_audio_id),
    "client secrets": (
        mutated(SECRETS.create("key", {"instructions": "a"}, 2**40).encode()),
        lambda secret: SECRETS.redeem(secret.decode("latin-1")),
    ),
    "broker URLs": (
        made_of("nats://", "a", ":", "@", ",", "[", "]", "?", "&", "inbox=", "replicas=", "1", "%"),
        BrokerUrl.parse,
    ),
    "English": (prose, normalize_english),
    "Markdown": (prose, strip_markdown),
    "languages": (made_of("en", "-", "French", " "), language_code),
    "blends": (made_of("a", "+", "(", ")", "1", ".", "0", "9" * 400), blend_parts),
    "a thinker's tags": (
        tagged,
        lambda text: read_through(OutputParser(["STOP"], [THINK_TAG, TOOL_CALL_TAG], None, False), text),
    ),
    "an omni thinker's tags": (
        tagged,
        lambda text: read_through(
            OmniOutputParser(ChatRequest(messages=[{"role": "user", "content": "a"}], tools=TOOLS), None),
            text,
        ),
    ),
    "reference audio": (recordings, check_reference_audio),
    "recordings": (recordings, AudioChunker),
    "pictures": (
        mutated(*map(encode_picture, ("png", "jpeg", "gif", "webp", "tiff", "bmp"))),
        lambda file: read_image(file, "f"),
    ),
    "other servers' audio": (
        mutated(WAV + bytes(8), DELTA),
        lambda body: asyncio.run(measure_reply(body)),
    ),
}
FILE_PARSERS = {
    "stack files": (
        mutated(*(path.read_bytes() for path in sorted(SHIPPED_STACKS_DIR.iterdir()))),
        in_a_file(Stack.read),
    ),
    "text files": (
        st.binary() | mutated("Zoë said so. ".encode("utf-16") * 9),
        in_a_file(text_file.read_text_file),
    ),
    "backups": (mutated(make_backup()), in_a_file(voice_backups.find_voices)),
    "profiles": (
        shaped_like({"schema_version": 1, "model_type": "m", "voices": {"a": {"file": "a"}}}).map(
            lambda m: json.dumps(m).encode()
        ),
        in_a_file(lambda path: load_profiles(path.parent, "m", str), MANIFEST),
    ),
}


@pytest.mark.parametrize("name", [*PARSERS, *FILE_PARSERS])
def test_a_parser_raises_only_our_own_errors(name, tmp_path):
    inputs, parse = (PARSERS | FILE_PARSERS)[name]

    @given(inputs)
    def run(given_input):
        with suppress(OmnibusError, SetupError):
            parse(given_input, *([tmp_path] if name in FILE_PARSERS else []))

    run()


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    """A worker of every kind, so that a request that passes the gateway's checks is answered."""
    with Site(tmp_path_factory.mktemp("fuzzing")) as site:
        gateway, *_ = in_parallel(
            site.gateway,
            lambda: site.serve("voices", "--nats", site.nats),  # This has a manager too.
            lambda: site.stand_in("everything"),
        )
        yield gateway
    assert "Traceback" not in gateway.output


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_nothing_that_the_openapi_schema_suggests_or_forbids_gets_a_5xx(front, mode):
    schema, statuses = schemathesis.openapi.from_url(f"{front.url}/docs/openapi.json"), set()
    operations = [each.ok() for each in schema.get_all_operations()]
    for operation in (each for each in operations if each.body or each.query or each.path_parameters):

        @settings(max_examples=settings().max_examples // 6)
        @given(operation.as_strategy(generation_mode=mode))
        def run(case):
            statuses.add(case.call_and_validate(checks=[not_a_server_error]).status_code)

        with suppress(Unsatisfiable):  # Nothing is forbidden where a route takes any text.
            run()
    assert {200, 400} <= statuses


OUTPUT = {"output": {"format": {"type": "audio/pcm", "rate": 8000}, "voice": "plain", "speed": 1}}
EVENTS = {
    "/v1/realtime": [
        {"type": "session.update", "session": {"audio": OUTPUT, "instructions": "a"}},
        {
            "type": "response.create",
            "response": {"input": [{"content": [{"type": "input_text", "text": "a"}]}], "audio": OUTPUT},
        },
        {"type": "response.cancel", "response_id": "a"},
    ],
    "/v1/realtime?model=everything": [
        {
            "type": "session.update",
            "session": {
                "output_modalities": ["text"],
                "tools": [{"type": "function", "name": "a", "parameters": {}}],
                "truncation": {"type": "retention_ratio", "retention_ratio": 0.5},
                "audio": {"input": {"format": {"rate": 8000}, "transcription": {}, "turn_detection": None}},
            },
        },
        {"type": "input_audio_buffer.append", "audio": "AAAA" * 2000},
        {"type": "input_audio_buffer.commit"},
        {"type": "input_audio_buffer.clear"},
        {
            "type": "conversation.item.create",
            "item": {"id": "a", "role": "user", "content": [{"type": "input_audio", "audio": "AAAA"}]},
            "previous_item_id": "root",
        },
        {
            "type": "conversation.item.create",
            "item": {"type": "function_call", "call_id": "a", "name": "a", "arguments": "{}"},
        },
        {"type": "conversation.item.truncate", "item_id": "a", "content_index": 0, "audio_end_ms": 1},
        {"type": "conversation.item.delete", "item_id": "a"},
        {"type": "response.create", "response": {"input": [{"type": "item_reference", "id": "a"}]}},
        {"type": "response.create", "response": {"conversation": "none", "max_output_tokens": 1}},
    ],
    "/v1/audio/speech/stream": [
        {"type": "session.config", "voice": "plain", "split_granularity": "clause"},
        {"type": "input.text", "text": "a, b"},
        {"type": "input.done"},
    ],
}


@pytest.mark.parametrize("path", EVENTS)
def test_a_socket_outlives_any_event(front, path):
    with websockets.sync.client.connect(f"ws://127.0.0.1:{front.port}{path}", max_queue=None) as socket:
        socket.send(json.dumps(EVENTS[path][0]))

        @given(st.one_of(map(shaped_like, EVENTS[path])))
        def send(event):
            socket.send(json.dumps(event))

        send()
        socket.send('{"type": "the last"}')
        while "the last" not in str(socket.recv(30)):
            pass
