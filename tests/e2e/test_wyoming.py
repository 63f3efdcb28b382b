"""The Wyoming server, as Home Assistant's integration calls it, with the library's own client."""

import asyncio
import json
import signal
import sys
from contextlib import AsyncExitStack

import numpy as np
import pytest
from wyoming.asr import Transcribe
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.event import Event
from wyoming.info import Describe, Info
from wyoming.ping import Ping
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop, SynthesizeVoice

from omnibus import Client
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.routing import ModelRouting
from omnibus_gateway.wyoming.events import Voice
from omnibus_gateway.wyoming.models import Models
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.piper.files import DEFAULT_VOICE, fetch
from tests.support.processes import OMNIBUS, Site, free_port, in_parallel, sync_http, wait_until
from tests.support.sound import samples_of, words_of
from tests.support.stand_ins import PCM

pytestmark = pytest.mark.real_weights
TONE = SynthesizeVoice("tone/plain")
COMMAND = "Turn on the kitchen light."
SPEECH_FORMAT = {"rate": 16_000, "width": 2, "channels": 1}
IMPATIENT = """
from omnibus.protocol import wire
from omnibus_deploy.cli.app import main
from omnibus_gateway.wyoming import session
session.IDLE_SECONDS = wire.STALL_SECONDS = 1
main()
"""
STACK = """
[models.piper]
[models.turns]  # A model may have the name of the service.
source = "openai/whisper-tiny"
[defaults]
speech = "piper"
[aliases.voices]
butler = "Nova"
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Real Piper and Whisper under `serve`, whose gateway is open and has a key, and two stand-ins."""
    with Site(folder := tmp_path_factory.mktemp("wyoming")) as site:
        (folder / "stack.toml").write_text(STACK)
        flags = ["--wyoming-port", port := free_port(), "--host", "0.0.0.0", "--api-key", "sesame"]
        stack, tone, _ = in_parallel(
            lambda: site.serve("stack.toml", "--nats", site.nats, *flags),
            lambda: site.stand_in("tone"),
            lambda: site.stand_in("mimic", "--name", "some/mimic"),
        )
        stack.port, stack.site, stack.tone = port, site, tone
        yield stack


def connect(server):
    return AsyncTcpClient("127.0.0.1", server.port, read_timeout=120)


def start_server(site, *arguments, program=OMNIBUS):
    command = [*program, "wyoming", "--nats", site.nats, "--port", port := free_port(), *arguments]
    server = site.spawn(command, "Listening", OMNIBUS_HOST="0.0.0.0").ready()
    server.port = port
    return server


async def send(client, *events):
    for event in events:
        await client.write_event(event if isinstance(event, Event) else event.event())


async def read_until(client, last):
    """Return the events up to one of the type `last`, or else up to the end of the connection."""
    events = []
    while event := await client.read_event():
        events.append(event)
        if event.type == last:
            break
    return events


async def ask(server, *events, until=None):
    async with connect(server) as client:
        await send(client, *events)
        return await read_until(client, until)


async def speak(server, text, voice=None, **fields):
    start, *chunks, stop = await ask(server, Synthesize(text, voice, **fields), until="audio-stop")
    assert (start.type, stop.type) == ("audio-start", "audio-stop")
    return AudioStart.from_event(start), audio_of(chunks)


def audio_of(events):
    return b"".join(event.payload for event in events if event.type == "audio-chunk")


async def running_jobs(stack):
    async with Client(stack.site.nats) as client:
        while not (cards := [card for card in await client.discover() if card.name == "tone"]):
            pass
    return cards[0].load.running + cards[0].load.paused


async def test_serve_also_runs_turn_detection_and_keeps_wyoming_on_loopback(stack):
    (server,) = [child for child in stack.system.children() if "wyoming" in child.cmdline()]
    assert {link.laddr.ip for link in server.net_connections() if link.status == "LISTEN"} == {"127.0.0.1"}
    assert f"--api-key does not guard Wyoming's port {stack.port}" in stack.output
    async with Client(stack.site.nats) as client:
        workers = {(card.stage, card.name) for card in await client.discover(1)}
    assert {("turns", "detect"), ("transcriber", "turns")} <= workers


async def test_the_first_program_has_every_voice_and_an_upload_speaks_on_the_model_that_can_use_it(stack):
    upload = {"name": "Mine", "consent": "yes", "speaker_embedding": "[0.5, 0.25, -0.25, -0.5]"}
    key = {"Authorization": "Bearer sesame"}
    sync_http.post(f"{stack.url}/v1/audio/voices", data=upload, headers=key).raise_for_status()
    expected = [
        "piper/en_US-ljspeech-medium",
        "some/mimic/builtin",
        "some/mimic/Mine",
        "tone/plain",
        "tone/Nova",
    ]
    for _ in range(20):  # On a busy machine, a worker may miss a round of discovery.
        info = Info.from_event((await ask(stack, Describe(), until="info"))[0])
        if len(info.tts[0].voices) >= len(expected):
            break
    (tts,), (asr,) = info.tts, info.asr
    assert [(voice.name, voice.languages, voice.installed) for voice in tts.voices] == [
        (name, ["en"], True) for name in expected
    ]
    assert tts.installed and tts.supports_synthesize_streaming
    assert asr.installed and asr.supports_transcript_streaming
    assert {"en", "de", "nb"} < set(asr.models[0].languages)
    _, audio = await speak(stack, "a", SynthesizeVoice("some/mimic/Mine"))
    assert np.frombuffer(audio, "<i2")[-4:] / 32767 == pytest.approx([0.5, 0.25, -0.25, -0.5], abs=0.01)


async def test_a_text_with_no_voice_is_spoken_by_the_default_model(stack):
    start, audio = await speak(stack, COMMAND)
    assert (start.rate, start.width, start.channels) == (22_050, 2, 1)
    assert 1 < len(audio) / 2 / 22_050 < 3
    assert np.frombuffer(audio, "<i2").max() > 3000


async def test_speech_is_transcribed_twice_on_one_connection(stack):
    async with Client(stack.site.nats) as client:  # Wyoming has no seed, and Whisper mishears some takes.
        samples = await samples_of(client.speak("piper", COMMAND, seed=1, sample_rate=16_000, dtype="int16"))
    start, audio = AudioStart(**SPEECH_FORMAT), samples.tobytes()
    chunks = [AudioChunk(16_000, 2, 1, audio[at : at + 2048]) for at in range(0, len(audio), 2048)]
    async with connect(stack) as client:
        for opening in ([Transcribe(language="en", transcript_names=["kitchen"])], []):
            await send(client, *opening, start, *chunks, AudioStop())
            first, *partial, whole, last = await read_until(client, "transcript-stop")
            assert [first.type, whole.type, last.type] == [
                "transcript-start",
                "transcript",
                "transcript-stop",
            ]
            assert words_of(whole.data["text"]) == words_of(COMMAND)
            assert (partial[-1].data["text"], whole.data["language"]) == (whole.data["text"], "en")


async def test_a_voice_is_found_by_its_bare_name_an_alias_or_its_language(stack):
    assert (await speak(stack, "a", SynthesizeVoice("PLAIN")))[1] == PCM
    assert await speak(stack, "a", SynthesizeVoice("butler")) == await speak(
        stack, "a", SynthesizeVoice("tone/Nova")
    )
    assert (await speak(stack, "a", SynthesizeVoice(language="en_GB")))[0].rate == 22_050
    assert (await speak(stack, "<speak><sub alias='a b'>c</sub></speak>", TONE, text_format="ssml"))[
        1
    ] == 2 * PCM


async def test_streamed_text_is_spoken_before_its_end_and_only_once(stack):
    async with connect(stack) as client:
        await send(client, SynthesizeStart(TONE), SynthesizeChunk("One tw"), SynthesizeChunk("o. Three"))
        events = await read_until(client, "audio-chunk")
        await send(client, Event("select-program", {"name": "Omnibus"}), Ping("here"), SynthesizeChunk("."))
        await send(client, Synthesize("One two. Three.", TONE), SynthesizeStop())
        events += await read_until(client, "synthesize-stopped")
    assert [event.data for event in events if event.type == "pong"] == [{"text": "here"}]
    others = [event.type for event in events if event.type not in ("audio-chunk", "pong")]
    assert others == ["audio-start", "audio-stop", "synthesize-stopped"]
    assert audio_of(events) == 3 * PCM


async def test_a_recording_with_no_audio_has_an_empty_transcript(stack):
    events = await ask(stack, AudioStart(**SPEECH_FORMAT), AudioStop(), until="transcript")
    assert events[-1].data["text"] == ""


async def test_a_streamed_text_with_no_words_ends_well(stack):
    events = await ask(stack, SynthesizeStart(), SynthesizeStop(), until="synthesize-stopped")
    assert [event.type for event in events][-2:] == ["audio-stop", "synthesize-stopped"]


async def test_a_hang_up_stops_a_job_that_is_sending_nothing(stack):
    async with connect(stack) as client:
        await send(client, Synthesize("occupy", TONE))
        await read_until(client, "audio-chunk")
        assert await running_jobs(stack) == 1
    async with asyncio.timeout(30):
        while await running_jobs(stack):
            pass


CHUNK = AudioChunk(**SPEECH_FORMAT, audio=bytes(2**20))


@pytest.mark.parametrize(
    ("events", "code", "says"),
    [
        ([Synthesize("a fail", TONE)], "internal", ""),
        ([Synthesize("runaway", TONE)], "internal", "limit of length"),
        ([Synthesize("a", SynthesizeVoice("tone/nobody"))], "unknown_voice", "Nova, plain"),
        ([Synthesize("a", SynthesizeVoice(language="de"))], "unsupported", "No voice speaks 'de'"),
        ([Synthesize("a" * 100_001)], "invalid_request", "100000"),
        ([SynthesizeStart(TONE), *[SynthesizeChunk(" " * 60_000)] * 2], "invalid_request", "100000"),
        ([SynthesizeStart(TONE), AudioStop()], "invalid_request", "`audio-stop` is out of order"),
        ([SynthesizeChunk("a")], "invalid_request", "`synthesize-chunk` is out of order"),
        ([Event("synthesize", {"text": 1})], "invalid_request", "text:"),
        ([Transcribe("nope"), CHUNK, AudioStop()], "model_not_found", "Choose from"),
        ([Transcribe(language="tlh"), CHUNK, AudioStop()], "unsupported", "language"),
        ([AudioStart(0, 2, 1)], "invalid_request", "rate:"),
        ([AudioStart(8000, 2, 1), CHUNK], "invalid_request", "Keep one `rate`"),
        ([AudioStart(**SPEECH_FORMAT), *[CHUNK] * 9], "too_large", "8,388,608"),
        ([AudioChunk(**SPEECH_FORMAT, audio=bytes(2**20 + 1))], "too_large", "1,048,576"),
        ([Event("x" * 2**21)], "too_large", "1,048,576"),
        ([Event(["describe"])], "invalid_request", "JSON object"),
    ],
)
async def test_a_failure_is_an_error_event_and_then_the_end_of_the_connection(stack, events, code, says):
    *before, error = await ask(stack, *events)
    assert (error.type, error.data["code"]) == ("error", code)
    assert says in error.data["text"]
    assert not {"audio-stop", "transcript"} & {event.type for event in before}
    assert "[Wyoming server] Traceback" not in stack.output


async def test_a_refusal_is_logged_with_its_code_field_and_model(stack):
    await ask(stack, Synthesize("a", SynthesizeVoice("tone/nobody")))
    wait_until(lambda: "code=unknown_voice param=voice model=tone" in stack.output)


async def test_the_body_of_a_web_pages_post_is_not_read_as_events(stack):
    body = "\n" + json.dumps({"type": "ping"}) + "\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", stack.port)
    writer.write(f"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    answer = await reader.read()
    writer.close()
    assert b"not HTTP" in answer
    assert b"pong" not in answer


async def test_connections_are_limited_in_number_and_a_stop_finishes_the_request_under_way(stack):
    server = start_server(stack.site)
    assert "Warning" not in server.output
    async with AsyncExitStack() as connections:
        busy, *idle = [await connections.enter_async_context(connect(server)) for _ in range(64)]
        for client in idle:
            await send(client, Ping())
            await read_until(client, "pong")
        assert (await ask(server, Describe()))[0].data["code"] == "overloaded"
        with stack.tone.holding():
            await send(busy, Synthesize("a hold", TONE))
            events = await read_until(busy, "audio-chunk")
            server.signal(signal.SIGTERM)
            assert await idle[0].read_event() is None
        events += await read_until(busy, None)
    assert (audio_of(events), events[-1].type) == (2 * PCM, "audio-stop")
    assert server.popen.wait(30) == 0
    assert "Traceback" not in server.output


async def test_an_open_server_warns_describes_no_half_started_stack_and_drops_stalled_clients(stack):
    server = start_server(
        stack.site, "--host", "0.0.0.0", "--stack", "default", program=[sys.executable, "-c", IMPATIENT]
    )
    assert "Wyoming has no keys" in server.output
    assert "whisper" in (await ask(server, Describe()))[0].data["text"]
    for events in ([], [SynthesizeStart(TONE)]):
        assert (await ask(server, *events))[-1].data["code"] == "caller_stalled"
    async with connect(server) as client:
        await send(client, Synthesize("a. " * 10_000, TONE))
        wait_until(lambda: "outcome=cancelled" in server.output, 40)


def two_languages(folder):
    """Make a folder of two Piper voices, which differ only in the language that they state."""
    folder.mkdir()
    files = fetch(ModelSpec("piper", "piper"))[DEFAULT_VOICE]
    for name, code in (("first", "en_US"), ("second", "de_DE")):
        (folder / f"{name}.onnx").symlink_to(files.graph)
        config = json.loads(files.config.read_text()) | {"language": {"code": code}}
        (folder / f"{name}.onnx.json").write_text(json.dumps(config))
    return folder


async def test_a_language_chooses_among_the_voices_of_a_model_and_among_transcribers(stack):
    stack_file = stack.site.folder / "voices.toml"
    stack_file.write_text(f"[models.two]\nsource = '{two_languages(stack.site.folder / 'two')}'")
    workers = in_parallel(
        lambda: stack.site.worker("two", "--stack", stack_file), lambda: stack.site.stand_in("everything")
    )
    async with Client(stack.site.nats) as client:
        # The default transcriber lists no language.
        models = Models(client, Catalog(client, ModelRouting(defaults={"transcription": "everything"})))
        assert await models.find_voice(Voice(language="de-DE")) == ("two", "second")
        voices = Info.from_event(await models.describe()).tts[0].voices
        assert [voice.languages for voice in voices if voice.name.startswith("two/")] == [["en"], ["de"]]
        assert await models.find_transcriber("", None) == "everything"
        assert await models.find_transcriber("", "de") == "turns"
    for worker in workers:
        worker.kill()
