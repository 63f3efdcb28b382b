"""The contract of every registered TTS family, on an adapter that is loaded and warmed up as in a worker."""

import asyncio
import json

import numpy as np
import pytest

from omnibus import Audio, Client
from omnibus_services.registry import FAMILIES, family_of
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import language_code
from omnibus_services.voices.voice import TTSCapabilities
from tests.support.families import KINDS, VOICED_NETWORKS, each_kind, having, one_of_each
from tests.support.speaking import difference, expect_refusal, synthesize
from tests.support.tts_stages import tiny_checkpoint, voice_fields

each_family = each_kind(one_of_each("family", among=[*having("real_weights"), *VOICED_NETWORKS]))


@pytest.fixture(scope="module")
def stages():
    return {}


@pytest.fixture
def stage(stages, kind, tmp_path_factory):
    if kind not in stages:
        source = kind.build(tmp_path_factory.mktemp("model")) if kind.real_weights else tiny_checkpoint(kind)
        family = family_of(str(source))
        assert family.name == kind.family
        options = {"threads": 1} if kind.real_weights else {}  # More would spin beside the other tests.
        stages[kind] = family.load(ModelSpec("model", str(source), options=options), Client())
    return stages[kind]


def make_request(kind):
    request = {"input": "Good day.", "seed": 1}
    if kind.head:  # Random weights take long to stop.
        request["max_new_tokens"] = 8
    return request | (voice_fields(kind) if kind.needs_reference else {})


def test_every_registered_tts_family_has_a_record_of_traits():
    assert {kind.family for kind in KINDS} == {family.name for family in FAMILIES if "tts" in family.stages}


@each_family
def test_the_capabilities_can_be_published_and_match_the_traits(stage, kind):
    capabilities = TTSCapabilities(**json.loads(json.dumps(stage.capabilities, allow_nan=False)))
    assert capabilities.reference_audio == bool(kind.reference_rate)
    assert bool(capabilities.supported_speakers) != kind.needs_reference
    assert set(kind.voices) <= set(capabilities.supported_speakers)
    assert "en" in capabilities.supported_languages
    for code in capabilities.supported_languages:
        assert language_code(code) == code


@each_family
async def test_the_audio_matches_the_capabilities_and_the_usage_alone_or_beside_another_request(stage, kind):
    # A frame model has the language in its prompt. For the others, English must also be the default.
    request = make_request(kind) | ({"language": "en"} if kind.head else {})
    *audio, end = [frame async for frame in await stage.accept(request, None)]
    assert {type(frame) for frame in audio} == {Audio}
    assert {frame.sample_rate for frame in audio} == {kind.sample_rate}
    samples = np.concatenate([frame.samples for frame in audio])
    assert samples.dtype == np.float32
    assert samples.ndim == 1
    assert 0.1 < np.abs(samples).max() <= 1
    assert end.usage.audio_seconds == len(samples) / kind.sample_rate
    frame_rate = stage.capabilities["codec_frame_rate"]
    seconds = end.usage.output_tokens / frame_rate
    if step := kind.length_step / kind.sample_rate:
        seconds = seconds // step * step
    assert end.usage.audio_seconds == pytest.approx(seconds)

    default_voice = next(map(str.upper, stage.capabilities["supported_speakers"]), None)
    _, beside = await asyncio.gather(
        synthesize(stage, make_request(kind), input="No."),
        synthesize(stage, request, voice=default_voice, language="English"),
    )
    rounding = 1e-4 if kind.head else 0  # A batch takes its sums in another order.
    assert difference(beside.samples, samples) <= rounding


@each_family
async def test_a_request_beyond_the_capabilities_is_refused(stage, kind):
    request, too_long = make_request(kind), [0.0] * ((stage.capabilities["embedding_length"] or 0) + 1)
    assert (await expect_refusal(stage, request, language="Klingon"))[0] == "language"
    named, _ = await expect_refusal(stage, request, speaker_embedding=too_long, ref_audio=None, ref_text=None)
    assert named == "speaker_embedding"
    if not stage.capabilities["reference_audio"]:
        assert (await expect_refusal(stage, request, ref_audio=b"RIFF"))[0] == "ref_audio"
