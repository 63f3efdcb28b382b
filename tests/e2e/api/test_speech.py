import base64
import io
import wave

import httpx
import numpy as np
import openai
import pytest

from tests.support.responses import events
from tests.support.sound import pitch, read_wav
from tests.support.stand_ins import PCM


@pytest.fixture
def speak(shared_site, http):
    return lambda **fields: http.post(
        shared_site.front.speech, json={"model": "tone", "input": "a b c"} | fields
    )


@pytest.fixture
def sdk(shared_site):
    with openai.OpenAI(base_url=f"{shared_site.front.url}/v1", api_key="unused", max_retries=0) as sdk:
        yield sdk


async def test_the_default_is_a_whole_wav_with_true_sizes(speak):
    response = await speak()
    assert (response.headers["content-type"], response.headers["x-sample-rate"]) == ("audio/wav", "16000")
    assert int(response.headers["content-length"]) == len(response.content) == 44 + 3 * len(PCM)
    assert int.from_bytes(response.content[4:8], "little") == len(response.content) - 8
    with wave.open(io.BytesIO(response.content)) as file:
        assert file.getparams()[:4] == (1, 2, 16_000, 12_000)
        assert file.readframes(12_000) == 3 * PCM


async def test_a_long_whole_file_is_complete(speak):
    assert (await speak(input="word " * 1000)).content[44:] == 1000 * PCM


async def test_a_whole_reply_tells_its_usage(speak):
    response = await speak(model="piper", input="Hello.", seed=1)
    tokens = [int(response.headers[f"x-vllm-omni-{kind}-tokens"]) for kind in ("input", "output", "total")]
    assert tokens[1:] == [(len(response.content) - 44) / 2 / 256, tokens[0] + tokens[1]]
    assert tokens[0] > 10
    assert response.headers["x-finish-reason"] == "stop"


async def test_a_streamed_wav_has_one_header_of_unknown_size(speak):
    response = await speak(stream_format="audio")
    assert response.headers["transfer-encoding"] == "chunked"
    assert response.content[4:8] == response.content[40:44] == b"\xff" * 4
    with wave.open(io.BytesIO(response.content)) as file:
        assert file.readframes(10**6) == 3 * PCM


@pytest.mark.parametrize(
    ("fields", "chunked", "rate"),
    [
        ({"response_format": "pcm"}, True, 16_000),
        ({"response_format": "pcm", "stream": False}, False, 16_000),
        ({"response_format": "pcm", "stream": True, "stream_format": "audio"}, True, 16_000),
        ({"response_format": "pcm", "voice": "alloy"}, True, 24_000),
        ({"response_format": "pcm", "voice": "alloy", "sample_rate": 8_000}, True, 8_000),
        ({"response_format": "wav", "voice": "alloy"}, True, 16_000),
        ({"response_format": "wav", "voice": "nova"}, False, 16_000),  # This is the model's own voice.
    ],
)
async def test_the_clients_style_sets_chunking_and_the_pcm_rate(speak, fields, chunked, rate):
    response = await speak(**fields)
    assert ("content-length" not in response.headers) is chunked
    assert int(response.headers["x-sample-rate"]) == rate
    samples = np.frombuffer(response.content[44 if fields["response_format"] == "wav" else 0 :], "<i2")
    assert len(samples) == 0.75 * rate
    assert pitch(samples / 32768, rate) == pytest.approx(400, rel=0.01)


@pytest.mark.parametrize("fields", [{"stream": True}, {"stream_format": "sse"}])
async def test_server_sent_events_carry_a_header_the_audio_and_an_end(speak, fields):
    response = await speak(input="a b", **fields)
    header, *deltas, done = events(response.text)
    assert response.headers["content-type"] == "text/event-stream"
    assert len(base64.b64decode(header["audio"])) == 44
    assert base64.b64decode("".join(delta["audio"] for delta in deltas), validate=True) == 2 * PCM
    assert (done["type"], done["finish_reason"]) == ("speech.audio.done", "stop")


async def test_null_unknown_and_reserved_fields_are_ignored(speak):
    fields = {
        "speed": None,
        "voice": "Default",
        "unknown": 1,
        "instructions": "Be warm.",
        "language": "en-GB",
        "word_timestamps": False,
    }
    reserved = {"window": 0, "parts": True, "more": True, "dtype": "float32"}
    assert (await speak(**fields, **reserved)).content[44:] == 3 * PCM


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_body_saved_on_windows_is_read(shared_site, http, encoding):
    body = '{"model": "tone",\r\n"input": "café"}\r\n'.encode(encoding)
    assert (await http.post(shared_site.front.speech, content=body)).content[44:] == PCM


@pytest.mark.parametrize("fields", [{"voice": "NOVA"}, {"voice": {"id": "nova"}}, {"speaker": "Nova"}])
async def test_a_voice_is_named_in_any_case_by_id_or_as_speaker(speak, fields):
    assert read_wav((await speak(**fields)).content)[0].max() == pytest.approx(0.25, abs=0.001)


@pytest.mark.parametrize("text", ["...", "?!", "🙂"])
async def test_nothing_to_pronounce_is_a_short_silence(speak, text):
    samples, rate = read_wav((await speak(model="piper", input=text, speed=2)).content)
    assert len(samples) == rate / 10
    assert not samples.any()


@pytest.mark.parametrize(
    ("fields", "code", "says"),
    [
        ({"input": None}, "invalid_request", "required"),
        ({"input": " \n"}, "invalid_request", "no text"),
        ({"input": ["a"]}, "invalid_request", "string"),
        ({"input": "a" * 100_001}, "invalid_request", "100000"),
        ({"speed": 0.1}, "invalid_request", "0.25"),
        ({"seed": 2**63}, "invalid_request", "less than"),
        ({"sample_rate": 0}, "invalid_request", "8000"),
        ({"stream_format": "ws"}, "invalid_request", "'sse'"),
        ({"model": "m" * 5000}, "invalid_request", "256"),
        ({"voice": "nobody"}, "unknown_voice", "Nova, plain"),
        ({"voice": "v" * 2_000_000}, "unknown_voice", "Nova, plain"),
        ({"response_format": "aiff"}, "unsupported", "pcm, wav"),
        ({"ref_audio": "data:audio/wav;base64," + "A" * 10_000_000}, "unsupported", "cannot clone"),
        ({"speaker_embedding": ["x"]}, "invalid_request", "number"),
        ({"ref_audio": "file:///etc/hostname"}, "invalid_request", "inline"),
        ({"language": "French"}, "unsupported", "speaks en"),
        ({"task_type": "VoiceDesign"}, "unsupported", "cannot design"),
        ({"speaker_embedding": [2**70]}, "unsupported", "cannot clone"),
        ({"speaker_embedding": [0.5]}, "unsupported", "cannot clone"),
        ({"ambient_sound": "Rain."}, "unsupported", "no use for it"),
        ({"ambient_sound": "a" * 4097}, "invalid_request", "4096"),
        ({"extra_params": {"": [0.5] * 65}}, "invalid_request", "64"),
        ({"duration_seconds": 3}, "unsupported", "no use for it"),
        ({"duration_seconds": 0}, "invalid_request", "greater than 0"),
        ({"duration_seconds": 301}, "invalid_request", "300"),
        ({"ref_audio_2": "data:audio/wav;base64,AAAA"}, "unsupported", "no use for it"),
        ({"emo_audio": "data:audio/wav;base64,AAAA"}, "unsupported", "no use for it"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_field_is_a_400_that_names_it(speak, fields, code, says):
    response = await speak(**fields)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (400, code, "invalid_request_error")
    assert [error["param"]] == list(fields)
    assert says in error["message"]
    assert len(error["message"]) < 300


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v1/audio/speech", b"", 400),
        ("POST", "/v1/audio/speech", b"[]", 400),
        ("POST", "/v1/audio/speech", rb'{"input": "\ud800"}', 400),
        ("POST", "/v1/audio/speech", rb'{"input": "a", "voice": "\ud800"}', 400),
        ("POST", "/v1/audio/speech", rb'{"input": "a", "model": "\ud800"}', 404),
        ("POST", "/v1/audio/speech", b'{"input": "a", "speed": NaN}', 400),
        ("POST", "/v1/audio/speech", b'{"input": "\xe9"}', 400),
        ("POST", "/v1/audio/speech", b'{"input": "a", "x": ' + b"[" * 100_000, 400),
        ("POST", "/v1/audio/speech", b" " * 17_000_000, 413),
        ("GET", "/v1/audio/speech", b"", 405),
        ("GET", "/readyz", b"", 404),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_every_refusal_has_openais_body_and_a_request_id(shared_site, http, method, path, body, status):
    response = await http.request(method, shared_site.front.url + path, content=body)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert response.headers["x-request-id"].startswith("req_")


@pytest.mark.parametrize("name", ["nothing", "a b\r\nPUB x 0", "*", ">", "日本語"])
async def test_an_unknown_model_is_a_404_naming_those_that_exist(speak, name):
    response = await speak(model=name)
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert "piper, tone" in response.json()["error"]["message"]


def test_the_openai_client_speaks_streams_and_lists(sdk):
    request = {"model": "tts-1", "voice": "alloy", "input": "Good morning.", "extra_body": {"seed": 1}}
    samples, rate = read_wav(sdk.audio.speech.create(**request, response_format="wav").content)
    with sdk.audio.speech.with_streaming_response.create(**request, response_format="pcm") as response:
        pcm = b"".join(response.iter_bytes())
    assert len(pcm) / 2 / 24_000 == pytest.approx(len(samples) / rate, abs=0.001)
    assert [model.id for model in sdk.models.list()] == ["echo", "piper", "tone"]
    with pytest.raises(openai.BadRequestError) as caught:
        sdk.audio.speech.create(**request, response_format="wav", speed=9)
    assert (caught.value.param, caught.value.code) == ("speed", "invalid_request")


async def test_a_runaway_that_was_cut_never_looks_whole(speak, shared_site, http):
    assert (await speak(input="a runaway")).headers["x-finish-reason"] == "length"
    assert events((await speak(input="a runaway", stream=True)).text)[-1]["finish_reason"] == "length"
    with pytest.raises(httpx.RemoteProtocolError):
        await speak(input="a runaway", stream_format="audio")
    batch = {"model": "tone", "items": [{"input": "a runaway"}, {"input": "a"}]}
    results = (await http.post(f"{shared_site.front.speech}/batch", json=batch)).json()["results"]
    assert [result["finish_reason"] for result in results] == ["length", "stop"]
