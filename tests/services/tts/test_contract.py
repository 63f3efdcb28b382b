"""What holds for every registered TTS family, on its real adapter."""

import asyncio
import dataclasses
import re

import numpy as np
import pytest

from omnibus import Audio, Client, OmnibusError
from omnibus_services.registry import FAMILIES, family_of
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.voices.voice import TTSCapabilities
from tests.support.checkpoints import (
    cosyvoice3,
    fish_speech,
    higgs,
    kokoro,
    ming_tts,
    moss_tts,
    qwen3_tts,
    voxcpm2,
    voxtral_tts,
)
from tests.support.processes import ROOT
from tests.support.reference_audio import make_reference_audio

SOURCES = {
    "piper": lambda folder: "piper",
    "kokoro": kokoro.checkpoint,
    "qwen3-tts": qwen3_tts.checkpoint,
    "voxcpm2": voxcpm2.checkpoint,
    "higgs-v2": higgs.v2_checkpoint,
    "higgs-v3": higgs.v3_checkpoint,
    "voxtral-tts": voxtral_tts.checkpoint,
    "ming-tts": ming_tts.checkpoint,
    "fish-speech": fish_speech.checkpoint,
    "moss-tts": moss_tts.checkpoint,
    "cosyvoice3": cosyvoice3.checkpoint,
}
TTS_FAMILIES = [family for family in FAMILIES if "tts" in family.stages]


@pytest.fixture(scope="module", params=TTS_FAMILIES, ids=lambda family: family.name)
def stage(request, tmp_path_factory):
    source = str(SOURCES[request.param.name](tmp_path_factory.mktemp("checkpoint")))
    assert family_of(source) is request.param
    return request.param.load(ModelSpec("model", source), Client())


async def speak(stage, **fields):
    cap = {"max_new_tokens": 24} if isinstance(stage._adapter, FrameAdapter) else {}  # random weights ramble
    if not stage.capabilities["supported_speakers"] and "speaker_embedding" not in fields:
        fields |= {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}
    *audio, end = [
        frame async for frame in await stage.accept({"input": "Good day.", "seed": 1} | cap | fields, None)
    ]
    assert all(isinstance(frame, Audio) for frame in audio)
    return np.concatenate([frame.samples for frame in audio]), audio[0].sample_rate, end.usage


@pytest.mark.real_weights
async def test_it_speaks_as_its_capabilities_say_alone_or_not(stage):
    capabilities = TTSCapabilities(**stage.capabilities)
    with pytest.raises(dataclasses.FrozenInstanceError):
        capabilities.instructions = True
    samples, rate, usage = await speak(stage)
    assert (samples.dtype, samples.ndim) == (np.float32, 1)
    assert 0.1 < np.abs(samples).max() <= 1
    assert (
        usage.audio_seconds
        == len(samples) / rate
        == pytest.approx(usage.output_tokens / capabilities.codec_frame_rate)
    )

    default = next(map(str.upper, capabilities.supported_speakers), None)
    together = await asyncio.gather(
        speak(stage, input="No."), speak(stage, voice=default, language="English")
    )
    rounding = 0
    if isinstance(stage._adapter, FrameAdapter):
        # A language is part of its prompt, and a batch takes its sums in another order.
        (samples, *_), rounding = await speak(stage, language="en"), 1e-4
    np.testing.assert_allclose(together[1][0], samples, rtol=0, atol=rounding)


@pytest.mark.real_weights
async def test_it_refuses_what_its_capabilities_lack(stage):
    wrong = {
        "language": "Klingon",
        "speaker_embedding": [0.0] * ((stage.capabilities["embedding_length"] or 0) + 1),
    }
    if not stage.capabilities["reference_audio"]:
        wrong["ref_audio"] = b"RIFF"
    for name, value in wrong.items():
        with pytest.raises(OmnibusError) as caught:
            await speak(stage, **{name: value})
        assert (caught.value.status, caught.value.param) == (400, name)


def test_no_code_outside_a_familys_folder_names_it():
    """So there can be no branch on a model's type.

    The phonemizer imports a library of Piper's name, `whisper-1` is a name in OpenAI's API, and
    transformers' mel spectrogram is called after Whisper.
    """
    sources = [
        path for top in ("shared", "gateway", "services", "deploy") for path in (ROOT / top).rglob("*.py")
    ]
    naming = {
        f"{path.parent.name}/{path.name}"
        for family in FAMILIES
        for path in sources
        if not path.is_relative_to(ROOT / "services" / family.package.replace(".", "/"))
        and re.search(
            family.short_name.replace("-", ".?"),
            re.sub("whisper-1|transformers.Whisper", "", path.read_text()),
            re.IGNORECASE,
        )
    }
    assert naming == {"omnibus_services/registry.py", "text/phonemizer.py"}
