"""Stable Audio's stage in the test's own process, on a tiny checkpoint."""

import asyncio
from functools import cache

import numpy as np

from omnibus import Audio, Client
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from tests.support.checkpoints import tiny_diffusion
from tests.support.checkpoints.folders import make_folder
from tests.support.pacing import wait_for_event_loop

# Every step and the reference's decoding cost as much for a short sound as for the longest, so most tests
# use a checkpoint whose longest sound is 5.9 s. The published one's is 47.6 s.
SHORT_FRAMES, REAL_FRAMES = 128, 1024

REQUESTS = [
    {
        "input": "A dog barking",
        "negative_prompt": "Low quality",
        "audio_length": 4,
        "num_inference_steps": 12,
    },
    {"input": "Rain", "audio_start": 1.37, "audio_length": 2, "guidance_scale": 3, "num_inference_steps": 9},
    {
        "input": "Wind",
        "negative_prompt": "Rain",
        "audio_start": 5,
        "guidance_scale": 1,
        "num_inference_steps": 6,
    },
    {"input": "Héllo 🐕", "negative_prompt": "", "num_inference_steps": 1},
]
REQUESTS = [request | {"seed": seed} for request, seed in zip(REQUESTS, [42, 0, -7, 2**63 - 1], strict=True)]


@cache
def build_checkpoint(latent_frames=SHORT_FRAMES):
    pipeline = tiny_diffusion.stable_audio()
    pipeline.transformer.register_to_config(sample_size=float(latent_frames))  # It is published as a float.
    return tiny_diffusion.saved(pipeline, make_folder())


def load_stage(checkpoint, device="cpu", **settings):
    return family_of(str(checkpoint)).load(ModelSpec("sound", str(checkpoint), device, **settings), Client())


def watch_steps(monkeypatch, stage, before=lambda rows: None):
    """Return a list that receives each step's batch size. A step first calls `before` with that size."""
    denoiser, loop = stage._adapter._denoiser, asyncio.get_running_loop()
    sizes, step = [], denoiser._network

    def watched(latents, *rest):
        before(len(latents))
        sizes.append(len(latents))
        wait_for_event_loop(loop)
        return step(latents, *rest)

    monkeypatch.setattr(denoiser, "_network", watched)
    return sizes


async def collect_waveform(frames):
    return np.hstack([frame.samples async for frame in frames if isinstance(frame, Audio)])


async def generate(stage, request):
    return await collect_waveform(await stage.accept(request, None))


async def generate_staggered(stage, requests):
    """Each request joins once the one before it has made a step."""
    running = []
    for frames in [await stage.accept(request, None) for request in requests]:
        await anext(frames)
        running.append(asyncio.create_task(collect_waveform(frames)))
    return await asyncio.gather(*running)


def max_difference(actual, expected):
    assert abs(actual.shape[-1] - expected.shape[-1]) <= 1  # diffusers rounds both ends down.
    assert expected.std() > 0.01
    length = min(actual.shape[-1], expected.shape[-1])
    return np.abs(actual[:, :length] - expected[:, :length]).max()
