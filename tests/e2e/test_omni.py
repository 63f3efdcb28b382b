"""HyperCLOVAX through HTTP and its four workers, on a tiny checkpoint whose thinker learnt its replies."""

import asyncio
import base64
import io
import json
import subprocess
import sys

import httpx
import numpy as np
import openai
import pytest
from PIL import Image as PILImage

from omnibus import Audio, Client, Codes, Image
from omnibus_services.omni.hyperclovax.files import REPOSITORY
from tests.support.checkpoints.hyperclovax import taught
from tests.support.checkpoints.hyperclovax.taught import TOOLS, UNITS, tone
from tests.support.hardware import needs_cached
from tests.support.hub import hub
from tests.support.processes import ROOT, Site, health, run_omnibus, wait_until
from tests.support.sound import read_wav, transcribe, word_error_rate
from tests.support.speaking import difference

MODEL, ALL = "some/omni", ["text", "audio", "image"]
QUICK = {"num_inference_steps": 1, "guidance_scale": 0, "seed": 1}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("omni")
    with Site(folder) as site, hub({MODEL: taught.checkpoint(folder / "omni")}, folder / "cache") as source:
        stack = site.serve(MODEL, **source.environment)
        stack.checkpoint = folder / "omni"
        yield stack


@pytest.fixture
def sdk(stack):
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
async def client(stack):
    async with Client(stack.nats) as client:
        yield client


def asking(content, modalities, **fields):
    return {"messages": [{"role": "user", "content": content}], "modalities": modalities} | fields


def chat(stack, *given, **fields):
    return httpx.post(f"{stack.url}/v1/chat/completions", json=asking(*given, **fields), timeout=3000)


def message_of(response):
    return response.raise_for_status().json()["choices"][0]["message"]


def opened(data):
    return PILImage.open(io.BytesIO(base64.b64decode(data.removeprefix("data:image/png;base64,"))))


async def decoded(client, units, **fields):
    async with client.run("audio-decoder", MODEL, {"codes": units, **fields}) as frames:
        return np.concatenate([frame.samples async for frame in frames if isinstance(frame, Audio)])


async def running(client):
    return {card.stage for card in await client.discover() if card.load.running and card.is_model}


def test_it_is_one_healthy_model_with_a_worker_a_stage(stack):
    assert (health(stack.url), "arning" in stack.output) == (200, False)
    assert [model["id"] for model in httpx.get(f"{stack.url}/v1/models").json()["data"]] == [MODEL]
    assert "mhwj" in httpx.get(f"{stack.url}/v1/audio/voices").json()["voices"]
    assert "--stage: audio-decoder, image-decoder" in run_omnibus("worker", stack.checkpoint).stderr


async def test_speech_to_speech_in_the_callers_voice(sdk, client):
    part = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(tone()).decode(), "format": "wav"},
    }
    request = asking([part], ["text", "audio"], model=MODEL, audio={"voice": "alloy", "format": "wav"})
    (choice,) = (await asyncio.to_thread(sdk.chat.completions.create, **request)).choices
    samples, rate = read_wav(base64.b64decode(choice.message.audio.data))
    assert (choice.message.content, choice.finish_reason) == ("That is a tone.", "stop")
    assert (rate, len(samples)) == (24_000, 960 * len(UNITS[0]))
    cloned, fixed = await decoded(client, UNITS[0], ref_audio=tone()), await decoded(client, UNITS[0])
    assert difference(samples, cloned) < 0.1 * difference(samples, fixed)


async def test_the_thinker_chooses_the_voice_unless_the_caller_does(stack, client):
    form = {"name": "Ann", "consent": "given"}
    httpx.post(f"{stack.url}/v1/audio/voices", data=form, files={"audio_sample": tone()}).raise_for_status()
    for voice, expected in (
        (None, {"voice": "mhwj"}),
        ("fphj", {"voice": "fphj"}),
        ("ann", {"ref_audio": tone()}),
    ):
        message = message_of(chat(stack, "Be a man.", ["text", "audio"], voice=voice))
        samples, _ = read_wav(base64.b64decode(message["audio"]["data"]))
        assert difference(samples, await decoded(client, UNITS[3], **expected)) < 1e-4


def test_text_to_vision_at_50_steps(stack):
    (part,) = message_of(chat(stack, "A dog.", ["image"], num_inference_steps=50, guidance_scale=0))[
        "content"
    ]
    picture = opened(part["image_url"]["url"])
    assert (picture.format, picture.size, np.std(picture) > 10) == ("PNG", (768, 768), True)


async def test_the_images_route_gives_what_the_decoder_makes_of_the_thinkers_codes(sdk, client):
    request = {"model": "gpt-image-1", "prompt": "A dog.", "n": 2, "extra_body": QUICK}
    first, second = (
        np.array(opened(each.b64_json))
        for each in (await asyncio.to_thread(sdk.images.generate, **request)).data
    )
    async with client.chat(
        MODEL, asking("A dog.", None)["messages"], stage="thinker", modalities=["image"], codes=True
    ) as frames:
        (block,) = [frame async for frame in frames if isinstance(frame, Codes)]
    async with client.run(block.stage, MODEL, block.fields | QUICK | {"codes": block.codes}) as frames:
        (image,) = [frame async for frame in frames if isinstance(frame, Image)]
    assert (difference(first.astype(int), image.pixels.astype(int)) <= 1, (first != second).mean() > 0.5) == (
        True,
        True,
    )


async def test_the_speech_route_reads_a_text_in_one_voice(sdk, client):
    def speak(text):
        return sdk.audio.speech.create(
            model=MODEL, voice="default", input=text, response_format="wav"
        ).content

    assert difference(read_wav(speak("Good day."))[0], await decoded(client, UNITS[4], voice="fkms")) < 1e-4
    assert len(read_wav(speak("..."))[0]) == 2400
    with pytest.raises(openai.InternalServerError, match="without speech"):
        speak("Never.")


async def test_in_one_streamed_reply_speech_comes_before_the_thinker_ends_and_the_decoders_overlap(
    stack, http
):
    request = asking("Show and tell.", ALL, stream=True, num_inference_steps=12, guidance_scale=0)
    deltas = []
    async with http.stream("POST", f"{stack.url}/v1/chat/completions", json=request) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: {") and (
                delta := (chunk := json.loads(line[6:]))["choices"][0]["delta"]
            ):
                deltas.append((chunk["modality"], delta["content"]))
    kinds = [kind for kind, _ in deltas]
    assert "".join(content for kind, content in deltas if kind == "text") == "Look. A dog."
    assert kinds.index("audio") < len(kinds) - 1 - kinds[::-1].index("text")
    assert (
        sum(len(read_wav(base64.b64decode(data))[0]) for kind, data in deltas if kind == "audio") == 960 * 120
    )
    # The picture's codes came before the second speech's, and the picture comes after that speech.
    assert (kinds[-2:], opened(deltas[-1][1][0]["image_url"]["url"]).size) == (["audio", "image"], (768, 768))


async def test_a_hang_up_stops_all_three_stages(stack, client, http):
    request = asking("Go on and on.", ALL, stream=True, num_inference_steps=200)
    async with http.stream("POST", f"{stack.url}/v1/chat/completions", json=request) as response:
        reading = asyncio.create_task(response.aread())
        async with asyncio.timeout(60):
            while not {"thinker", "audio-decoder", "image-decoder"} <= await running(client):
                assert not reading.done()
        reading.cancel()
    async with asyncio.timeout(5):  # each had far longer to go
        while await running(client):
            pass


def test_speech_that_was_not_asked_for_is_not_decoded(stack):
    assert message_of(chat(stack, "Be a man.", ["text"])) == {"role": "assistant", "content": "Hello."}


def test_a_stop_counts_only_in_what_is_shown(stack):
    hidden, shown = (
        message_of(chat(stack, "Be a man.", ["text", "audio"], stop=stop)) for stop in (["\n", "}"], "lo")
    )
    assert (hidden["content"], "audio" in hidden, shown["content"], "audio" in shown) == (
        "Hello.",
        True,
        "Hel",
        False,
    )


def test_reasoning_and_tools(stack):
    message = message_of(chat(stack, "Add 2 and 2.", None))
    assert message == {"role": "assistant", "content": "Four.", "reasoning_content": "Two twos.\n"}
    (call,) = message_of(chat(stack, "Is it warm?", None, tools=TOOLS))["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "weather",
        {"city": "7", "days": 2},
    )


@pytest.mark.parametrize(
    ("content", "fields", "param", "says"),
    [
        (
            [{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}],
            {},
            "messages",
            "video",
        ),
        (
            [{"type": "image_url", "image_url": {"url": "data:video/mp4;base64,AAAA"}}],
            {},
            "messages",
            "video",
        ),
        (
            [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}],
            {},
            "messages",
            "not a picture",
        ),
        ("A dog.", {"voice": "nobody"}, "voice", "fkms"),
        ("A dog.", {"extra_body": {"width": 9000, "height": 1}}, "size", "2048"),
    ],
)
def test_a_bad_field_is_a_400_also_for_a_stream(stack, content, fields, param, says):
    response = chat(stack, content, ALL, stream=True, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], says in error["message"]) == (400, param, True), error


def test_the_example_saves_the_speech_and_the_picture(stack, tmp_path):
    command = [sys.executable, ROOT / "examples" / "omni.py", "Show and tell.", stack.url]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "Look. A dog.\n"
    assert len(read_wav((tmp_path / "speech.wav").read_bytes())[0]) == 960 * 120
    assert PILImage.open(tmp_path / "picture.png").size == (768, 768)


def test_a_dead_vision_worker_breaks_pictures_and_not_speech_and_a_dead_pipeline_is_a_503(stack):
    def kill(stage):
        (worker,) = (child for child, command in commands.items() if stage in command)
        worker.kill()
        wait_until(lambda: f"({stage})" in httpx.get(f"{stack.url}/health").json().get("reason", ""))

    commands = {child: child.cmdline() for child in stack.system.children(recursive=True)}
    stack.system.suspend()  # or it would start others
    try:
        kill("image-decoder")
        assert "audio" in message_of(chat(stack, "Be a man.", ["text", "audio"]))
        assert (
            message_of(chat(stack, "Show and tell.", None, voice="fkms"))["audio"]["transcript"]
            == "Look. A dog."
        )
        response = chat(stack, "A dog.", ["image"])
        assert (response.status_code, "image-decoder" in response.text) == (503, True)
        kill("pipeline")
        assert chat(stack, "Be a man.", None, voice="fkms").status_code == 503
    finally:
        stack.system.resume()


@needs_cached(REPOSITORY, "model-00010-of-00010.safetensors")
def test_the_published_weights_see_speak_and_paint(site):
    stack, text = site.serve(REPOSITORY), "The morning train leaves the station before the sun is up."
    speech = httpx.post(f"{stack.url}/v1/audio/speech", json={"input": text, "seed": 1}, timeout=3000)
    assert word_error_rate(text, transcribe(speech.raise_for_status().content)) < 0.3
    (picture,) = message_of(chat(stack, "A photo of a dog.", ["image"], seed=1))["content"]
    question = {"type": "text", "text": "Which animal is this? Answer in English."}
    assert "dog" in message_of(chat(stack, [picture, question], ["text"], seed=1))["content"].lower()
