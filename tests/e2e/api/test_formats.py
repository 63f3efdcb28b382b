import base64
import io
import wave

import numpy as np
import openai
import pytest
import soundfile
from scipy.signal import resample_poly

from tests.support.processes import sync_http
from tests.support.recordings import saved
from tests.support.responses import MEDIA_TYPES, events
from tests.support.sound import decode, pitch, transcribe, words_of
from tests.support.texts import SHORT

# Each text has two sentences, so that it comes in several chunks, and a last word that no other has.
SENTENCES = {
    "wav": "Good evening. Your table is ready.",
    "mp3": "Come in. The door is open.",
    "opus": "Thank you. I need some water.",
    "aac": "Look there. It is a garden.",
    "flac": "Sleep well. See you tomorrow.",
    "mulaw": "Hello. This is my family.",
    "alaw": "Good night. I will call my brother.",
}


@pytest.fixture
def post(shared_site, http):
    async def post(**fields):
        return (await http.post(shared_site.front.speech, json={"seed": 1} | fields)).raise_for_status()

    return post


def join_events(response):
    return b"".join(base64.b64decode(event["audio"]) for event in events(response.text) if "audio" in event)


@pytest.fixture(scope="module")
def clips(shared_site):
    """Each format's sentence as raw PCM, and then whole, chunked and in events."""

    def speak(name, **fields):
        request = {"input": SENTENCES[name], "seed": 1, "response_format": name} | fields
        return sync_http.post(shared_site.front.speech, json=request).raise_for_status()

    deliveries = (
        {"response_format": "pcm"},
        {"stream": False},
        {"stream_format": "audio"},
        {"stream_format": "sse"},
    )
    return {name: [speak(name, **fields) for fields in deliveries] for name in MEDIA_TYPES}


@pytest.fixture(scope="module")
def transcript(clips):
    """Whisper pads any input to 30 s, so the chunked clips are joined before they are transcribed."""
    pieces = []
    for name, (_, _, chunked, _) in clips.items():
        (samples,), rate = decode(chunked.content, name)
        pieces += [resample_poly(samples, 16_000, rate), np.zeros(8000)]
    # Whisper drops the end of a recording in which the bandwidth changes, so G.711's 8 kHz goes by itself.
    return [
        word
        for group in (pieces[:-4], pieces[-4:])
        for word in words_of(transcribe(saved(np.concatenate(group))))
    ]


@pytest.mark.real_weights
@pytest.mark.parametrize("name", MEDIA_TYPES)
def test_each_format_and_delivery_is_one_clip_with_its_last_word(clips, transcript, name):
    pcm, whole, chunked, sse = clips[name]
    assert whole.headers["content-type"] == chunked.headers["content-type"] == MEDIA_TYPES[name]
    assert join_events(sse) == chunked.content
    assert whole.content[44:] == chunked.content[44:]
    for data in (whole.content, chunked.content):
        (samples,), rate = decode(data, name)
        assert len(samples) / rate == pytest.approx(len(pcm.content) / 2 / 22_050, abs=0.1)
    assert words_of(SENTENCES[name])[-1] in transcript, " ".join(transcript)


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("mp3", 8_000, 8_000),
        ("mp3", 20_000, 22_050),
        ("mp3", 192_000, 48_000),
        ("opus", 22_050, 24_000),
        ("opus", 44_100, 48_000),
        ("aac", 44_100, 44_100),
        ("aac", 9_000, 11_025),
        ("flac", 100_001, 100_001),
        ("mulaw", None, 8_000),
        ("alaw", None, 8_000),
    ],
)
async def test_any_rate_and_speed_keep_the_pitch(post, name, asked, given):
    response = await post(model="tone", input="a " * 16, speed=2, response_format=name, sample_rate=asked)
    (samples,), rate = decode(response.content, name)
    assert (int(response.headers["x-sample-rate"]), rate) == (given, 48_000 if name == "opus" else given)
    assert 1.95 < len(samples) / rate < 2.25  # MP3 and AAC pad by two frames, which are long at low rates.
    assert pitch(samples, rate) == pytest.approx(400, rel=0.02)


async def test_flac_is_whole_by_default_and_states_its_length(post):
    response = await post(model="tone", input="a b c", response_format="flac")
    assert "content-length" in response.headers
    assert soundfile.info(io.BytesIO(response.content)).frames == 12_000


@pytest.mark.parametrize("name", ["mulaw", "alaw"])
async def test_g711_has_one_rate(shared_site, http, name):
    response = await http.post(
        shared_site.front.speech, json={"input": "a", "response_format": name, "sample_rate": 16000}
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, "sample_rate")


@pytest.mark.parametrize("name", ["mp3", "opus", "aac", "flac"])
async def test_the_first_chunk_can_be_played_before_the_rest_is_made(shared_site, http, name):
    request = {
        "model": "tone",
        "input": "a hold",
        "response_format": name,
        "stream_format": "audio",
    }
    with shared_site.tone.holding():
        async with http.stream("POST", shared_site.front.speech, json=request) as response:
            (samples,), rate = decode(await anext(response.aiter_raw()), name)
    assert 0.05 < len(samples) / rate <= 0.26


# Each test below sends what a real client sends, and checks what that client needs.


def test_openais_sdk_gets_mp3_by_default(shared_site):
    with openai.OpenAI(base_url=f"{shared_site.front.url}/v1", api_key="unused") as sdk:
        speech = sdk.audio.speech.create(
            model="gpt-4o-mini-tts", voice="coral", input=SHORT, instructions="Be warm."
        )
    assert soundfile.info(io.BytesIO(speech.content)).format == "MP3"


async def test_pipecat_gets_chunked_24_khz_pcm(post):
    response = await post(model="gpt-4o-mini-tts", voice="alloy", input=SHORT, response_format="pcm")
    assert (response.headers["transfer-encoding"], response.headers["x-sample-rate"]) == ("chunked", "24000")


async def test_livekit_gets_mp3_in_events(post):
    request = {"model": "gpt-4o-mini-tts", "voice": "ash", "response_format": "mp3", "speed": 1.0}
    response = await post(**request, input=SHORT, stream_format="sse")
    assert response.headers["content-type"] == "text/event-stream"
    assert soundfile.info(io.BytesIO(join_events(response))).format == "MP3"


@pytest.mark.parametrize("fields", [{"input": "!"}, {"input": SHORT, "response_format": "mp3", "speed": 1.1}])
async def test_open_webui_and_sillytavern_get_real_mp3(post, fields):
    response = await post(model="tts-1", voice="alloy", **fields)
    assert response.headers["content-type"] == "audio/mpeg"
    assert soundfile.info(io.BytesIO(response.content)).format == "MP3"


async def test_wyoming_gets_a_wav_that_python_reads(post):
    response = await post(model="tts-1", voice="alloy", input=SHORT, response_format="wav")
    with wave.open(io.BytesIO(response.content[:2048])) as file:
        assert (file.getframerate(), len(file.readframes(100))) == (22_050, 200)


async def test_librechat_can_join_files_end_to_end(post):
    data = (await post(model="tts-1", voice="alloy", input=SHORT, backend="x")).content
    assert decode(data + data, "mp3")[0].size == 2 * decode(data, "mp3")[0].size
