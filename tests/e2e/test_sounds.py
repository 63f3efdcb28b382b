"""/v1/audio/generate, on a stack that has no other model, started as vLLM-Omni's users start one."""

import asyncio
import base64
import subprocess

import numpy as np
import pytest
from playwright.async_api import expect

from omnibus import Client
from tests.support.bare import publisher
from tests.support.browser import panel_of, playground, screenshot, tabs_of
from tests.support.checkpoints import tiny_diffusion
from tests.support.checkpoints.tiny_diffusion import RATE
from tests.support.hub import hub
from tests.support.openapi import SOUNDS, send_examples
from tests.support.processes import Site, fork_omnibus, free_port, run_omnibus
from tests.support.recordings import hum, saved
from tests.support.responses import MEDIA_TYPES, events
from tests.support.sound import decode, read_wav, samples_of

MODEL = "stabilityai/stable-audio-open-1.0"
FLAGS = ["--host", "0.0.0.0", "--gpu-memory-utilization", "0.9"]
FLAGS += ["--trust-remote-code", "--enforce-eager", "--omni"]
QUICK = {"input": "Rain", "audio_length": 2, "num_inference_steps": 3, "seed": 1}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    # Two tests run 100 steps. The network's depth is checked in the adapter's own tests.
    pipeline = tiny_diffusion.stable_audio(layers=1, heads=2)
    folder = tiny_diffusion.saved(pipeline, tmp_path_factory.mktemp("sound"))
    for name in ("model.ckpt", "model.safetensors"):  # The published repository has these, at 5 GB each.
        (folder / name).write_bytes(b"for another library")
    return folder


@pytest.fixture(scope="module")
def stack(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with hub({MODEL: checkpoint}, folder / "cache", token="hf_granted") as gated, Site(folder) as site:
        stack = site.serve(MODEL, *FLAGS, "--device", "cpu", **gated.environment | {"HF_TOKEN": "hf_granted"})
        stack.hub = gated
        yield stack


@pytest.fixture
def post(stack, http):
    return lambda **fields: http.post(f"{stack.url}/v1/audio/generate", json=QUICK | fields)


async def test_the_request_of_vllm_omnis_example_gives_the_waveform_of_diffusers(stack, checkpoint, http):
    text = "The sound of a dog barking"
    settings = {"negative_prompt": "Low quality", "guidance_scale": 7.0, "num_inference_steps": 100}
    body = {"input": text, "audio_length": 15.0, "seed": 42, **settings}
    response, expected = await asyncio.gather(
        http.post(f"{stack.url}/v1/audio/generate", json=body),
        asyncio.to_thread(
            tiny_diffusion.reference(checkpoint),
            text,
            audio_end_in_s=15.0,
            generator=tiny_diffusion.generator(42),
            **settings,
        ),
    )
    assert response.headers["content-type"] == "audio/wav"
    assert (response.headers["x-sample-rate"], response.headers["x-channels"]) == ("44100", "2")
    samples, rate = read_wav(response.content)
    assert (samples.shape, rate) == ((15 * RATE, 2), RATE)
    assert samples.std() > 0.01
    assert np.abs(samples.T - expected.audios[0].clamp(-1, 1).numpy()).max() < 1e-3  # 16-bit audio clips.


def test_only_the_files_of_the_pipeline_are_downloaded_and_the_only_warning_is_of_the_open_port(stack):
    assert "vae/diffusion_pytorch_model.safetensors" in stack.hub.asked
    assert not stack.hub.asked & {"model.ckpt", "model.safetensors"}
    start = stack.output.partition("Omnibus is ready")[0]
    (warning,) = (line for line in start.splitlines() if "Warning" in line)
    assert "open to the network with no API key" in warning  # That is the effect of --host 0.0.0.0.
    assert "torchvision" not in stack.output


def test_an_interrupted_download_is_resumed_and_a_complete_one_is_quiet(checkpoint, tmp_path):
    with hub({MODEL: checkpoint}, tmp_path) as server:
        assert "Fetching" in run_omnibus("pull", MODEL, **server.environment).stderr
        assert "Fetching" not in run_omnibus("pull", MODEL, **server.environment).stderr
        (weights,) = tmp_path.glob("**/vae/*.safetensors")
        weights.unlink()
        assert run_omnibus("pull", MODEL, **server.environment).returncode == 0
        assert weights.exists()


def test_a_gated_model_without_a_token_says_how_to_get_access(checkpoint, tmp_path):
    with hub({MODEL: checkpoint, "someone/pictures": checkpoint}, tmp_path, token="hf_granted") as gated:
        for name in (MODEL, "someone/pictures"):
            ports = ["--port", free_port(), "--nats-port", free_port(), "--data-dir", tmp_path]
            result = run_omnibus("serve", name, *ports, **gated.environment)
            assert result.returncode == 1
            (line,) = result.stderr.splitlines()
            assert f"Accept its terms at https://huggingface.co/{name}, then set HF_TOKEN" in line


@pytest.mark.parametrize("name", MEDIA_TYPES)
async def test_each_format_and_delivery_is_the_same_clip(post, name):
    whole, chunked, sse = await asyncio.gather(
        *(post(response_format=name, stream_format=delivery) for delivery in (None, "audio", "sse"))
    )
    assert whole.headers["content-type"] == chunked.headers["content-type"] == MEDIA_TYPES[name]
    assert "content-length" in whole.headers
    assert "content-length" not in chunked.headers
    streamed = b"".join(base64.b64decode(event["audio"]) for event in events(sse.text) if "audio" in event)
    for response, data in ((whole, whole.content), (chunked, chunked.content), (sse, streamed)):
        samples, rate = decode(data, name)
        assert len(samples) == (1 if name in ("mulaw", "alaw") else 2)
        assert response.headers["x-sample-rate"] == str(rate)
        assert response.headers["x-channels"] == str(len(samples))
        assert samples.shape[1] / rate == pytest.approx(2, abs=0.06 if name in ("mp3", "aac") else 0.001)
        assert samples.std() > 0.005


async def test_pcm_is_interleaved_and_equals_the_frames_over_nats(stack, post):
    pcm = np.frombuffer((await post(response_format="pcm")).content, "<i2").reshape(-1, 2).T
    async with Client(stack.nats) as client:
        floats = await samples_of(client.run("audio-diffusion", MODEL, QUICK))
    assert np.abs(pcm / 32767 - floats).max() < 1e-4
    assert np.abs(floats[0] - floats[1]).max() > 0.01


@pytest.mark.parametrize(
    ("fields", "length"),
    [
        ({"audio_length": 0.7}, 30_870),
        ({"audio_length": 0.001}, 44),
        ({"audio_start": 46.5, "audio_length": None}, 1024 * 2048 - 2_050_650),
        ({"sample_rate": 16_000}, 32_000),
        ({"speed": 2}, RATE),
        ({"speed": 0.25, "sample_rate": 48_000}, 8 * 48_000),
    ],
)
async def test_the_length_is_exact(post, fields, length):
    assert read_wav((await post(**fields)).content)[0].shape == (length, 2)


async def test_a_seed_fixes_the_sound_and_none_does_not(post):
    first, again, *unseeded = [(await post(seed=seed)).content for seed in (5, 5, None, None)]
    assert first == again
    assert len({first, *unseeded}) == 3


async def test_progress_reaches_sse_and_nats_callers(stack, post):
    sent = events((await post(stream_format="sse")).text)
    assert sent[:3] == [{"type": "progress", "step": step, "total": 3} for step in (1, 2, 3)]
    assert {event["type"] for event in sent[3:-1]} == {"speech.audio.delta"}
    assert sent[-1]["type"] == "speech.audio.done"
    async with publisher(stack.nats) as bare:
        frames = await (await bare.call("audio-diffusion.stabilityai_stable-audio-open-1_0", QUICK)).rest()
    assert [frame.get("step") for frame in frames[:4]] == [1, 2, 3, None]
    assert frames[3]["samples"]["shape"][0] == 2


@pytest.mark.parametrize("delivery", [None, "sse"])
@pytest.mark.parametrize(
    ("field", "value", "says"),
    [
        ("input", " ", "Describe"),
        ("audio_length", 60, "47.554 s"),
        ("audio_length", 0, "greater than 0"),
        ("audio_start", -1, "greater than or equal to 0"),
        ("num_inference_steps", 1001, "1000"),
        ("guidance_scale", 1001, "1000"),
        ("response_format", "ogg", "flac, mp3"),
    ],
)
async def test_a_bad_field_is_a_400_with_its_limit(post, delivery, field, value, says):
    response = await post(stream_format=delivery, **{field: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert says in response.json()["error"]["message"]


async def test_the_stack_is_healthy_and_serves_its_lists_and_voices(stack, http):
    assert (await http.get(f"{stack.url}/health")).status_code == 200
    assert [model["id"] for model in (await http.get(f"{stack.url}/v1/models")).json()["data"]] == [MODEL]
    assert (await http.get(f"{stack.url}/v1/audio/models")).json() == {"models": []}
    voices = f"{stack.url}/v1/audio/voices"
    upload = await http.post(
        voices, data={"name": "kept", "consent": "yes"}, files={"audio_sample": saved(hum())}
    )
    assert upload.status_code == 200
    assert "kept" in (await http.get(voices)).json()["voices"]
    assert (await http.delete(f"{voices}/kept")).status_code == 200


@pytest.mark.parametrize(
    ("route", "model", "status", "says"),
    [
        ("audio/speech", None, 503, "No speech model"),
        ("audio/speech", "tts-1", 503, "No speech model"),
        ("audio/speech", "piper", 404, "No speech model"),
        ("audio/speech", MODEL, 400, "is no speech model; its stage is audio-diffusion"),
        ("images/generations", "dall-e-3", 503, "No image model"),
        ("audio/generate", "other", 404, f"Choose from: {MODEL}"),
    ],
)
async def test_a_route_with_no_model_says_which_kind_is_missing(stack, http, route, model, status, says):
    response = await http.post(f"{stack.url}/v1/{route}", json={"input": "a", "prompt": "a", "model": model})
    assert response.status_code == status
    assert says in response.json()["error"]["message"]


def test_the_command_shows_progress_and_writes_the_file(stack, tmp_path):
    def sound(*flags):
        return fork_omnibus("sound", "Rain", "--nats", stack.nats, "--steps", 4, *flags, cwd=tmp_path)

    result = sound("-o", "rain.flac", "--length", 1.5)
    assert "4/4" in result.stderr
    assert decode((tmp_path / "rain.flac").read_bytes(), "flac")[0].shape == (2, 66_150)
    (line,) = sound("-o", "rain.flac", "--length", 99).stderr.splitlines()
    assert "at most 47.554 s" in line
    assert decode((tmp_path / "rain.flac").read_bytes(), "flac")[0].shape == (2, 66_150)
    assert "No image model" in fork_omnibus("image", "A bus", "--nats", stack.nats, cwd=tmp_path).stderr


def test_the_curl_command_printed_at_the_start_works(stack, tmp_path):
    (line,) = [line for line in stack.output.splitlines() if line.startswith("curl ")]
    subprocess.run(line, shell=True, cwd=tmp_path, check=True)
    assert read_wav((tmp_path / "dog.wav").read_bytes())[0].shape == (5 * RATE, 2)


@pytest.mark.slow
async def test_the_playground_makes_a_sound_with_progress(stack):
    async with playground(stack.url) as page:
        assert await tabs_of(page) == ["Voices", "Sound", "Workers"]
        panel = await panel_of(page, "Sound")
        await panel.get_by_label("Seconds").fill("2")
        await panel.get_by_label("Steps", exact=True).fill("7")
        await panel.get_by_role("button", name="Make the sound").click()
        await expect(panel.locator("audio")).to_have_js_property("duration", 2)
        await expect(panel.locator("progress")).to_have_js_property("value", 7)
        await screenshot(page, "sound")


@pytest.mark.slow
def test_every_example_of_the_openapi_document_succeeds(stack):
    replies = send_examples(stack.url, SOUNDS.__eq__)
    assert read_wav(replies["post", SOUNDS, "As wav"].content)[0].shape == (3 * RATE, 2)
