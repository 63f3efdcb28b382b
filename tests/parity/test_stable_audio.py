"""Compares the Stable Audio stage with diffusers' pipeline, on the same checkpoint."""

import pytest

from omnibus_services.audio_diffusion.stable_audio.files import REPOSITORY
from omnibus_services.audio_diffusion.stable_audio.network import StableAudioDiT
from tests.support.checkpoints import tiny_diffusion
from tests.support.hardware import needs_cached, needs_gpu
from tests.support.stable_audio import (
    REAL_FRAMES,
    REQUESTS,
    build_checkpoint,
    generate,
    generate_staggered,
    load_stage,
    max_difference,
)


@pytest.fixture(scope="module")
def checkpoint():
    return build_checkpoint()


@pytest.fixture(scope="module")
def stage(checkpoint):
    return load_stage(checkpoint)


def run_reference(pipeline, request):
    start = request.get("audio_start", 0)
    settings = {
        key: request[key] for key in request.keys() - {"input", "seed", "audio_start", "audio_length"}
    }
    return pipeline(
        request["input"],
        audio_start_in_s=start,
        audio_end_in_s=start + request["audio_length"] if "audio_length" in request else None,
        generator=tiny_diffusion.generator(request["seed"]),
        output_type="np",
        **settings,
    ).audios[0]


@pytest.fixture(scope="module")
def expected(checkpoint):
    pipeline = tiny_diffusion.reference(checkpoint)
    return [run_reference(pipeline, request) for request in REQUESTS]


@pytest.mark.parametrize("index", range(len(REQUESTS)))
async def test_the_waveform_equals_diffusers(stage, expected, index):
    assert max_difference(await generate(stage, REQUESTS[index]), expected[index]) < 1e-4


async def test_the_end_of_the_published_length_equals_diffusers():
    checkpoint = build_checkpoint(REAL_FRAMES)
    request = REQUESTS[2] | {"audio_start": 45, "num_inference_steps": 3}
    expected = run_reference(tiny_diffusion.reference(checkpoint), request)
    assert max_difference(await generate(load_stage(checkpoint), request), expected) < 1e-4


async def test_the_comparison_fails_with_keys_and_values_swapped(stage, expected, monkeypatch):
    condition = StableAudioDiT.condition

    def keys_and_values_swapped(self, *inputs):
        lead, memory = condition(self, *inputs)
        return lead, memory.flip(2)

    monkeypatch.setattr(StableAudioDiT, "condition", keys_and_values_swapped)
    ours = await generate(stage, REQUESTS[0])
    assert max_difference(ours, expected[0]) > 1e-2


@needs_gpu
async def test_on_a_gpu_graphs_give_the_waveform_of_diffusers(checkpoint):
    pipeline = tiny_diffusion.reference(checkpoint).to("cuda")
    together = await generate_staggered(load_stage(checkpoint, "cuda", dtype="float32"), REQUESTS[:3])
    for ours, request in zip(together, REQUESTS, strict=False):
        assert max_difference(ours, run_reference(pipeline, request)) < 1e-3
    assert (await generate(load_stage(checkpoint, "cuda"), REQUESTS[0])).std() > 0.01  # This is float16.


@needs_cached(REPOSITORY, "transformer/diffusion_pytorch_model.safetensors")
async def test_the_published_weights_give_the_waveform_of_diffusers():
    ours = await generate(load_stage(REPOSITORY, dtype="float32"), REQUESTS[0])
    assert max_difference(ours, run_reference(tiny_diffusion.reference(REPOSITORY), REQUESTS[0])) < 1e-3
