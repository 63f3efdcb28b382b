"""The transcription routes, with the default Whisper in its own worker."""

import json
import re

import httpx
import numpy as np
import openai
import pytest
import soundfile

from tests.support.checkpoints import kokoro
from tests.support.processes import ROOT, Site, run_omnibus
from tests.support.recordings import muxed, said, saved
from tests.support.sound import word_error_rate, words_of
from tests.support.texts import EIGHT, PARAGRAPH

pytestmark = pytest.mark.real_weights
TEXT = EIGHT[3]
KENNEDY = ROOT.parent / "shared" / "data" / "jfk.flac"


@pytest.fixture(scope="module")
def ears(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("ears")) as site:
        site.whisper = site.worker("whisper")
        site.url = site.gateway().url
        site.sdk = openai.OpenAI(base_url=f"{site.url}/v1", api_key="unused", max_retries=0).audio
        yield site


def post(ears, file, **fields):
    files = {"file": file} if file is not None else {"other": b""}
    return httpx.post(f"{ears.url}/v1/audio/transcriptions", files=files, data=fields, timeout=120)


def test_the_sdk_gets_every_format(ears):
    def ask(response_format, **fields):
        file = ("a.wav", saved(np.concatenate([np.pad(said(text), 8000) for text in EIGHT[1:5]])))
        return ears.sdk.transcriptions.create(
            model="whisper-1", file=file, response_format=response_format, **fields
        )

    plain, verbose = ask("json"), ask("verbose_json", timestamp_granularities=["word", "segment"])
    assert word_error_rate(" ".join(EIGHT[1:5]), plain.text) == 0
    assert ask("text") == f"{plain.text}\n"
    assert (verbose.language, plain.usage.seconds) == ("english", np.ceil(verbose.duration))
    assert [word.word.lower() for word in verbose.words] == words_of(verbose.text) == words_of(plain.text)
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())

    cues = [(f"00:00:{s.start:06.3f} --> 00:00:{s.end:06.3f}", s.text.strip()) for s in verbose.segments]
    assert len(cues) > 1
    assert ask("vtt") == "WEBVTT\n\n" + "".join(f"{times}\n{text}\n\n" for times, text in cues)
    assert ask("srt") == "".join(
        f"{n}\n{times.replace('.', ',')}\n{text}\n\n" for n, (times, text) in enumerate(cues, 1)
    )


def test_a_long_recording_is_streamed_with_both_sets_of_keys(ears):
    file = saved(np.tile(said(PARAGRAPH), 2))
    *deltas, done = ears.sdk.transcriptions.create(model="gpt-4o-transcribe", file=file, stream=True)
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert [event.choices[0]["delta"]["content"] for event in deltas] == [event.delta for event in deltas]
    assert (done.type, done.text) == ("transcript.text.done", "".join(event.delta for event in deltas))
    assert word_error_rate(f"{PARAGRAPH} {PARAGRAPH}", done.text) < 0.02
    assert post(ears, saved(np.zeros(8000)), stream="true").text.endswith("data: [DONE]\n\n")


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
def test_the_usual_containers(ears, container, codec):
    file = muxed(container, codec, said(TEXT, 48_000))
    assert words_of(post(ears, ("wrong.wav", file)).json()["text"]) == words_of(TEXT)


def test_a_file_of_nearly_25_mib_with_its_speech_in_one_channel(ears):
    samples = np.zeros((25 * 2**20 // 8 - 100, 2), np.float32)
    speech = said(TEXT, 96_000)
    samples[-len(speech) :, 1] = speech
    assert words_of(post(ears, saved(samples, 96_000, subtype="FLOAT")).json()["text"]) == words_of(TEXT)
    too_long = post(ears, bytes(25 * 2**20 + 1))
    assert (too_long.status_code, too_long.json()["error"]["param"]) == (413, "file")


@pytest.mark.skipif(not KENNEDY.exists(), reason="needs jfk.flac, from the tests of openai/whisper")
@pytest.mark.parametrize("pause", [1, 10])
def test_a_real_voice_is_not_lost_after_another(ears, pause):
    real, rate = soundfile.read(KENNEDY)
    file = saved(
        np.concatenate([said("What is the capital of France?", rate), np.zeros(pause * rate), real[:, 0]]),
        rate,
    )
    expected = "What is the capital of France? And so my fellow Americans, "
    expected += "ask not what your country can do for you, ask what you can do for your country."
    assert word_error_rate(expected, post(ears, file, language="en-US", model="").json()["text"]) < 0.05


def test_another_language_is_detected_and_translated(ears, tmp_path):
    ears.worker(kokoro.checkpoint(tmp_path), "--served-model-name", "reader")
    spanish = {"input": "Muchas gracias por todo, amigo. Mi casa es muy grande.", "language": "es"}
    file = httpx.post(f"{ears.url}/v1/audio/speech", json=spanish, timeout=120).raise_for_status().content
    assert post(ears, file, response_format="verbose_json").json()["language"] == "spanish"
    assert "gracias" in words_of(post(ears, file, language="Spanish").json()["text"])
    assert "thank" in words_of(ears.sdk.translations.create(model="whisper-1", file=file).text)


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
    ],
    ids=range(10),
)
def test_a_bad_request_names_its_field(ears, file, fields, param, says):
    response = post(ears, file, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], says in error["message"]) == (400, param, True), error


def test_the_command_prints_the_text_or_writes_what_the_suffix_names(ears, tmp_path):
    (tmp_path / "a.wav").write_bytes(saved(said(TEXT)))

    def transcribe(*arguments):
        return run_omnibus("transcribe", *arguments, "--nats", ears.nats, cwd=tmp_path)

    assert words_of(transcribe("a.wav").stdout) == words_of(TEXT)
    (tmp_path / "large.wav").write_bytes(
        saved(np.tile(said(TEXT, 192_000)[:, None], 8), 192_000, subtype="DOUBLE")
    )
    assert (tmp_path / "large.wav").stat().st_size > 25 * 2**20
    transcribe("large.wav", "-o", "a.json")
    assert len(json.loads((tmp_path / "a.json").read_text())["words"]) == len(words_of(TEXT))
    assert re.fullmatch(r"omnibus: file: The file is not audio.*\n", transcribe("a.json").stderr)


def test_the_log_holds_nothing_but_the_start_and_a_line_a_request(ears):
    assert re.fullmatch(r"(?s).*Serving on \S+\n([^\n]*Request( \w+=\S+)+\n)*", ears.whisper.output)
    assert "Warning" not in ears.whisper.output
