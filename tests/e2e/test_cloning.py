"""Qwen3-TTS and VoxCPM2 through HTTP, from their own workers, which download them from a stand-in hub."""

import base64

import httpx
import numpy as np
import openai
import pytest
import websockets

from omnibus import Audio, Client
from omnibus_deploy.cli.long_text import split_passages
from tests.parity.recorded import CASES, CHECKPOINTS, FILE, STRIDE
from tests.support.hub import hub
from tests.support.processes import Site, run_omnibus
from tests.support.reference_audio import make_reference_audio
from tests.support.responses import SocketClient
from tests.support.sound import read_wav
from tests.support.speaking import difference

MODELS = {"Base": "some/qwen", "VoxCPM2": "some/vox"}
each_case = pytest.mark.parametrize("case", ["a clone", "a continuation"])


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cloning")
    repositories = {name: CHECKPOINTS[kind](folder / kind) for kind, name in MODELS.items()}
    with Site(folder) as site, hub(repositories, folder / "cache") as source:
        source.listed_commit = "2" * 40  # as on a mirror whose listing is not of the commit that it serves
        yield site.serve(*repositories, "--dtype", "float32", **source.environment)


def body(case, **fields):
    kind, request = CASES[case]
    uri = "data:audio/wav;base64," + base64.b64encode(request["ref_audio"]).decode()
    return request | {"model": MODELS[kind], "ref_audio": uri} | fields


def post(stack, request):
    return httpx.post(f"{stack.url}/v1/audio/speech", json=request, timeout=60)


def off_the_makers(wav, case):
    return difference(read_wav(wav)[0][::STRIDE], np.load(FILE)[case])


@each_case
def test_an_inline_sample_gives_the_waveform_of_the_makers(stack, case):
    response = post(stack, body(case))
    assert off_the_makers(response.content, case) < 1e-4
    assert response.headers["x-sample-rate"] == {"a clone": "24000", "a continuation": "48000"}[case]
    assert "arning" not in stack.output


@each_case
def test_so_does_a_stored_voice_until_it_is_replaced(stack, case):
    def upload(file):
        form = {"name": "Ann", "consent": "given", "ref_text": "Ah."}
        httpx.post(f"{stack.url}/v1/audio/voices", data=form, files={"audio_sample": file}).raise_for_status()

    def speak():
        extra = body(case, ref_audio=None, ref_text=None)
        named = {name: extra.pop(name) for name in ("model", "input")}
        with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused", max_retries=0) as sdk:
            return sdk.audio.speech.create(
                **named, voice="ann", response_format="wav", extra_body=extra
            ).content

    upload(CASES[case][1]["ref_audio"])
    assert off_the_makers(speak(), case) < 1e-4
    assert (
        off_the_makers(post(stack, body(case, voice="ann", ref_audio=None, ref_text=" ")).content, case)
        < 1e-4
    )
    upload(make_reference_audio(16_000, 2, pitch=220))
    assert off_the_makers(speak(), case) > 1e-2


@each_case
def test_a_request_may_say_what_a_stored_sample_says(stack, case):
    form, files = {"name": "Bob", "consent": "given"}, {"audio_sample": CASES[case][1]["ref_audio"]}
    httpx.post(f"{stack.url}/v1/audio/voices", data=form, files=files).raise_for_status()
    assert off_the_makers(post(stack, body(case, voice="bob", ref_audio=None)).content, case) < 1e-4


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"model": "some/qwen", "voice": "ryan"}, "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice"),
        ({"model": "some/vox", "speaker_embedding": [0.5]}, "`ref_audio`"),
    ],
)
def test_the_wrong_kind_of_voice_is_told_what_works(stack, fields, says):
    response = post(stack, {"input": "Hi."} | fields)
    assert (response.status_code, says in response.json()["error"]["message"]) == (400, True)


@each_case
def test_a_raw_stream_that_the_caller_cut_ends_well(stack, case):
    whole, raw = (post(stack, body(case, max_new_tokens=2, response_format=name)) for name in ("wav", "pcm"))
    assert (whole.headers["x-finish-reason"], raw.headers["transfer-encoding"]) == ("length", "chunked")
    assert len(raw.content) == len(whole.content) - 44


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"task_type": "VoiceDesign", "instructions": "Old."}, "task_type"),
        ({"extra_params": {"top_k": 10**30}}, "extra_params"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"model": "some/vox", "ref_audio": "", "ref_text": None}, "ref_audio"),
        ({"model": "some/vox", "ref_audio": [], "ref_text": None}, "ref_audio"),
    ],
)
def test_a_bad_field_is_a_400_also_for_a_stream(stack, fields, param):
    response = post(stack, body("a clone", stream=True, **fields))
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


async def invented(stack, text, **fields):
    async with (
        Client(stack.nats) as client,
        client.speak(MODELS["VoxCPM2"], text, seed=1, **fields) as frames,
    ):
        return np.concatenate([frame.samples async for frame in frames if isinstance(frame, Audio)])


async def test_the_sentences_of_a_socket_keep_the_voice_of_the_first(stack):
    async with websockets.connect(f"ws{stack.url[4:]}/v1/audio/speech/stream", max_size=None) as socket:
        line = SocketClient(socket)
        await line.send("session.config", model=MODELS["VoxCPM2"], seed=1, split_granularity="sentence")
        await line.send("input.text", text="Good day. Go on.")
        await line.send("input.done")
        _, second = (read_wav(wav)[0] for wav in await line.until("session.done") if isinstance(wav, bytes))
    assert difference(second, await invented(stack, "Go on.", opening=["Good day."])) < 1e-4
    assert difference(second, await invented(stack, "Go on.")) > 1e-2


async def test_so_do_the_passages_of_a_book(stack, tmp_path):
    text = "Good day.\n\n" + "* * *\n\n" * 150 + "Go on."
    (first, second), style = split_passages(text), {"instructions": "Old."}
    (tmp_path / "book.txt").write_text(text)
    flags = ["--model", MODELS["VoxCPM2"], "--seed", 1, "--instructions", "Old.", "--nats", stack.nats]
    assert run_omnibus("say", "--file", "book.txt", *flags, cwd=tmp_path).returncode == 0
    rest = read_wav((tmp_path / "speech.wav").read_bytes())[0][len(await invented(stack, first, **style)) :]
    assert difference(rest, await invented(stack, second, opening=[first], **style)) < 1e-4
    assert difference(rest, await invented(stack, second, **style)) > 1e-2
