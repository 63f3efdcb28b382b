import asyncio
import base64
import hashlib
import json
from urllib.parse import quote

import numpy as np
import openai
import pytest

from omnibus import Client, OmnibusError
from tests.support.bucket import values
from tests.support.processes import Site, sync_http
from tests.support.recordings import hum, muxed, saved
from tests.support.sound import samples_of

WAV = saved(hum())


@pytest.fixture
def upload(voice_site, http):
    def upload(name, sample=None, part=("sample.wav", "audio/wav"), **fields):
        parts = {key: (None, value) for key, value in {"name": name, "consent": "yes", **fields}.items()}
        parts |= {} if sample is None else {"audio_sample": (part[0], sample, part[1])}
        return http.post(voice_site.voices, files=parts)

    return upload


@pytest.fixture
async def caller(voice_site):
    async with Client(voice_site.nats) as client:
        yield client


async def play_back(client, voice, **fields):
    """Return what `mimic` was given: an embedding, or the digest of the reference audio."""
    return (await samples_of(client.speak("mimic", "a", voice=voice, **fields))).tolist()


def digest(sample):
    return [byte / 256 for byte in hashlib.sha256(sample).digest()]


async def test_a_voice_is_added_listed_replaced_and_deleted_through_two_gateways(
    voice_site, http, upload, caller
):
    body = (await upload("Ann", WAV, ref_text="Hum.", speaker_description="low")).json()
    assert body["success"] is True
    assert body["id"] == "Ann"
    assert body["object"] == "audio.voice"
    assert body["type"] == "audio_sample"
    facts = {
        "name": "Ann",
        "consent": "yes",
        "mime_type": "audio/wav",
        "file_size": len(WAV),
        "ref_text": "Hum.",
    }
    assert facts.items() <= body["voice"].items()

    other = f"{voice_site.other_front.url}/v1/audio/voices"
    listing = (await http.get(other)).json()
    assert {"ann", "builtin", "default", "nova", "plain"} <= set(listing["voices"])
    assert body["voice"] in listing["uploaded_voices"]
    assert "plain" not in (await http.get(other, params={"model": "mimic"})).json()["voices"]
    assert (await http.get(other, params={"model": "none"})).status_code == 404
    assert await play_back(caller, "ANN") == digest(WAV)

    await upload("ann", speaker_embedding="[1, 2, 3, 4]")
    assert await play_back(caller, "Ann") == [1, 2, 3, 4]

    assert (await http.delete(f"{other}/ANN")).json()["deleted"] is True
    with pytest.raises(OmnibusError, match=r"Choose from: .*builtin"):
        await play_back(caller, "Ann")
    assert [(await http.delete(f"{other}/{name}")).status_code for name in ("Ann", "builtin")] == [404, 404]


@pytest.mark.parametrize(
    ("sample", "media_type"),
    [
        (saved(hum(rate=8000), 8000, subtype="PCM_U8"), "audio/wav"),
        (saved(hum(rate=96_000, channels=2), 96_000, subtype="PCM_24"), "audio/wav"),
        (saved(hum(channels=10), subtype="FLOAT"), "audio/wav"),
        (saved(hum(30, 44_100), 44_100, subtype="DOUBLE")[:10_400_000], "audio/wav"),
        (WAV[:4] + b"\xff" * 4 + WAV[8:40] + b"\xff" * 4 + WAV[44:], "audio/wav"),
        (saved(hum(30), kind="MP3"), "audio/mpeg"),
        (saved(hum(), kind="MP3") + bytes(1000), "audio/mpeg"),
        (saved(hum(1), kind="FLAC"), "audio/flac"),
        (saved(hum(), kind="OGG"), "audio/ogg"),
        (muxed("ipod", "aac"), "audio/mp4"),
        (muxed("adts", "aac"), "audio/aac"),
        (muxed("webm", "libopus"), "audio/webm"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
@pytest.mark.parametrize(
    "part", [(None, None), ("voice.txt", "text/plain")], ids=["no file name", "wrong type"]
)
async def test_samples_are_known_by_their_bytes_and_kept_as_given(upload, caller, sample, media_type, part):
    assert (await upload("recorded", sample, part)).json()["voice"]["mime_type"] == media_type
    assert (await caller.voices("get", name="recorded"))["audio_sample"] == sample


@pytest.mark.parametrize(
    "name", ["Dr. A. B..c.", "李 小龙", "Zoe\u0308", "a*>b?#%20+", "🙂" * 100, "علی\u200cرضا", "👩\u200d🚀"]
)
async def test_a_voice_may_be_named_in_any_script(voice_site, http, upload, caller, name):
    assert (await upload(name, speaker_embedding="[4, 3, 2, 1]")).json()["id"] == name
    assert await play_back(caller, name.upper().replace("E\u0308", "Ë")) == [4, 3, 2, 1]
    assert (await http.delete(f"{voice_site.voices}/{quote(name, safe='')}")).status_code == 200


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"sample": b""}, "audio_sample", "empty"),
        ({"sample": b"not audio" * 99}, "audio_sample", "not audio"),
        ({"sample": b"ffconcat version 1.0\nfile 'other.wav'\n"}, "audio_sample", "not audio"),
        ({"sample": saved(hum() * 0 + 0.1)}, "audio_sample", "silent"),
        ({"sample": saved(hum(0.5))}, "audio_sample", "at least 1 s"),
        ({"sample": saved(hum(600, 8000), 8000, "FLAC")}, "audio_sample", "longer than 30 s"),
        ({}, "audio_sample", "either"),
        ({"sample": WAV, "speaker_embedding": "[1, 2, 3, 4]"}, "audio_sample", "either"),
        ({"speaker_embedding": "[1, 2"}, "speaker_embedding", "JSON"),
        ({"speaker_embedding": "[1, NaN, 3, 4]"}, "speaker_embedding", "finite"),
        ({"speaker_embedding": "[1, 2, 3]"}, "speaker_embedding", "take 4"),
        ({"sample": WAV, "consent": ""}, "consent", "required"),
        ({"type": "prompt"}, "type", "prompt"),
        ({"sample": WAV, "name": "PLAIN"}, "name", "own voice"),
        ({"sample": WAV, "name": "a/b"}, "name", "slash"),
        ({"sample": WAV, "name": "\u200b"}, "name", "invisible"),
        ({"sample": WAV, "name": "Ann\u202e"}, "name", "u202e"),
        ({"sample": WAV, "name": "\u0301"}, "name", "letter"),
        ({"sample": WAV, "name": ".."}, "name", "cannot"),
        ({"sample": WAV, "name": "x" * 5000}, "name", "100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_refusal_names_its_cause_and_leaves_the_old_voice(upload, caller, fields, param, says):
    await caller.voices("add", name="old", consent="yes", audio_sample=WAV, created_at=1)
    response = await upload(**{"name": "old"} | fields)
    error = response.json()["error"]
    assert response.status_code == 400, error
    assert error["param"] == param, error
    assert says in error["message"]
    assert await play_back(caller, "old") == digest(WAV)


async def test_a_plain_form_takes_any_script_and_a_wrapped_embedding(voice_site, http, caller):
    form = {"name": "Åsa", "consent": "it’s mine", "speaker_embedding": "[[1, 2, 3, 5]]"}
    assert (await http.post(voice_site.voices, data=form)).json()["voice"]["consent"] == "it’s mine"
    assert await play_back(caller, "åsa") == [1, 2, 3, 5]
    assert "builtin" in (await http.get(voice_site.voices, params={"model": "tts-1"})).json()["voices"]


async def test_too_large_is_a_413_and_no_form_is_a_400(voice_site, http, upload):
    assert [(await upload("big", bytes(size))).status_code for size in (10_500_000, 12_000_000)] == [413, 413]
    assert (await http.post(voice_site.voices, json={"name": "a"})).status_code == 400


async def test_a_model_that_cannot_use_a_voice_says_so(voice_site, http, upload):
    await upload("sampled", WAV)
    cases = (
        ("tone", "sampled", "cannot clone a voice from a sample"),
        ("mimic", "nobody", "sampled"),
        ("tone", "nobody", ": Nova, plain."),
    )
    for model, voice, says in cases:
        response = await http.post(
            voice_site.front.speech, json={"model": model, "input": "a", "voice": voice}
        )
        assert response.status_code == 400
        assert says in response.json()["error"]["message"]


async def test_an_inline_sample_never_changes_the_stored_one(voice_site, http, upload, caller):
    other = saved(hum(hertz=330))
    await upload("stored", WAV)
    assert await play_back(caller, "stored", ref_audio=other) == digest(other)
    uri = f"data:audio/wav;base64,{base64.b64encode(other).decode()}"
    for fields in ({"ref_audio": uri}, {"references": [{"audio_path": uri, "text": "Hum."}]}):
        request = {"model": "mimic", "input": "a", "voice": "stored", **fields}
        assert (await http.post(voice_site.front.speech, json=request)).status_code == 200
    assert await play_back(caller, "stored") == digest(WAV)


async def test_concurrent_overwrites_leave_one_whole_and_readers_never_see_a_mix(upload, caller):
    samples = [saved(hum(20, hertz=200 + number), subtype="FLOAT") for number in range(6)]
    await upload("contested", samples[0])
    writes = asyncio.gather(*(upload("contested", sample) for sample in samples * 2))
    while not writes.done():
        assert await play_back(caller, "contested") in map(digest, samples)
    assert [response.status_code for response in await writes] == [200] * 12
    token = base64.urlsafe_b64encode(b"contested").decode()
    assert await values(caller.broker, f"chunk.{token}.>") == 3


async def test_a_built_in_voice_wins_over_an_upload_of_its_name_and_outlives_it(caller):
    await caller.voices("add", name="builtin", consent="yes", speaker_embedding=[1, 1, 1, 1], created_at=1)
    assert await play_back(caller, "builtin") == digest(b"")
    await caller.voices("remove", name="builtin")
    assert "builtin" in (await caller.voices("list"))["voices"]


async def test_an_embeddings_length_is_checked_on_use(caller):
    await caller.voices("add", name="short", consent="yes", speaker_embedding=[1], created_at=1)
    with pytest.raises(OmnibusError, match="has 1 values, and this model takes 4"):
        await play_back(caller, "short")


def test_openais_names_reach_stored_voices(voice_site, tmp_path):
    (tmp_path / "stack.toml").write_text('[defaults]\nspeech = "mimic"\n[aliases.voices]\nonyx = "Mine"\n')
    gateway = voice_site.gateway("--stack", tmp_path / "stack.toml")
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused") as sdk:
        assert sdk.audio.voices.create(name="From SDK", consent="cons_1", audio_sample=WAV).id == "From SDK"
        for name, value, asked in (("Mine", 0.5, "onyx"), ("sage", -0.5, "sage")):
            sync_http.post(
                voice_site.voices,
                data={"name": name, "consent": "y", "speaker_embedding": json.dumps([value] * 4)},
            )
            speech = sdk.audio.speech.create(model="tts-1", voice=asked, input="a", response_format="wav")
            assert np.frombuffer(speech.content[44:], "<i2").tolist() == [value * 32768] * 4
    assert sync_http.get(f"{gateway.url}/v1/audio/models").json() == {
        "models": [{"id": "mimic"}, {"id": "tone"}]
    }


def test_a_broker_without_jetstream_speaks_and_says_why_it_keeps_no_voices(tmp_path):
    with Site(tmp_path, jetstream=False) as site:
        site.stand_in("tone")
        gateway = site.gateway()
        assert "omnibus worker voices" in sync_http.get(f"{gateway.url}/v1/audio/voices").text
        site.worker("voices")
        assert "--jetstream" in sync_http.get(f"{gateway.url}/v1/audio/voices").text
        statuses = [
            sync_http.post(gateway.speech, json={"input": "a", "voice": voice}).status_code
            for voice in ("alloy", "x")
        ]
        assert statuses == [200, 400]
