"""The default stack as `./run` starts it, on real weights, through the openai SDK."""

import asyncio
import base64
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
from playwright.async_api import expect

from omnibus import Audio, Client, Text
from omnibus_deploy.stack.config import Stack
from tests.support.browser import panel_of, playground, screenshot, tabs_of
from tests.support.manual import examples
from tests.support.processes import OMNIBUS, Site, clean_environment, free_port
from tests.support.recordings import said, saved
from tests.support.sound import read_wav, transcribe, word_error_rate, words_of

pytestmark = pytest.mark.real_weights
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    for name, entry in Stack.load("default").models.items():
        family, spec = entry.resolve(name)
        family.fetch(spec)
    with Site(tmp_path_factory.mktemp("default")) as site:
        yield site.serve(HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")  # what is downloaded needs no network


@pytest.fixture
def chat(stack):
    return openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused", max_retries=0).chat.completions


def user(content):
    return {"role": "user", "content": content}


def aloud(text):
    data = base64.b64encode(saved(said(text))).decode()
    return user([{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}])


def test_the_start_is_quiet_and_lists_every_model(stack):
    assert "arning" not in stack.output
    names = {model["id"] for model in httpx.get(f"{stack.url}/v1/models").json()["data"]}
    assert names == {"assistant", "piper", "smollm2", "whisper"}


def test_a_spoken_question_gets_a_spoken_answer_and_the_chat_goes_on(chat):
    request = {"model": "gpt-4o-audio-preview", "temperature": 0, "max_tokens": 20}
    spoken = SPOKEN | {"audio": {"voice": "alloy", "format": "wav"}}
    first = chat.create(messages=[question := aloud(QUESTION)], **request, **spoken)
    (choice,) = first.choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
    assert choice.message.audio.transcript == choice.message.content
    assert {"capital", "paris"} < set(words_of(transcribe(base64.b64decode(choice.message.audio.data))))

    by_id = {"role": "assistant", "audio": {"id": choice.message.audio.id}}
    second = chat.create(messages=[question, by_id, aloud("And what is the capital of Italy?")], **request)
    assert "Rome" in second.choices[0].message.content
    assert second.choices[0].message.audio is None
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_speech_streams_while_the_thinker_writes_and_an_answer_that_is_cut_is_spoken_to_its_end(chat):
    request = {
        "model": "assistant",
        "messages": [user("Tell me about cats.")],
        "temperature": 0,
        "max_tokens": 52,
    }
    with chat.stream(**request, **SPOKEN, stream_options={"include_usage": True}) as events:
        kinds = [
            event.chunk.modality
            for event in events
            if event.type == "chunk" and event.chunk.choices and not event.chunk.choices[0].finish_reason
        ]
        whole = events.current_completion_snapshot
    assert "text" in kinds[kinds.index("audio") :]
    (choice,) = whole.choices
    assert (choice.finish_reason, whole.usage.completion_tokens) == ("length", 52)
    assert (
        choice.message.content
        == choice.message.audio.transcript
        == chat.create(**request).choices[0].message.content
    )
    assert choice.message.content[-1].isalpha()
    samples = np.frombuffer(base64.b64decode(choice.message.audio.data, validate=True), "<i2")
    heard = transcribe(saved(samples, 24_000))
    assert word_error_rate(choice.message.content, heard) < 0.15
    assert words_of(choice.message.content)[-1] in words_of(heard)[-2:]


def test_seed_and_stop(chat):
    def write(**fields):
        request = {
            "model": "smollm2",
            "messages": [user("Invent a story.")],
            "temperature": 1,
            "max_tokens": 14,
        }
        return chat.create(**request | fields).choices[0]

    alone = write(seed=1).message.content
    with ThreadPoolExecutor(4) as pool:
        together = [
            choice.message.content for choice in pool.map(lambda seed: write(seed=seed), (1, 2, 3, 1))
        ]
    assert (together[0], together[3], len(set(together))) == (alone, alone, 3)
    stopped = write(seed=1, stop=alone[20:27])
    assert (stopped.message.content, stopped.finish_reason) == (alone[:20], "stop")


def test_a_prompt_over_the_context_and_tools_that_the_template_lacks_are_refused(chat):
    with pytest.raises(
        openai.BadRequestError, match=r"has 90\d\d tokens, and the model.?'s context is (4096|8192)"
    ):
        chat.create(model="assistant", messages=[user("word " * 9000)], stream=True, **SPOKEN)
    with pytest.raises(openai.BadRequestError, match="has no tools"):
        chat.create(
            model="assistant", messages=[user("Hi")], tools=[{"type": "function", "function": {"name": "f"}}]
        )


def test_a_silent_question_gets_no_invented_answer(chat):
    with pytest.raises(openai.BadRequestError, match="No speech was heard"):
        chat.create(model="assistant", messages=[aloud("...")])


async def test_a_publisher_gets_the_same_with_the_token_ids(stack):
    messages = [user([{"type": "input_audio", "input_audio": {"data": saved(said(QUESTION))}}])]
    async with (
        Client(stack.nats) as client,
        client.chat("assistant", messages, modalities=["audio"], temperature=0) as stream,
    ):
        *frames, end = [frame async for frame in stream]
    texts = [frame for frame in frames if isinstance(frame, Text)]
    assert "".join(frame.text for frame in texts) == "The capital of France is Paris."
    assert sum(len(frame.token_ids) for frame in texts) == end.usage.output_tokens
    assert sum(frame.seconds for frame in frames if isinstance(frame, Audio)) == end.usage.audio_seconds > 1
    assert list(map(words_of, end.result["heard"])) == [words_of(QUESTION)]


def test_the_readmes_first_screen(stack, tmp_path):
    line = examples("README.md", "sh")[1].replace("./run", " ".join(OMNIBUS))
    environment = clean_environment(OMNIBUS_NATS=stack.nats)
    result = subprocess.run(
        line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
    )
    assert "Paris" in result.stdout
    assert read_wav((tmp_path / "answer.wav").read_bytes())[0].max() > 0.1


def test_the_manuals_example(stack, tmp_path):
    (tmp_path / "question.wav").write_bytes(saved(said(QUESTION)))
    code = examples("docs/chat.md", "python")[0].replace("http://127.0.0.1:8000", stack.url)
    assert "Paris" in subprocess.check_output([OMNIBUS[0], "-c", code], cwd=tmp_path, text=True)
    assert read_wav((tmp_path / "answer.wav").read_bytes())[0].max() > 0.1


def test_the_command_keeps_a_chat_going_line_by_line(stack):
    command = [*OMNIBUS, "chat", "--temperature", "0", "--max-tokens", "20", "--nats", stack.nats]
    lines = f"{QUESTION}\n\nAnd of Italy?\n"
    first, second = subprocess.check_output(
        command, input=lines, text=True, env=clean_environment()
    ).splitlines()
    assert ("Paris" in first, "Rome" in second) == (True, True)


async def test_the_playground_speaks_transcribes_and_talks(stack, tmp_path):
    (question := tmp_path / "question.wav").write_bytes(saved(said(QUESTION)))
    async with playground(stack.url, microphone=question, device_scale_factor=1.5) as page:
        assert await tabs_of(page) == ["Speak", "Voices", "Transcribe", "Chat", "Workers"]
        speak = await panel_of(page, "Speak")
        await speak.get_by_role("button", name="Speak").click()
        async with page.expect_download() as saving:
            await speak.get_by_text("Save").click()
        samples, rate = read_wav((await (await saving.value).path()).read_bytes())
        assert len(samples) / rate == pytest.approx(sum(await page.evaluate("played")))
        assert samples.max() > 0.1
        await screenshot(page, "playground")

        transcribe = await panel_of(page, "Transcribe")
        await transcribe.get_by_label("A recording").set_input_files(question)
        await transcribe.get_by_role("button", name="Transcribe").click()
        await expect(transcribe.locator(".result")).to_contain_text("France")

        chat = await panel_of(page, "Chat")
        await chat.get_by_role("button", name="Talk").click()
        await expect(chat.get_by_text("Recording…")).to_be_visible()
        await asyncio.sleep(4)
        await page.evaluate("played.length = 0")
        await chat.get_by_role("button", name="Finish").click()
        await expect(chat.locator(".assistant")).to_have_text(re.compile(r"\w+ \w+"))
        await page.wait_for_function("() => played.length")
        await screenshot(page, "chat")
