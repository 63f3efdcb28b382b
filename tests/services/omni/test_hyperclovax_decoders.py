"""HyperCLOVAX's two decoders: their streaming, their batching and their refusals."""

import asyncio
import io
import os
import zipfile
from functools import cache

import numpy as np
import pytest
import torch

from omnibus import Audio, OmnibusError, Progress
from omnibus.errors import SetupError
from omnibus.playback import first_audible
from omnibus.protocol.frames import Input
from omnibus_services.engine.layers import bigvgan
from omnibus_services.media.leading_silence import LEAD_IN_SECONDS
from omnibus_services.omni.hyperclovax import audio_decoder
from omnibus_services.omni.hyperclovax.aspect_ratios import SIZES
from omnibus_services.omni.hyperclovax.files import FIXED_VOICES
from omnibus_services.runtime import scheduler
from omnibus_services.runtime.jobs import Call
from omnibus_services.spec import ModelSpec
from omnibus_services.voices.voice import Voice
from tests.support.checkpoints.hyperclovax import decoders
from tests.support.hyperclovax import (
    CODES,
    UNITS,
    VOICES,
    load_stage,
    model_of,
)
from tests.support.pacing import wait_for_event_loop
from tests.support.speaking import difference, expect_refusal, synthesize


@pytest.fixture(scope="module")
def load():
    return cache(lambda stage, name="usual": load_stage(stage, name))


def watch_batches(monkeypatch, owner, name, position):
    """Return a list that receives the length of one argument of each call. A call awaits the event loop."""
    sizes, real, loop = [], getattr(owner, name), asyncio.get_running_loop()

    def watched(*arguments):
        sizes.append(len(arguments[position]))
        wait_for_event_loop(loop)
        return real(*arguments)

    monkeypatch.setattr(owner, name, watched)
    return sizes


async def test_the_audio_decoder_moves_leading_silence_to_the_end(load, monkeypatch):
    stage, request = load("audio-decoder"), {"codes": UNITS}
    whole, real = await synthesize(stage, request), model_of(stage).chunk_call

    def silent_at_first(voice, units, start, stop):
        return real(voice, units, start, stop) if start else Call(np.zeros_like, whole.chunks[0])

    monkeypatch.setattr(model_of(stage), "chunk_call", silent_at_first)
    speech = await synthesize(stage, request)
    assert first_audible(speech.chunks[0]) == round(LEAD_IN_SECONDS * model_of(stage).sample_rate)
    assert len(speech.samples) == len(whole.samples)


@pytest.mark.parametrize("name", ["usual", "other"])
def test_a_chunk_sees_every_unit_that_its_samples_depend_on(load, name):
    vocoder = model_of(load("audio-decoder", name))
    (units, speaker, start, stop) = vocoder.chunk_call(Voice("fkms"), list(range(200)), 96, 97).argument
    inputs = vocoder.fixed.inputs(torch.arange(200)[None], speaker[None]).clone()
    # NaN spreads as far as any layer sees.
    inputs[..., : units[0]] = inputs[..., units[-1] + 1 :] = torch.nan
    for layer in vocoder.fixed.layers:
        inputs = layer.run(inputs)
    assert stop - start == 1
    assert inputs[..., 96 * 960 : 97 * 960].isfinite().all()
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


async def test_requests_share_chunks_and_give_the_same_as_alone(load, monkeypatch):
    stage = load("audio-decoder")
    voices = [{"voice": "MHWJ"}, {}, {"voice": "mphw"}, VOICES["cloned"]] * 2
    requests = [voice | {"codes": UNITS[n : 20 + n]} for n, voice in enumerate(voices)]
    alone = [await synthesize(stage, request) for request in requests]
    batches = watch_batches(monkeypatch, bigvgan, "decode_chunk", 1)
    together = await asyncio.gather(*(synthesize(stage, request) for request in requests))
    for by_itself, batched in zip(alone, together, strict=True):
        assert difference(by_itself.samples, batched.samples) < 1e-4
    assert max(batches) > 2
    default_voice = await synthesize(stage, codes=requests[0]["codes"])
    assert difference(alone[0].samples, default_voice.samples) >= 1e-4


@pytest.mark.parametrize(
    ("fields", "param"),
    [({"codes": [6561]}, "codes"), ({"codes": [-1]}, "codes"), ({"ref_audio": b"x"}, "ref_audio")],
)
async def test_a_bad_request_for_speech_names_its_field(load, fields, param):
    assert (await expect_refusal(load("audio-decoder"), fields))[0] == param


def test_an_archive_whose_pickle_would_run_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = decoders.audio_decoder(tmp_path) / "decoder" / "audio" / FIXED_VOICES
    torch.save({"generator": Payload()}, saved := io.BytesIO())
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("g_01", saved.getvalue())
    with pytest.raises(SetupError, match="UnpicklingError"):
        audio_decoder.load(ModelSpec("model", str(tmp_path), "cpu", stage="audio-decoder"))
    assert not (tmp_path / "ran").exists()


async def test_images_share_steps_and_give_the_same_as_alone(load, monkeypatch):
    stage = load("image-decoder")
    monkeypatch.setattr(model_of(stage), "sizes", {"1:1": (64, 64), "1:2": (48, 96)})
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
    monkeypatch.setattr(scheduler, "OFFLINE_DEADLINE_SECONDS", 60)  # Jobs then take turns at any speed.
    batches = watch_batches(monkeypatch, model_of(stage)._denoiser, "_network", 0)
    together = await asyncio.gather(*(decode_image(*numbered) for numbered in enumerate(settings)))
    assert max(map(difference, alone, together)) <= 1
    assert max(batches) == 3
    assert [pixels.shape for pixels in alone[2:]] == [(64, 64, 3), (96, 48, 3), (20, 30, 3)]


def test_each_ratio_has_omniserves_size():
    upright = {"1:2": (528, 1072), "3:4": (656, 880), "3:5": (592, 976), "4:5": (672, 848), "6:9": (624, 928)}
    upright |= {"9:16": (576, 1024), "1:1": (768, 768)}
    assert (
        upright | {":".join(ratio.split(":")[::-1]): size[::-1] for ratio, size in upright.items()} == SIZES
    )


async def test_a_bad_request_for_an_image_names_its_field(load):
    stage = load("image-decoder")
    for param, value in (("codes", CODES[1:]), ("codes", [64] * 729), ("ratio", "7:1"), ("size", "9999x1")):
        with pytest.raises(OmnibusError) as caught:
            await stage.accept({"codes": CODES, param: value}, None)
        assert (caught.value.status, caught.value.param) == (400, param)
