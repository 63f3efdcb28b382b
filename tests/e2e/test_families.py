"""The frame models through HTTP, in real workers that recognise them by their files on a stand-in hub.

`omnibus serve` starts one of them with `omnibus worker`. The others share a second worker process.
"""

import base64
import shutil
import sys

import numpy as np
import openai
import pytest

from omnibus import Audio, Client
from omnibus.voice_continuity import VoiceContinuity
from omnibus_deploy.cli.long_text import split_passages
from tests.parity.recorded import distance_from_recording
from tests.support.families import BY_NAME, CASES, KINDS, each_kind, having
from tests.support.hub import hub
from tests.support.processes import Site, fork_omnibus, sync_http, wait_until
from tests.support.reference_audio import make_reference_audio
from tests.support.responses import speech_socket
from tests.support.sound import read_wav
from tests.support.speaking import difference
from tests.support.tts_stages import tiny_checkpoint

SERVED = having("http_case")
# These two stand for all in what the gateway and the voice store do. One only clones, and one also designs.
CLONER, DESIGNER = BY_NAME["Base"], BY_NAME["VoxCPM2"]
both_cloners = each_kind([CLONER, DESIGNER])


def model_of(kind):
    return "some/" + kind.name.replace(" ", "-")


def publish(kind, folder):
    """Return the hub repositories of a tiny checkpoint. A part that is published apart has its own."""
    checkpoint = shutil.copytree(tiny_checkpoint(kind), folder / kind.name)
    repositories = {model_of(kind): checkpoint}
    for path, name, published_path in kind.published_apart:
        repository = repositories.setdefault(name, folder / f"{kind.name} {name}")
        (repository / published_path).parent.mkdir(parents=True, exist_ok=True)
        (checkpoint / path).rename(repository / published_path)
        if not (config := repository / "config.json").exists():
            config.write_text("{}")
    return repositories


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    repositories = {name: files for kind in SERVED for name, files in publish(kind, folder).items()}
    with Site(folder) as site:
        with hub(repositories, folder / "mirror cache") as mirror:
            mirror.listed_commit = "2" * 40  # A mirror may list another commit than the one that it serves.
            stack = site.serve(model_of(CLONER), "--dtype", "float32", **mirror.environment)
        with hub(repositories, folder / "cache") as source:
            others = [model_of(kind) for kind in SERVED if kind is not CLONER]
            command = [sys.executable, "-m", "tests.support.multi_worker", stack.nats, *others]
            stack.shared_worker = site.spawn(command, "Serving", **source.environment).ready()
        wait_until(lambda: set(others) <= list_models(stack))
        yield stack


def list_models(stack):
    return {model["id"] for model in sync_http.get(f"{stack.url}/v1/models").json()["data"]}


def make_body(kind, **fields):
    body = CASES[kind.http_case][1] | {"model": model_of(kind)}
    if "ref_audio" in body:
        body["ref_audio"] = "data:audio/wav;base64," + base64.b64encode(body["ref_audio"]).decode()
    return body | fields


def post(stack, body):
    return sync_http.post(f"{stack.url}/v1/audio/speech", json=body)


def upload_voice(stack, name, audio, **form):
    form |= {"name": name, "consent": "given"}
    sync_http.post(
        f"{stack.url}/v1/audio/voices", data=form, files={"audio_sample": audio}
    ).raise_for_status()


def distance(response, kind):
    return distance_from_recording(read_wav(response.content)[0], kind.http_case)


async def speak_in_a_designed_voice(stack, text, **fields):
    async with (
        Client(stack.nats) as client,
        client.speak(model_of(DESIGNER), text, seed=1, **fields) as frames,
    ):
        return np.concatenate([frame.samples async for frame in frames if isinstance(frame, Audio)])


def test_every_frame_family_is_served_here():
    assert {kind.family for kind in SERVED} == {kind.family for kind in KINDS if kind.head}


@each_kind(SERVED)
def test_the_waveform_is_that_of_the_reference_implementation(stack, kind):
    response = post(stack, make_body(kind)).raise_for_status()
    assert distance(response, kind) < 1e-4
    assert response.headers["x-sample-rate"] == str(kind.sample_rate)
    assert "arning" not in stack.output + stack.shared_worker.output


@both_cloners
def test_a_stored_voice_equals_its_reference_audio_until_it_is_replaced(stack, kind):
    extra = make_body(kind, ref_audio=None, ref_text=None)
    named = {name: extra.pop(name) for name in ("model", "input")} | {
        "voice": "amy",
        "response_format": "wav",
    }
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused", max_retries=0) as sdk:
        upload_voice(stack, "Amy", CASES[kind.http_case][1]["ref_audio"], ref_text="Ah.")
        assert distance(sdk.audio.speech.create(**named, extra_body=extra), kind) < 1e-4
        assert distance(post(stack, make_body(kind, voice="amy", ref_audio=None, ref_text=" ")), kind) < 1e-4
        upload_voice(stack, "Amy", make_reference_audio(16_000, 2, pitch=220), ref_text="Ah.")
        assert distance(sdk.audio.speech.create(**named, extra_body=extra), kind) > 1e-2


@both_cloners
def test_a_request_may_supply_the_transcript_of_a_stored_voice(stack, kind):
    upload_voice(stack, "Bob", CASES[kind.http_case][1]["ref_audio"])
    assert distance(post(stack, make_body(kind, voice="bob", ref_audio=None)), kind) < 1e-4


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"model": model_of(CLONER), "voice": "ryan"}, "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice"),
        ({"model": model_of(DESIGNER), "speaker_embedding": [0.5]}, "`ref_audio`"),
    ],
)
def test_the_refusal_of_a_wrong_kind_of_voice_says_what_works(stack, fields, hint):
    response = post(stack, {"input": "Hi."} | fields)
    assert response.status_code == 400
    assert hint in response.json()["error"]["message"]


@both_cloners
def test_a_raw_stream_ends_cleanly_at_the_callers_limit(stack, kind):
    wav, raw = (
        post(stack, make_body(kind, max_new_tokens=2, response_format=name)) for name in ("wav", "pcm")
    )
    assert wav.headers["x-finish-reason"] == "length"
    assert raw.headers["transfer-encoding"] == "chunked"
    assert len(raw.content) == len(wav.content) - 44


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"task_type": "VoiceDesign", "instructions": "Old."}, "task_type"),
        ({"extra_params": {"top_k": 10**30}}, "extra_params"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"model": model_of(DESIGNER), "ref_audio": "", "ref_text": None}, "ref_audio"),
        ({"model": model_of(DESIGNER), "ref_audio": [], "ref_text": None}, "ref_audio"),
    ],
)
def test_a_bad_field_is_a_400_also_for_a_stream(stack, fields, param):
    response = post(stack, make_body(CLONER, stream=True, **fields))
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param


async def test_the_sentences_of_a_socket_keep_the_voice_of_the_first(stack):
    async with speech_socket(stack.url) as client:
        await client.send("session.config", model=model_of(DESIGNER), seed=1, split_granularity="sentence")
        await client.send("input.text", text="Good day. Go on.")
        await client.send("input.done")
        _, second = (read_wav(wav)[0] for wav in await client.until("session.done") if isinstance(wav, bytes))
    assert difference(second, await speak_in_a_designed_voice(stack, "Go on.", opening=["Good day."])) < 1e-4
    assert difference(second, await speak_in_a_designed_voice(stack, "Go on.")) > 1e-2


@each_kind([kind for kind in having("lasting_tags", SERVED) if kind.reference_rate][:1])
async def test_a_lasting_tag_holds_across_a_sockets_sentences_and_a_clients_requests(stack, kind):
    tag, fields = kind.lasting_tags[1], make_body(kind, max_new_tokens=3)
    del fields["input"]
    tagged, plain = (
        read_wav(post(stack, fields | {"input": text}).content)[0] for text in (f"{tag}Go.", "Go.")
    )
    assert difference(tagged, plain) > 1e-2
    async with speech_socket(stack.url) as client:
        await client.send("session.config", split_granularity="sentence", **fields)
        for text, expected in ((f"{tag}Hi. Go.", tagged), ("Go.", plain)):
            await client.send("input.text", text=text)
            await client.send("input.done")
            *_, last = (wav for wav in await client.until("session.done") if isinstance(wav, bytes))
            assert difference(read_wav(last)[0], expected) < 1e-4

    continuity, request = VoiceContinuity(), CASES[kind.http_case][1] | {"max_new_tokens": 3}
    del request["input"]
    async with Client(stack.nats) as client:
        for text in (f"{tag}Hi.", "So.", "Go."):
            async with continuity.speak(client, model_of(kind), text, **request) as frames:
                samples = np.concatenate(
                    [frame.samples async for frame in frames if isinstance(frame, Audio)]
                )
    assert difference(samples, tagged) < 1e-4


async def test_the_passages_of_a_long_file_keep_the_voice_of_the_first(stack, tmp_path):
    async def speak(text, **fields):
        return await speak_in_a_designed_voice(stack, text, instructions="Old.", **fields)

    text = "Good day.\n\n" + "* * *\n\n" * 125 + "Go on."
    first, second = split_passages(text)
    (tmp_path / "long.txt").write_text(text)
    flags = ["--model", model_of(DESIGNER), "--seed", 1, "--instructions", "Old.", "--nats", stack.nats]
    result = fork_omnibus("say", "--file", "long.txt", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    rest = read_wav((tmp_path / "speech.wav").read_bytes())[0][len(await speak(first)) :]
    assert difference(rest, await speak(second, opening=[first])) < 1e-4
    assert difference(rest, await speak(second)) > 1e-2
