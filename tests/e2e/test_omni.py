"""HyperCLOVAX through HTTP and its four workers, on a tiny checkpoint with a trained thinker."""

import asyncio
import base64
import io
import json
import re
import subprocess
import sys

import numpy as np
import openai
import pytest
from PIL import Image as PILImage

from omnibus import Audio, Client, Codes, Image, OmnibusError
from omnibus_services.omni.hyperclovax.files import REPOSITORY
from tests.support.checkpoints.hyperclovax import taught
from tests.support.checkpoints.hyperclovax.taught import TOOLS, UNITS, tone
from tests.support.hardware import needs_cached
from tests.support.hub import hub
from tests.support.processes import ROOT, Site, fork_omnibus, health, sync_http, wait_until
from tests.support.realtime import TRANSCRIPT, audio_of, deltas, message, open_call
from tests.support.sound import read_wav, transcribe, word_error_rate
from tests.support.speaking import difference

MODEL, ALL = "some/omni", ["text", "audio", "image"]
QUICK = {"num_inference_steps": 1, "guidance_scale": 0, "seed": 1}


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("omni")
    with Site(folder) as site, hub({MODEL: taught.checkpoint(folder / "omni")}, folder / "cache") as source:
        stack = site.serve(MODEL, **source.environment)
        stack.checkpoint = folder / "omni"
        yield stack


@pytest.fixture
def stack(shared_stack):
    """One test kills workers, so any test after it has to wait for their restart."""
    wait_until(lambda: health(shared_stack.url) == 200, 180)
    return shared_stack


@pytest.fixture
def sdk(stack):
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
async def client(stack):
    async with Client(stack.nats) as client:
        yield client


def chat_request(content, modalities, **fields):
    return {"messages": [{"role": "user", "content": content}], "modalities": modalities, "seed": 1} | fields


def chat(stack, *given, **fields):
    return sync_http.post(
        f"{stack.url}/v1/chat/completions", json=chat_request(*given, **fields), timeout=3000
    )


def message_of(response):
    return response.raise_for_status().json()["choices"][0]["message"]


def open_image(data):
    return PILImage.open(io.BytesIO(base64.b64decode(data.removeprefix("data:image/png;base64,"))))


async def decode_units(client, units, **fields):
    async with client.run("audio-decoder", MODEL, {"codes": units, **fields}) as frames:
        return np.concatenate([frame.samples async for frame in frames if isinstance(frame, Audio)])


async def running_stages(client):
    return {card.stage for card in await client.discover() if card.load.running and card.is_model}


def test_the_stack_is_one_healthy_model_with_a_worker_for_each_stage(stack):
    assert health(stack.url) == 200
    assert "arning" not in stack.output.partition("Omnibus is ready")[0]
    assert [model["id"] for model in sync_http.get(f"{stack.url}/v1/models").json()["data"]] == [MODEL]
    assert "mhwj" in sync_http.get(f"{stack.url}/v1/audio/voices").json()["voices"]
    assert "--stage: audio-decoder, image-decoder" in fork_omnibus("worker", stack.checkpoint).stderr


async def test_speech_to_speech_in_the_callers_voice(sdk, client):
    part = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(tone()).decode(), "format": "wav"},
    }
    request = chat_request([part], ["text", "audio"], model=MODEL, audio={"voice": "alloy", "format": "wav"})
    (choice,) = (await asyncio.to_thread(sdk.chat.completions.create, **request)).choices
    samples, rate = read_wav(base64.b64decode(choice.message.audio.data))
    assert (choice.message.content, choice.finish_reason) == ("That is a tone.", "stop")
    assert (rate, len(samples)) == (24_000, 960 * len(UNITS[0]))
    cloned, fixed = (
        await decode_units(client, UNITS[0], ref_audio=tone()),
        await decode_units(client, UNITS[0]),
    )
    assert difference(samples, cloned) < 0.1 * difference(samples, fixed)


async def test_a_live_conversation_gives_the_model_the_audio_itself(stack):
    samples = 0.5 * np.sin(2 * np.pi * 440 * np.arange(24_000) / 24_000)
    async with open_call(stack.url) as call:
        await call.listen_with(turn_detection=None, transcription={})
        await call.speak(samples)
        # The stack has no transcriber, which costs only the transcript.
        await call.ask("input_audio_buffer.commit", f"{TRANSCRIPT}.failed")
        events = await call.respond()
    assert deltas(events, "response.output_audio_transcript") == "That is a tone."
    assert len(audio_of(events)) == 2 * 960 * len(UNITS[0])


async def test_a_live_answer_without_word_times_is_truncated_at_an_even_pace(stack):
    async with open_call(stack.url, f"model={MODEL}") as call:
        await call.add(message("Be a man."))
        answer = (await call.respond())[-1]["response"]["output"][0]
        for milliseconds, heard in [(1000, ""), (2400, "Hello.")]:
            await call.send("conversation.item.truncate", item_id=answer["id"], audio_end_ms=milliseconds)
            assert (await call.retrieve(answer["id"]))["content"][0]["transcript"] == heard


async def test_the_thinker_chooses_the_voice_unless_the_caller_does(stack, client):
    form = {"name": "Ann", "consent": "given"}
    sync_http.post(
        f"{stack.url}/v1/audio/voices", data=form, files={"audio_sample": tone()}
    ).raise_for_status()
    for voice, expected in (
        (None, {"voice": "mhwj"}),
        ("fphj", {"voice": "fphj"}),
        ("ann", {"ref_audio": tone()}),
    ):
        message = message_of(chat(stack, "Be a man.", ["text", "audio"], voice=voice))
        samples, _ = read_wav(base64.b64decode(message["audio"]["data"]))
        assert difference(samples, await decode_units(client, UNITS[3], **expected)) < 1e-4


def test_text_to_vision_at_50_steps(stack):
    response = chat(stack, "A dog.", ["image"], num_inference_steps=50, guidance_scale=0)
    (part,) = message_of(response)["content"]
    picture = open_image(part["image_url"]["url"])
    assert (picture.format, picture.size) == ("PNG", (768, 768))
    assert np.std(picture) > 10


async def test_the_images_route_gives_what_the_decoder_makes_of_the_thinkers_codes(sdk, client):
    request = {"model": "gpt-image-1", "prompt": "A dog.", "n": 2, "extra_body": QUICK}
    first, second = (
        np.array(open_image(each.b64_json))
        for each in (await asyncio.to_thread(sdk.images.generate, **request)).data
    )
    async with client.chat(
        MODEL, chat_request("A dog.", None)["messages"], stage="thinker", modalities=["image"], codes=True
    ) as frames:
        (block,) = [frame async for frame in frames if isinstance(frame, Codes)]
    async with client.run(block.stage, MODEL, block.fields | QUICK | {"codes": block.codes}) as frames:
        (image,) = [frame async for frame in frames if isinstance(frame, Image)]
    assert difference(first.astype(int), image.pixels.astype(int)) <= 1
    assert (first != second).mean() > 0.5


async def test_the_speech_route_reads_a_text_in_one_voice(sdk, client):
    def speak(text):
        return sdk.audio.speech.create(
            model=MODEL, voice="default", input=text, response_format="wav"
        ).content

    assert (
        difference(read_wav(speak("Good day."))[0], await decode_units(client, UNITS[4], voice="fkms")) < 1e-4
    )
    assert len(read_wav(speak("..."))[0]) == 2400
    plain, marked = (read_wav(speak(text))[0] for text in ("Good day.", "[pause:0.5s] Good day."))
    assert not marked[:12_000].any()
    assert difference(marked[12_000:], plain) < 1e-4
    with pytest.raises(openai.InternalServerError, match="without speech"):
        speak("Never.")
    opening = [{"text": "Hi.", "frames": np.zeros((1, 1), np.float32), "model": "another"}]
    with pytest.raises(OmnibusError, match="takes no frames"):
        async with client.speak(MODEL, "Good day.", opening=opening) as frames:
            await anext(frames)


async def test_streamed_speech_starts_before_the_thinker_ends_and_overtakes_an_image(stack, http):
    # At this many steps, the image takes several times the work of the speech that follows it.
    request = chat_request("Show and tell.", ALL, stream=True, num_inference_steps=120, guidance_scale=0)
    response = await http.post(f"{stack.url}/v1/chat/completions", json=request)
    chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    deltas = [
        (chunk["modality"], delta["content"]) for chunk in chunks if (delta := chunk["choices"][0]["delta"])
    ]
    kinds = [kind for kind, _ in deltas]
    assert "".join(content for kind, content in deltas if kind == "text") == "Look. A dog."
    assert kinds.index("audio") < len(kinds) - 1 - kinds[::-1].index("text")
    speech = [read_wav(base64.b64decode(data))[0] for kind, data in deltas if kind == "audio"]
    assert sum(map(len, speech)) == 960 * 120
    # The picture's codes came before the second speech's, and the picture comes after that speech.
    assert kinds[-2:] == ["audio", "image"]
    assert open_image(deltas[-1][1][0]["image_url"]["url"]).size == (768, 768)


async def test_a_hang_up_stops_all_three_stages(stack, client, http):
    request = chat_request("Go on and on.", ALL, stream=True, num_inference_steps=200)
    async with http.stream("POST", f"{stack.url}/v1/chat/completions", json=request) as response:
        reading = asyncio.create_task(response.aread())
        async with asyncio.timeout(60):
            while not {"thinker", "audio-decoder", "image-decoder"} <= await running_stages(client):
                assert not reading.done()
        reading.cancel()
    async with asyncio.timeout(60):
        while await running_stages(client):
            pass
    # Each stage was stopped, and did not merely finish.
    request_id = response.headers["x-request-id"]
    for stage in ("thinker", "audio-decoder", "image-decoder"):
        line = rf"stage={stage} outcome=cancelled .*request_id={request_id}"
        wait_until(lambda line=line: re.search(line, stack.output), 20)


def test_speech_that_was_not_asked_for_is_not_decoded(stack):
    assert message_of(chat(stack, "Be a man.", ["text"])) == {"role": "assistant", "content": "Hello."}


def test_a_stop_string_matches_only_the_visible_text(stack):
    hidden, shown = (
        message_of(chat(stack, "Be a man.", ["text", "audio"], stop=stop)) for stop in (["\n", "}"], "lo")
    )
    assert hidden["content"] == "Hello."
    assert "audio" in hidden
    assert shown["content"] == "Hel"
    assert "audio" not in shown


def test_reasoning_and_tools(stack):
    message = message_of(chat(stack, "Add 2 and 2.", None))
    assert message == {"role": "assistant", "content": "Four.", "reasoning_content": "Two twos.\n"}
    (call,) = message_of(chat(stack, "Is it warm?", None, tools=TOOLS))["tool_calls"]
    assert call["function"]["name"] == "weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "7", "days": 2}


def media(kind, media_type):
    return [{"type": kind, kind: {"url": f"data:{media_type};base64,AAAA"}}]


@pytest.mark.parametrize(
    ("content", "fields", "param", "says"),
    [
        (media("video_url", "video/mp4"), {}, "messages", "video"),
        (media("image_url", "video/mp4"), {}, "messages", "video"),
        (media("image_url", "image/png"), {}, "messages", "not an image"),
        ("A dog.", {"voice": "nobody"}, "voice", "fkms"),
        ("A dog.", {"extra_body": {"width": 9000, "height": 1}}, "size", "2048"),
    ],
)
def test_a_bad_field_is_a_400_also_for_a_stream(stack, content, fields, param, says):
    response = chat(stack, content, ALL, stream=True, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param), error
    assert says in error["message"]


def test_the_example_saves_the_speech_and_the_picture(stack, tmp_path):
    command = [sys.executable, ROOT / "examples" / "omni.py", "Show and tell.", stack.url]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "Look. A dog.\n"
    assert len(read_wav((tmp_path / "speech.wav").read_bytes())[0]) == 960 * 120
    assert PILImage.open(tmp_path / "picture.png").size == (768, 768)


def test_a_dead_image_decoder_breaks_only_images_and_a_dead_pipeline_is_a_503(stack):
    def kill(stage):
        (worker,) = (child for child, command in commands.items() if stage in command)
        worker.kill()
        wait_until(lambda: f"({stage})" in sync_http.get(f"{stack.url}/health").json().get("reason", ""))

    commands = {child: child.cmdline() for child in stack.system.children(recursive=True)}
    stack.system.suspend()  # Otherwise the supervisor would restart the workers.
    try:
        kill("image-decoder")
        assert "audio" in message_of(chat(stack, "Be a man.", ["text", "audio"]))
        message = message_of(chat(stack, "Show and tell.", None, voice="fkms"))
        assert message["audio"]["transcript"] == "Look. A dog."
        response = chat(stack, "A dog.", ["image"])
        assert response.status_code == 503
        assert "image-decoder" in response.text
        kill("pipeline")
        assert chat(stack, "Be a man.", None, voice="fkms").status_code == 503
    finally:
        stack.system.resume()


@needs_cached(REPOSITORY, "model-00010-of-00010.safetensors")
def test_the_published_weights_see_speak_and_paint(site):
    stack, text = site.serve(REPOSITORY), "The morning train leaves the station before the sun is up."
    speech = sync_http.post(f"{stack.url}/v1/audio/speech", json={"input": text, "seed": 1}, timeout=3000)
    assert word_error_rate(text, transcribe(speech.raise_for_status().content)) < 0.3
    (picture,) = message_of(chat(stack, "A photo of a dog.", ["image"]))["content"]
    question = {"type": "text", "text": "Which animal is this? Answer in English."}
    assert "dog" in message_of(chat(stack, [picture, question], ["text"]))["content"].lower()
