"""HyperCLOVAX's two decoders, beside the recorded outputs of their makers' modules."""

import asyncio
import io
import os
import zipfile

import numpy as np
import pytest
import torch

from omnibus import Audio, OmnibusError, Progress
from omnibus.errors import SetupError
from omnibus.protocol.frames import Input
from omnibus.protocol.requests.decoders import ImageDecoderRequest
from omnibus_services.omni.hyperclovax import audio_decoder
from omnibus_services.omni.hyperclovax.aspect_ratios import SIZES
from omnibus_services.omni.hyperclovax.files import FIXED_VOICES
from omnibus_services.runtime.jobs import run_inline_for_result
from omnibus_services.spec import ModelSpec
from omnibus_services.voices.voice import Voice
from tests.parity.recorded import STRIDE
from tests.parity.recorded_hyperclovax import FILE, INPUTS, SAMPLE
from tests.support.checkpoints.hyperclovax import decoders
from tests.support.hardware import each_device
from tests.support.speaking import alike, difference, expect_refusal, synthesize, watch

RECORDED = np.load(FILE)
UNITS, CODES = INPUTS["units"].tolist(), INPUTS["codes"].tolist()
VOICES = {"fixed": {}, "cloned": {"ref_audio": SAMPLE}}
each_checkpoint = pytest.mark.parametrize("name", ["usual", "other"])


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


async def off_the_makers(stage, name, voice):
    speech = await synthesize(stage, VOICES[voice], codes=UNITS)
    assert (len(speech.samples), len(speech.chunks)) == (960 * len(UNITS), 6)
    return difference(speech.samples[::STRIDE], RECORDED[f"{name} {voice}"])


@each_checkpoint
@each_device
async def test_chunks_join_into_the_makers_one_pass(load, name, device):
    stage = load("audio-decoder", name, device)
    for voice in VOICES:
        assert (RECORDED[f"{name} {voice}"].std() > 0.02, np.abs(RECORDED[f"{name} {voice}"]).max() < 1) == (
            True,
            True,
        )
        assert await off_the_makers(stage, name, voice) < 1e-4


@pytest.mark.parametrize(
    "tensor", ["resblocks.4.activations.3.upsample.filter", "spk_emb.layer3.Res2Conv1dReluBn.convs.2.weight"]
)
async def test_with_a_part_of_the_vocoder_broken_they_do_not(load, break_tensor, tensor):
    break_tensor(tensor)
    assert await off_the_makers(load("audio-decoder"), "usual", "cloned") > 1e-3


async def test_nor_with_too_little_context(load):
    stage = load("audio-decoder")
    stage._vocoder.fixed.layers[2].right_context = 0
    assert await off_the_makers(stage, "usual", "fixed") > 1e-3


@each_checkpoint
def test_a_chunk_sees_every_unit_that_its_samples_depend_on(load, name):
    vocoder = load("audio-decoder", name)._vocoder
    (units, speaker, start, stop) = vocoder.chunk_call(Voice("fkms"), list(range(200)), 96, 97).argument
    inputs = vocoder.fixed.inputs(torch.arange(200)[None], speaker[None]).clone()
    # NaN spreads as far as any layer sees.
    inputs[..., : units[0]] = inputs[..., units[-1] + 1 :] = torch.nan
    for layer in vocoder.fixed.layers:
        inputs = layer.run(inputs)
    assert (stop - start, inputs[..., 96 * 960 : 97 * 960].isfinite().all()) == (1, True)
    assert len(units) < 66


async def test_speech_starts_while_units_are_still_to_come_and_is_the_same(load):
    stage, sent, chunks, first_at = load("audio-decoder"), 0, [], None

    async def next_input():
        nonlocal sent
        sent += 1
        return Input(codes=UNITS[sent - 1 : sent], last=sent == len(UNITS))

    async for frame in await stage.accept({}, next_input):
        if isinstance(frame, Audio):
            chunks.append(frame.samples)
            first_at = first_at or sent
    assert 16 + 29 <= first_at < 100
    np.testing.assert_array_equal(np.concatenate(chunks), (await synthesize(stage, codes=UNITS)).samples)


async def test_requests_share_chunks_and_each_equal_their_run_alone(load, monkeypatch):
    stage = load("audio-decoder")
    voices = [{"voice": "MHWJ"}, {}, {"voice": "mphw"}, VOICES["cloned"]] * 2
    requests = [voice | {"codes": UNITS[n : 20 + n]} for n, voice in enumerate(voices)]
    alone = [await synthesize(stage, request) for request in requests]
    passes = watch(monkeypatch, audio_decoder, "decode_chunk")
    together = await asyncio.gather(*(synthesize(stage, request) for request in requests))
    assert list(map(alike, alone, together)) == [True] * 8
    assert max(len(inputs) for _, inputs, *_ in passes) > 2
    assert not alike(alone[0], await synthesize(stage, codes=requests[0]["codes"]))


@pytest.mark.parametrize(
    ("fields", "param"),
    [({"codes": [6561]}, "codes"), ({"codes": [-1]}, "codes"), ({"ref_audio": b"x"}, "ref_audio")],
)
async def test_a_bad_request_for_speech_names_its_field(load, fields, param):
    assert (await expect_refusal(load("audio-decoder"), fields))[0] == param


def test_an_archive_whose_pickle_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    path = decoders.audio_decoder(tmp_path) / "decoder" / "audio" / FIXED_VOICES
    torch.save({"generator": Trap()}, saved := io.BytesIO())
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("g_01", saved.getvalue())
    with pytest.raises(SetupError, match="UnpicklingError"):
        audio_decoder.load(ModelSpec("model", str(tmp_path), "cpu", stage="audio-decoder"))
    assert not (tmp_path / "sprung").exists()


def off_the_makers_picture(stage, name, guidance):
    request = ImageDecoderRequest(codes=CODES, num_inference_steps=7, guidance_scale=guidance, seed=3)
    pixels = run_inline_for_result(stage._decoder.decode(request, 80, 48))
    return difference(pixels.astype(int), RECORDED[f"{name} picture {guidance}"].astype(int))


@each_checkpoint
@each_device
def test_a_picture_has_the_pixels_of_the_makers_pipeline(load, name, device):
    stage = load("image-decoder", name, device)
    for guidance in (0, 0.75):
        assert RECORDED[f"{name} picture {guidance}"].std() > 20
        assert off_the_makers_picture(stage, name, guidance) <= 1  # a level that was cut on the other side


@pytest.mark.parametrize("tensor", ["single_blocks.0.norm.key_norm.scale", "vector_in.in_layer.weight"])
def test_with_a_part_of_the_flow_broken_it_has_not(load, break_tensor, tensor):
    break_tensor(tensor)
    assert off_the_makers_picture(load("image-decoder"), "usual", 0.75) > 2


async def test_pictures_share_steps_and_each_equal_their_run_alone(load, monkeypatch):
    stage = load("image-decoder")
    monkeypatch.setattr(stage._decoder, "sizes", {"1:1": (64, 64), "1:2": (48, 96)})
    settings = [
        {"guidance_scale": 2},
        {"num_inference_steps": 6},
        {"guidance_scale": 0},
        {"ratio": "1:2"},
        {"size": "30x20"},
    ]

    async def decode_image(seed, fields):
        request = {"codes": CODES[seed:] + CODES[:seed], "seed": seed, "num_inference_steps": 9} | fields
        *steps, image, _ = [frame async for frame in await stage.accept(request, None)]
        assert steps[-1] == Progress(
            step=request["num_inference_steps"], total=request["num_inference_steps"]
        )
        return image.pixels.astype(int)

    alone = [await decode_image(*numbered) for numbered in enumerate(settings)]
    passes = watch(monkeypatch, stage._decoder._denoiser, "_network")
    together = await asyncio.gather(*(decode_image(*numbered) for numbered in enumerate(settings)))
    assert max(map(difference, alone, together)) <= 1
    assert max(len(latents) for latents, *_ in passes) == 3
    assert [pixels.shape for pixels in alone[2:]] == [(64, 64, 3), (96, 48, 3), (20, 30, 3)]


def test_each_ratio_has_the_makers_size():
    upright = {"1:2": (528, 1072), "3:4": (656, 880), "3:5": (592, 976), "4:5": (672, 848), "6:9": (624, 928)}
    upright |= {"9:16": (576, 1024), "1:1": (768, 768)}
    assert (
        upright | {":".join(ratio.split(":")[::-1]): size[::-1] for ratio, size in upright.items()} == SIZES
    )


async def test_a_bad_request_for_a_picture_names_its_field(load):
    stage = load("image-decoder")
    for param, value in (("codes", CODES[1:]), ("codes", [64] * 729), ("ratio", "7:1"), ("size", "9999x1")):
        with pytest.raises(OmnibusError) as caught:
            await stage.accept({"codes": CODES, param: value}, None)
        assert (caught.value.status, caught.value.param) == (400, param)
