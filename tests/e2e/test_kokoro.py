import io
import json

import httpx
import numpy as np
import pytest
import soundfile
from safetensors.numpy import save_file

from omnibus import Audio, Client
from omnibus_services.tts.kokoro.phonemes import ipa_to_kokoro
from omnibus_services.tts.kokoro.styles import blend_parts
from tests.support.bare import publisher
from tests.support.checkpoints import kokoro
from tests.support.processes import Site
from tests.support.sound import pitch, read_wav, transcribe, word_error_rate
from tests.support.texts import SENTENCE, long_text

pytestmark = pytest.mark.real_weights


def row(voice, number=12):
    return np.fromfile(kokoro.VOICES / f"{voice}.bin", "<f4").reshape(-1, 256)[number]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kokoro")
    kokoro.checkpoint(folder / "checkpoint")
    (folder / "own").mkdir()
    save_file({"speaker_embedding": row("am_michael")}, folder / "own" / "narrator.safetensors")
    save_file({"speaker_embedding": row("am_michael")[:9]}, folder / "own" / "short.safetensors")
    save_file({"speaker_embedding": row("am_michael")}, folder / "outside.safetensors")
    voices = {
        "Narrator": {},
        "short": {},
        "missing": {},
        "outside": {"file": "../outside.safetensors"},
        "junk": 7,
    }
    manifest = {"schema_version": 1, "model_type": "kokoro", "voices": voices}
    (folder / "own" / "custom_voice_manifest.json").write_text(json.dumps(manifest), encoding="utf-8-sig")
    (folder / "stack.toml").write_text('[models.kokoro]\nsource = "checkpoint"\ncustom_voice_dir = "own"\n')
    with Site(folder) as site:
        site.kokoro = site.worker("kokoro", "--stack", folder / "stack.toml")
        site.worker("voices")
        site.front = site.gateway()
        yield site


def speak(site, voice=None, text="Good day.", **fields):
    return (
        httpx.post(site.front.speech, json={"input": text, "voice": voice, **fields}, timeout=120)
        .raise_for_status()
        .content
    )


def pitch_of(wav):
    return pitch(*read_wav(wav))


async def test_a_sentence_comes_in_growing_pieces_and_is_heard(served):
    async with Client(served.nats) as client, client.speak("kokoro", SENTENCE) as frames:
        pieces = [frame async for frame in frames if isinstance(frame, Audio)]
    assert pieces[0].seconds < 0.4 * sum(piece.seconds for piece in pieces)
    wav = io.BytesIO()
    soundfile.write(
        wav, np.concatenate([piece.samples for piece in pieces]), pieces[0].sample_rate, format="WAV"
    )
    assert word_error_rate(SENTENCE, transcribe(wav.getvalue())) <= 0.15


def test_a_british_voice_reads_normalised_text(served):
    assert "$3.50" in transcribe(speak(served, "bf_emma", "It costs **$3.50** today."))


def test_a_blend_lies_between_its_voices(served):
    low, high, blend = (
        speak(served, voice) for voice in ("am_michael", "af_heart", "af_heart(2) + AM_michael(2)")
    )
    assert pitch_of(low) < pitch_of(blend) < pitch_of(high)
    assert speak(served, "af_heart(3)+am_michael(0)") == high
    assert httpx.post(served.front.speech, json={"input": "a", "voice": "af_heart+nobody"}).status_code == 400


def test_an_embedding_is_the_same_voice_inline_uploaded_or_precomputed(served):
    voices, embedding = f"{served.front.url}/v1/audio/voices", row("am_michael").tolist()
    upload = {"name": "Mike", "consent": "test", "speaker_embedding": json.dumps(embedding)}
    httpx.post(voices, data=upload).raise_for_status()
    inline = speak(served, "a label", speaker_embedding=embedding)
    assert inline == speak(served, "mike") == speak(served, "narrator")
    assert pitch_of(inline) < 150
    httpx.post(
        voices, data=upload | {"speaker_embedding": json.dumps(row("af_bella").tolist())}
    ).raise_for_status()
    assert pitch_of(speak(served, "mike")) > 170

    built_in = ["af_bella", "af_heart", "am_michael", "bf_emma"]
    assert httpx.get(voices).json()["voices"] == [*built_in, "default", "mike", "narrator"]
    assert served.kokoro.output.count("Skipping the precomputed voice") == 4
    assert httpx.post(voices, data=upload | {"name": "NARRATOR"}).status_code == 400


async def test_a_hang_up_cuts_a_run_short(served):
    async with publisher(served.nats) as bare:
        call = await bare.call("tts.kokoro", {"input": long_text(2000)})
        assert await call.frame() == {"type": "wait"}
        await call.tell(type="cancel")
        assert (await call.numbered(seconds=0.7))["code"] == "cancelled"


def test_blends_and_spellings():
    assert blend_parts("a(3)+b") == [("a", 0.75), ("b", 0.25)]
    assert [blend_parts(name) for name in ("a(0)", "a+", "a(-1)+b", "a(nan)")] == [[]] * 4
    assert ipa_to_kokoro("tʃˈɔɪs ɡˈoʊ fˈɜːst", "en-us") == "ʧˈYs ɡˈO fˈɜɹst"
