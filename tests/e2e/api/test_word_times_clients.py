"""Real Piper's word times reach real clients, and agree in every delivery."""

import base64
import json
import subprocess
import sys

import numpy as np
import openai
import pytest

from tests.support.manual import examples
from tests.support.processes import clean_environment, fork_omnibus
from tests.support.responses import events, speech_socket
from tests.support.sound import read_wav

pytestmark = pytest.mark.real_weights

WORDS = ["It", "costs", "$30,", "I", "think.", "Pay", "now."]
TEXT = "It costs **$30**, I think. [pause:2s] Pay now."
SPEECH = {"input": TEXT, "seed": 1, "word_timestamps": True}


@pytest.fixture(scope="module")
def whole(shared_site):
    with openai.OpenAI(base_url=f"{shared_site.front.url}/v1", api_key="unused") as sdk:
        response = sdk.audio.speech.with_raw_response.create(
            model="tts-1", voice="alloy", input=TEXT, response_format="wav", extra_body=SPEECH
        )
    return json.loads(response.headers["x-word-timestamps"]), *read_wav(response.content)


def test_openais_client_gets_the_written_words_where_they_sound(whole):
    words, samples, rate = whole

    def peak(start_ms, end_ms):
        return np.abs(samples[start_ms * rate // 1000 : end_ms * rate // 1000]).max()

    assert [word["word"] for word in words] == WORDS
    assert min(peak(word["start_ms"], word["end_ms"]) for word in words) > 0.03
    assert max(words, key=lambda word: word["end_ms"] - word["start_ms"])["word"] == "$30,"
    before, after = words[4]["end_ms"], words[5]["start_ms"]
    assert after - before >= 2000
    assert peak(before + 150, after - 150) < 0.03


async def test_every_delivery_gives_the_same_times(shared_site, http, whole):
    front = shared_site.front
    stream = events((await http.post(front.speech, json=SPEECH | {"stream": True})).text)
    assert [word for event in stream for word in event.get("timestamps", ())] == whole[0]

    batch = await http.post(f"{front.speech}/batch", json={"items": [SPEECH]})
    assert batch.json()["results"][0]["timestamps"] == whole[0]

    body = {"model": "kokoro", "input": TEXT, "seed": 1}
    lines = map(json.loads, (await http.post(f"{front.url}/dev/captioned_speech", json=body)).iter_lines())
    starts = [round(1000 * word["start_time"]) for line in lines for word in line["timestamps"]]
    assert starts == [word["start_ms"] for word in whole[0]]

    async with speech_socket(front.url) as client:
        await client.send("session.config", **SPEECH, stream_audio=True, response_format="pcm")
        await client.send("input.text", text=TEXT)
        await client.send("input.done")
        _, *chunks, _ = await client.until("audio.done")
    assert chunks[-1]["timestamps"] == whole[0]
    assert sum(len(base64.b64decode(chunk["audio_b64"])) for chunk in chunks) == 2 * len(whole[1])


def test_say_writes_a_cue_on_each_side_of_the_pause(shared_site, tmp_path, whole):
    fork_omnibus("say", TEXT, "--seed", 1, "--subtitles", "a.srt", "--nats", shared_site.nats, cwd=tmp_path)
    last = (tmp_path / "a.srt").read_text().strip().split("\n\n")[-1].splitlines()
    start = whole[0][5]["start_ms"]
    assert (last[1][:12], last[2]) == (f"00:00:{start // 1000:02},{start % 1000:03}", "Pay now.")


def test_the_manuals_example_saves_the_speech_and_prints_its_words(shared_site, tmp_path):
    code = examples("docs/word-times.md", "python")[0].replace("http://127.0.0.1:8000", shared_site.front.url)
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=clean_environment(), text=True
    )
    assert "'word': 'there.'" in printed
    assert read_wav((tmp_path / "hello.wav").read_bytes())[0].max() > 0.1
