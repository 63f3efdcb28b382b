"""Spoken chat and transcription on the stack that `./run` starts, with its published weights.

They are in one file so that the models are loaded once.
"""

import asyncio
import base64
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile

from omnibus import Audio, Client, Text
from tests.support.checkpoints import kokoro
from tests.support.default_stack import serve_default_stack
from tests.support.manual import examples
from tests.support.openapi import IMAGES, SOUNDS, send_examples
from tests.support.processes import (
    OMNIBUS,
    Site,
    clean_environment,
    fork_omnibus,
    sync_http,
    wait_until,
)
from tests.support.published import COPIES
from tests.support.realtime import RATE, audio_of, deltas, message, of_type, open_call, silence
from tests.support.recordings import muxed, said, saved
from tests.support.sound import read_wav, transcribe, word_error_rate, words_of
from tests.support.speaking import synthesize
from tests.support.texts import EIGHT, PARAGRAPH
from tests.support.tts_stages import load_stage

pytestmark = pytest.mark.real_weights
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
QUESTION = "What is the capital of France?"
TEXT = EIGHT[3]
KENNEDY = COPIES / "jfk.flac"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("default")) as site:
        yield serve_default_stack(site)


@pytest.fixture(scope="module")
def sdk(stack):
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
def chat(sdk):
    return sdk.chat.completions


def user_turn(content):
    return {"role": "user", "content": content}


def spoken_turn(text):
    data = base64.b64encode(saved(said(text))).decode()
    return user_turn([{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}])


def post_recording(stack, file, **fields):
    files = {"file": file} if file is not None else {"other": b""}
    return sync_http.post(f"{stack.url}/v1/audio/transcriptions", files=files, data=fields)


def test_the_start_is_quiet_and_lists_every_model(stack):
    assert "arning" not in stack.output.partition("Omnibus is ready")[0]
    names = {model["id"] for model in sync_http.get(f"{stack.url}/v1/models").json()["data"]}
    assert names == {"assistant", "piper", "smollm2", "whisper"}


def test_a_spoken_question_gets_a_spoken_answer_and_the_chat_goes_on(chat):
    request = {"model": "gpt-4o-audio-preview", "temperature": 0, "seed": 1, "max_tokens": 20}
    spoken = SPOKEN | {"audio": {"voice": "alloy", "format": "wav"}}
    first = chat.create(messages=[question := spoken_turn(QUESTION)], **request, **spoken)
    (choice,) = first.choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
    assert choice.message.audio.transcript == choice.message.content
    assert {"capital", "paris"} < set(words_of(transcribe(base64.b64decode(choice.message.audio.data))))

    by_id = {"role": "assistant", "audio": {"id": choice.message.audio.id}}
    second = chat.create(
        messages=[question, by_id, spoken_turn("And what is the capital of Italy?")], **request
    )
    assert "Rome" in second.choices[0].message.content
    assert second.choices[0].message.audio is None
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_speech_streams_during_decoding_and_a_truncated_answer_is_spoken_to_its_end(chat):
    request = {"model": "assistant", "messages": [user_turn("Tell me about cats.")]}
    request |= {"temperature": 0, "seed": 1}
    # The 8-bit kernels round differently on each CPU, so find a limit that cuts this text inside a sentence.
    for limit in range(52, 64):
        request["max_tokens"] = limit
        if (written := chat.create(**request).choices[0].message.content)[-1].isalpha():
            break
    with chat.stream(**request, **SPOKEN, stream_options={"include_usage": True}) as events:
        kinds = [
            event.chunk.modality
            for event in events
            if event.type == "chunk" and event.chunk.choices and not event.chunk.choices[0].finish_reason
        ]
        whole = events.current_completion_snapshot
    assert "text" in kinds[kinds.index("audio") :]
    (choice,) = whole.choices
    assert (choice.finish_reason, whole.usage.completion_tokens) == ("length", limit)
    assert choice.message.content == choice.message.audio.transcript
    assert choice.message.content == written
    assert choice.message.content[-1].isalpha()
    samples = np.frombuffer(base64.b64decode(choice.message.audio.data, validate=True), "<i2")
    heard = transcribe(saved(samples, 24_000))
    assert word_error_rate(choice.message.content, heard) < 0.15
    assert words_of(choice.message.content)[-1] in words_of(heard)[-2:]


def test_a_seed_fixes_the_text_in_a_batch_too_and_a_stop_string_ends_it(chat):
    def write(**fields):
        messages = [user_turn("Invent a story.")]
        return chat.create(
            model="smollm2", messages=messages, temperature=1, max_tokens=14, **fields
        ).choices[0]

    alone = write(seed=1).message.content
    with ThreadPoolExecutor(4) as pool:
        together = [
            choice.message.content for choice in pool.map(lambda seed: write(seed=seed), (1, 2, 3, 1))
        ]
    assert together[0] == together[3] == alone
    assert len(set(together)) == 3
    stopped = write(seed=1, stop=alone[20:27])
    assert (stopped.message.content, stopped.finish_reason) == (alone[:20], "stop")


def test_a_prompt_over_the_context_and_tools_that_the_template_lacks_are_refused(chat):
    with pytest.raises(
        openai.BadRequestError, match=r"has 90\d\d tokens, and the model.?'s context is (4096|8192)"
    ):
        chat.create(model="assistant", messages=[user_turn("word " * 9000)], stream=True, **SPOKEN)
    with pytest.raises(openai.BadRequestError, match="has no tools"):
        chat.create(
            model="assistant",
            messages=[user_turn("Hi")],
            tools=[{"type": "function", "function": {"name": "f"}}],
        )


def test_a_silent_question_gets_no_invented_answer(chat):
    with pytest.raises(openai.BadRequestError, match="No speech was heard"):
        chat.create(model="assistant", messages=[spoken_turn("...")])


async def test_a_nats_client_gets_the_answer_with_its_token_ids(stack):
    messages = [user_turn([{"type": "input_audio", "input_audio": {"data": saved(said(QUESTION))}}])]
    async with (
        Client(stack.nats) as client,
        client.chat("assistant", messages, modalities=["audio"], temperature=0, seed=1) as stream,
    ):
        *frames, end = [frame async for frame in stream]
    texts = [frame for frame in frames if isinstance(frame, Text)]
    assert "".join(frame.text for frame in texts) == "The capital of France is Paris."
    assert sum(len(frame.token_ids) for frame in texts) == end.usage.output_tokens
    assert sum(frame.seconds for frame in frames if isinstance(frame, Audio)) == end.usage.audio_seconds > 1
    assert list(map(words_of, end.result["heard"])) == [words_of(QUESTION)]


def test_the_first_example_in_the_readme(stack, tmp_path):
    line = examples("README.md", "sh")[1].replace("./run", " ".join(OMNIBUS))
    environment = clean_environment(OMNIBUS_NATS=stack.nats)
    result = subprocess.run(
        line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
    )
    assert "Paris" in result.stdout
    assert read_wav((tmp_path / "answer.wav").read_bytes())[0].max() > 0.1


def test_the_example_in_the_chat_manual(stack, tmp_path):
    (tmp_path / "question.wav").write_bytes(saved(said(QUESTION)))
    code = examples("docs/chat.md", "python")[0].replace("http://127.0.0.1:8000", stack.url)
    assert "stream=True" in code
    code = code.replace("stream=True", "stream=True, seed=1")
    assert "Paris" in subprocess.check_output([OMNIBUS[0], "-c", code], cwd=tmp_path, text=True)
    assert read_wav((tmp_path / "answer.wav").read_bytes())[0].max() > 0.1


def test_the_example_in_the_manual_of_live_conversation(stack, tmp_path):
    (tmp_path / "question.wav").write_bytes(saved(said(QUESTION, RATE), RATE))
    code = examples("docs/realtime.md", "python")[0].replace(
        "//127.0.0.1:8000", stack.url.removeprefix("http:")
    )
    assert "Paris" in subprocess.check_output([OMNIBUS[0], "-c", code], cwd=tmp_path, text=True)
    assert read_wav((tmp_path / "answer.wav").read_bytes())[0].max() > 0.1


def test_the_chat_command_takes_a_turn_for_each_line(stack):
    command = [*OMNIBUS, "chat", "--temperature", "0", "--max-tokens", "20", "--nats", stack.nats]
    lines = f"{QUESTION}\n\nAnd of Italy?\n"
    first, second = subprocess.check_output(
        command, input=lines, text=True, env=clean_environment()
    ).splitlines()
    assert "Paris" in first
    assert "Rome" in second


def test_the_sdk_gets_a_transcript_in_every_format(sdk):
    sentences = EIGHT[1:3]  # Two sentences are the fewest that make more than one subtitle.
    file = ("a.wav", saved(np.concatenate([np.pad(said(text), 8000) for text in sentences])))

    def ask(response_format, **fields):
        return sdk.audio.transcriptions.create(
            model="whisper-1", file=file, response_format=response_format, **fields
        )

    plain, verbose = ask("json"), ask("verbose_json", timestamp_granularities=["word", "segment"])
    assert word_error_rate(" ".join(sentences), plain.text) == 0
    assert ask("text") == f"{plain.text}\n"
    assert (verbose.language, plain.usage.seconds) == ("english", np.ceil(verbose.duration))
    assert [word.word.lower() for word in verbose.words] == words_of(verbose.text) == words_of(plain.text)
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())

    cues = re.findall(r"00:00:(\S+) --> 00:00:(\S+)\n(.+?)\n\n", ask("vtt"), re.DOTALL)
    assert len(cues) > 1
    assert " ".join(text for _, _, text in cues).split() == verbose.text.split()
    assert {float(start) for start, _, _ in cues} <= {word.start for word in verbose.words}
    assert ask("srt") == "".join(
        f"{n}\n00:00:{start.replace('.', ',')} --> 00:00:{end.replace('.', ',')}\n{text}\n\n"
        for n, (start, end, text) in enumerate(cues, 1)
    )

    *deltas, done = sdk.audio.transcriptions.create(
        model="whisper-1", file=file, stream=True, include=["subtitles"]
    )
    times = [(segment["start"], segment["end"]) for delta in deltas for segment in delta.segments]
    assert times == [(segment.start, segment.end) for segment in verbose.segments]
    assert done.subtitles == {"srt": ask("srt"), "vtt": ask("vtt")}


def test_a_long_recording_streams_in_the_formats_of_both_openai_and_vllm(stack, sdk):
    file = saved(np.tile(said(PARAGRAPH), 2))
    *deltas, done = sdk.audio.transcriptions.create(model="gpt-4o-transcribe", file=file, stream=True)
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert [event.choices[0]["delta"]["content"] for event in deltas] == [event.delta for event in deltas]
    assert (done.type, done.text) == ("transcript.text.done", "".join(event.delta for event in deltas))
    assert word_error_rate(f"{PARAGRAPH} {PARAGRAPH}", done.text) < 0.02
    assert post_recording(stack, saved(np.zeros(8000)), stream="true").text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp3", "libmp3lame"),
        ("mp4", "aac"),
        ("webm", "libopus"),
        ("ogg", "libopus"),
        ("flac", "flac"),
        ("mpeg", "mp2"),
    ],
)
def test_the_usual_containers_are_transcribed(stack, container, codec):
    file = muxed(container, codec, said(TEXT, 48_000))
    assert words_of(post_recording(stack, ("wrong.wav", file)).json()["text"]) == words_of(TEXT)


def test_a_file_of_nearly_25_mib_with_its_speech_in_one_channel(stack):
    samples = np.zeros((25 * 2**20 // 8 - 100, 2), np.float32)
    speech = said(TEXT, 96_000)
    samples[-len(speech) :, 1] = speech
    assert words_of(
        post_recording(stack, saved(samples, 96_000, subtype="FLOAT")).json()["text"]
    ) == words_of(TEXT)
    too_long = post_recording(stack, bytes(25 * 2**20 + 1))
    assert (too_long.status_code, too_long.json()["error"]["param"]) == (413, "file")


@pytest.mark.skipif(
    not KENNEDY.exists(),
    reason="needs $TEST_DATA/jfk.flac, which is tests/jfk.flac in github.com/openai/whisper",
)
@pytest.mark.parametrize("pause", [1, 10])
def test_a_real_voice_is_not_lost_after_another(stack, pause):
    real, rate = soundfile.read(KENNEDY)
    file = saved(
        np.concatenate([said(QUESTION, rate), np.zeros(pause * rate), real[:, 0]]),
        rate,
    )
    expected = f"{QUESTION} And so my fellow Americans, "
    expected += "ask not what your country can do for you, ask what you can do for your country."
    assert (
        word_error_rate(expected, post_recording(stack, file, language="en-US", model="").json()["text"])
        < 0.05
    )


async def test_another_language_is_detected_and_translated(stack, sdk, tmp_path):
    reader = load_stage(kokoro.checkpoint(tmp_path / "checkpoint"), threads=1)
    spanish = {"input": "Muchas gracias por todo, amigo. Mi casa es muy grande.", "language": "es"}
    file = saved((await synthesize(reader, spanish, seed=1)).samples, 24_000)
    assert post_recording(stack, file, response_format="verbose_json").json()["language"] == "spanish"
    assert "gracias" in words_of(post_recording(stack, file, language="Spanish").json()["text"])
    assert "thank" in words_of(sdk.audio.translations.create(model="whisper-1", file=file).text)


@pytest.mark.parametrize(
    ("file", "fields", "param", "says"),
    [
        (None, {}, "file", "required"),
        (b"", {}, "file", "empty"),
        (b"<html>Not found</html>", {"stream": "true"}, "file", "not audio"),
        (b"ffconcat version 1.0\nfile a.wav\n", {}, "file", "not audio"),
        (saved(np.zeros(0)), {}, "file", "audio"),
        (b"a", {"language": "Klingon"}, "language", "fr"),
        (b"a", {"response_format": "diarized_json"}, "response_format", "verbose_json"),
        (b"a", {"temperature": "nan"}, "temperature", "1"),
        (b"a", {"timestamp_granularities[]": "word"}, "timestamp_granularities", "verbose_json"),
        (b"a", {"include[]": "logprobs"}, "include", "Leave"),
        (b"a", {"include[]": "subtitles"}, "include", "stream"),
    ],
    ids=range(11),
)
def test_a_bad_transcription_request_names_its_field(stack, file, fields, param, says):
    response = post_recording(stack, file, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param), error
    assert says in error["message"]


def test_the_transcribe_command_prints_the_text_or_writes_the_format_of_the_suffix(stack, tmp_path):
    (tmp_path / "a.wav").write_bytes(saved(said(TEXT)))

    def run_command(*arguments):
        return fork_omnibus("transcribe", *arguments, "--nats", stack.nats, cwd=tmp_path)

    assert words_of(run_command("a.wav").stdout) == words_of(TEXT)
    (tmp_path / "large.wav").write_bytes(
        saved(np.tile(said(TEXT, 192_000)[:, None], 8), 192_000, subtype="DOUBLE")
    )
    assert (tmp_path / "large.wav").stat().st_size > 25 * 2**20
    run_command("large.wav", "-o", "a.json")
    assert len(json.loads((tmp_path / "a.json").read_text())["words"]) == len(words_of(TEXT))
    assert re.fullmatch(r"omnibus: file: The file is not audio.*\n", run_command("a.json").stderr)


def test_the_whisper_log_holds_only_the_start_and_a_line_for_each_request(stack):
    def read_log():
        return "".join(re.findall(r"\[whisper[^]]*\] (.*\n)", stack.output))

    post_recording(stack, saved(np.zeros(8000))).raise_for_status()
    wait_until(lambda: "Request" in read_log())
    assert re.fullmatch(r"(?s).*Serving on \S+\n([^\n]*Request( \w+=\S+)+\n)+", read_log())
    assert "Warning" not in read_log()


async def test_a_live_turn_is_answered_aloud_and_its_truncation_keeps_what_was_played(stack):
    async with open_call(stack.url, "model=gpt-realtime") as call:
        assert (await call.refused("session.update", session={"tools": [{"name": "a"}]}))["param"] == "tools"
        await call.update(max_output_tokens=60, audio={"output": {"voice": "marin"}})
        await call.speak(said(QUESTION, RATE), silence(1))
        assert "Paris" in deltas(await call.until("response.done"), "response.output_audio_transcript")
        await call.add(message("Tell me a story about a dog."))
        events = await call.respond()
        answer = events[-1]["response"]["output"][0]
        await call.send("conversation.item.truncate", item_id=answer["id"], audio_end_ms=2000)
        kept = (await call.retrieve(answer["id"]))["content"][0]["transcript"]
    played = transcribe(saved(np.frombuffer(audio_of(events), "<i2")[: 2 * RATE], RATE))
    assert answer["content"][0]["transcript"].startswith(kept)
    assert len(words_of(kept)) == pytest.approx(len(words_of(played)), abs=2)
    assert len(words_of(kept)) >= 2


async def test_a_live_history_is_cut_after_an_answer_and_prefilled_before_the_next(stack):
    limits = {"type": "retention_ratio", "retention_ratio": 0.6, "token_limits": {"post_instructions": 300}}
    async with open_call(stack.url) as call:
        await call.update(output_modalities=["text"], max_output_tokens=4, truncation=limits)
        for number in range(12):
            await call.add(message(f"Note {number}: {TEXT}", id=f"note{number}"))
            await call.add(message("I see.", "assistant"))
        await call.add(message(QUESTION))
        await call.respond(input=[message(" ".join([TEXT] * 30))])  # Its prompt is not the history.
        assert await call.so_far() == []
        await call.add(message(QUESTION))
        before = (await call.respond())[-1]["response"]["usage"]
        assert of_type(await call.so_far(), "conversation.item.deleted")[0]["item_id"] == "note0"
        await call.add(message("And of Spain?"))
        after = (await call.respond())[-1]["response"]["usage"]
    assert before["input_tokens"] > 300 > after["input_tokens"] > 120
    assert after["input_tokens"] - after["input_token_details"]["cached_tokens"] < 48


def test_open_webuis_built_in_tools_do_not_stop_a_model_that_has_none(stack):
    def status(base, **fields):
        tools = [{"type": "function", "function": {"name": "get_current_timestamp"}}]
        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 1} | fields
        return sync_http.post(f"{stack.url}{base}/chat/completions", json=body).status_code

    assert [status("/open-webui/v1", model=name) for name in ("assistant", "smollm2")] == [200, 200]
    assert [status("/open-webui/v1", tool_choice="required"), status("/v1")] == [400, 400]


def test_every_example_of_the_openapi_document_succeeds(stack):
    replies = send_examples(stack.url, lambda path: path not in (SOUNDS, IMAGES), saved(said(QUESTION)))
    assert "capital of France" in replies["post", "/v1/audio/transcriptions", ""].json()["text"]
    assert replies["post", "/v1/chat/completions", "A spoken answer"].json()["choices"][0]["message"]["audio"]


async def test_a_call_wakes_all_its_models_before_its_first_turn(stack):
    async with Client(stack.nats) as client, open_call(stack.url) as call:
        assert sync_http.post(f"{stack.url}/v1/omni/sleep", json={}).status_code == 200
        assert {each.state for each in await client.models("list")} == {"unloaded"}
        await call.speak(silence(0.1))
        async with asyncio.timeout(120):
            while {each.state for each in await client.models("list")} != {"ready"}:
                pass
        await call.add(message(QUESTION))
        assert audio_of(await call.respond(max_output_tokens=8))
