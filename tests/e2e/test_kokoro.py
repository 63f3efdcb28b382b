"""Kokoro with its real weights, served by a worker behind a gateway."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from omnibus import Audio, Client
from tests.support.bare import publisher
from tests.support.checkpoints import kokoro
from tests.support.processes import Site, in_parallel, sync_http
from tests.support.recordings import saved
from tests.support.sound import pitch, read_wav, transcribe, word_error_rate
from tests.support.texts import SENTENCE, long_text

pytestmark = pytest.mark.real_weights


def style_row(voice):
    return kokoro.read_styles(voice)[12]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kokoro")
    kokoro.checkpoint(folder / "checkpoint")
    (folder / "own").mkdir()
    save_file({"speaker_embedding": style_row("am_michael")}, folder / "own" / "narrator.safetensors")
    save_file({"speaker_embedding": style_row("am_michael")[:9]}, folder / "own" / "short.safetensors")
    save_file({"speaker_embedding": style_row("am_michael")}, folder / "outside.safetensors")
    voices = {
        "Narrator": {},
        "short": {},
        "missing": {},
        "outside": {"file": "../outside.safetensors"},
        "junk": 7,
    }
    manifest = {"schema_version": 1, "model_type": "kokoro", "voices": voices}
    (folder / "own" / "custom_voice_manifest.json").write_text(json.dumps(manifest), encoding="utf-8-sig")
    # Further threads would spin while they wait for a core.
    (folder / "stack.toml").write_text(
        '[models.kokoro]\nsource = "checkpoint"\ncustom_voice_dir = "own"\nthreads = 1\n'
    )
    with Site(folder) as site:
        site.kokoro, _, site.front = in_parallel(
            lambda: site.worker("kokoro", "--stack", folder / "stack.toml"),
            lambda: site.worker("voices"),
            site.gateway,
        )
        yield site


def speak(site, voice=None, text="Good day.", **fields):
    return (
        sync_http.post(site.front.speech, json={"input": text, "voice": voice, **fields})
        .raise_for_status()
        .content
    )


def pitch_of(wav):
    return pitch(*read_wav(wav))


async def test_a_sentence_comes_in_growing_pieces_and_is_intelligible(served):
    async with Client(served.nats) as client, client.speak("kokoro", SENTENCE) as frames:
        pieces = [frame async for frame in frames if isinstance(frame, Audio)]
    assert pieces[0].seconds < 0.4 * sum(piece.seconds for piece in pieces)
    wav = saved(np.concatenate([piece.samples for piece in pieces]), pieces[0].sample_rate)
    assert word_error_rate(SENTENCE, transcribe(wav)) <= 0.15


def test_a_british_voice_reads_normalised_text(served):
    assert "$3.50" in transcribe(speak(served, "bf_emma", "It costs **$3.50** today."))


def test_a_blend_lies_between_its_voices(served):
    low, high, blend = (
        speak(served, voice) for voice in ("am_michael", "af_heart", "af_heart(2) + AM_michael(2)")
    )
    assert pitch_of(low) < pitch_of(blend) < pitch_of(high)
    assert speak(served, "af_heart(3)+am_michael(0)") == high
    assert (
        sync_http.post(served.front.speech, json={"input": "a", "voice": "af_heart+nobody"}).status_code
        == 400
    )


def test_an_embedding_is_the_same_voice_inline_uploaded_or_precomputed(served):
    voices, embedding = f"{served.front.url}/v1/audio/voices", style_row("am_michael").tolist()
    upload = {"name": "Mike", "consent": "test", "speaker_embedding": json.dumps(embedding)}
    sync_http.post(voices, data=upload).raise_for_status()
    inline = speak(served, "a label", speaker_embedding=embedding)
    assert inline == speak(served, "mike") == speak(served, "narrator")
    assert pitch_of(inline) < 150
    sync_http.post(
        voices, data=upload | {"speaker_embedding": json.dumps(style_row("af_bella").tolist())}
    ).raise_for_status()
    assert pitch_of(speak(served, "mike")) > 170

    assert sync_http.get(voices).json()["voices"] == [*kokoro.VOICES, "default", "mike", "narrator"]
    assert served.kokoro.output.count("Skipping the precomputed voice") == 4
    assert sync_http.post(voices, data=upload | {"name": "NARRATOR"}).status_code == 400


async def test_a_cancellation_interrupts_a_forward_pass(served):
    async with publisher(served.nats) as bare:
        call = await bare.call("tts.kokoro", {"input": long_text(2000)})
        assert await call.frame() == {"type": "wait"}
        before = served.kokoro.cpu_seconds
        await call.tell(type="cancel")
        assert (await call.numbered())["code"] == "cancelled"
    assert served.kokoro.cpu_seconds - before < 0.7
