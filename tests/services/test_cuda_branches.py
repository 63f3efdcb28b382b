"""Every family gives on a GPU what it gives on a CPU, through its stage's `accept`.

Three requests run at once, which leaves a row of padding in a batch. On the pretend GPUs the model is on the
second one, so that a thread which has not selected it fails.
"""

import asyncio
from unittest.mock import patch

import numpy as np
import pytest
import torch

from omnibus import Audio, Client, Image, Text
from omnibus_services.engine.runner import model_runner
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from tests.support import hyperclovax, stable_audio
from tests.support.checkpoints import tiny_chat, tiny_diffusion
from tests.support.checkpoints.folders import make_folder
from tests.support.families import FRAME_KINDS, each_head_and_codec
from tests.support.hardware import each_gpu, open_gpu
from tests.support.recordings import said, saved
from tests.support.texts import EIGHT
from tests.support.tts_stages import short_request, tiny_checkpoint, voice_fields

pytestmark = each_gpu
SMALL = {"max_batch": 4, "max_context": 512}


async def reply(stage, request):
    """Return a reply's samples, pixels or tokens."""
    frames = [frame async for frame in await stage.accept(request, None)]
    if audio := [frame.samples for frame in frames if isinstance(frame, Audio)]:
        return np.hstack(audio)
    if images := [frame.pixels for frame in frames if isinstance(frame, Image)]:
        return np.stack(images).astype(int)
    texts = [frame for frame in frames if isinstance(frame, Text)]
    tokens = [token for frame in texts for token in frame.token_ids or ()]
    return np.array(tokens or list("".join(frame.text for frame in texts).encode()))


def serve(source, device, dtype, requests, stage=None, eager=False, **options):
    async def together():
        return await asyncio.gather(*(reply(service, request) for request in requests))

    spec = ModelSpec("model", str(source), device, dtype, enforce_eager=eager, options=options, stage=stage)
    service = family_of(spec.source).load(spec, Client())
    return asyncio.run(together())


@pytest.fixture
def compare(gpu, monkeypatch):
    if gpu == "pretend":  # Fewer graphs are quicker to record, and prompts then take several passes.
        monkeypatch.setattr(model_runner, "GPU_PREFILL_TOKENS", 64)

    def run(source, requests, tolerance, graphs=True, **settings):
        expected = serve(source, "cpu", "float32", requests, **settings)
        with open_gpu(gpu) as device, count_replays() as replays:
            device = "cuda:1" if gpu == "pretend" else device
            actual = serve(source, device, "float32", requests, **settings)
            # A GPU's own dtype rounds too coarsely for a comparison, but must run, here without graphs.
            (narrow,) = serve(source, device, None, requests[-1:], eager=True, **settings)
        assert narrow.std() > 10 * tolerance
        assert replays.called or not graphs
        for ours, theirs in zip(actual, expected, strict=True):
            assert theirs.std() > 10 * tolerance
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)

    return run


def count_replays():
    graph = torch.cuda.CUDAGraph
    return patch.object(graph, "replay", autospec=True, side_effect=graph.replay)


@each_head_and_codec(FRAME_KINDS)
def test_speech(compare, kind):
    voice = {"instructions": "An old man.", "opening": ["Hello."]} if kind.designs_voice else {}
    requests = [short_request(kind, max_new_tokens=6) | voice, short_request(kind, input=EIGHT[0]) | voice]
    other_voice = voice_fields(kind, 1) if kind.reference_rate or kind.voices else voice
    requests.append(short_request(kind, seed=3, max_new_tokens=5) | other_voice)
    compare(tiny_checkpoint(kind), requests, 1e-4, **SMALL)


def test_a_chat_model_with_shared_prefixes_and_a_cache_that_runs_out(compare):
    def chat(text, **fields):
        return {
            "messages": [{"role": "user", "content": text}],
            "max_tokens": 80,
            "ignore_eos": True,
        } | fields

    requests = [
        chat(EIGHT[0] + EIGHT[1], temperature=0),
        chat(EIGHT[0] + EIGHT[1], seed=1, top_p=0.9, repetition_penalty=1.2),
        chat("Hi", seed=2, top_k=20, presence_penalty=0.5),
    ]
    compare(tiny_chat.checkpoint(make_folder()), requests, 0, max_batch=4, cache_megabytes=0.34)


@pytest.mark.slow
@pytest.mark.real_weights
def test_whisper(compare):
    clips = [{"file": saved(said(text))} for text in EIGHT[:3]]
    clips[1] |= {"timestamp_granularities": ["word"]}
    compare("openai/whisper-tiny", clips, 0, max_batch=4)


def test_hyperclovaxs_thinker_and_encoders(compare):
    parts = [("Hello",), (hyperclovax.IMAGE, "What is it?"), (hyperclovax.AUDIO,)]
    requests = [hyperclovax.chat_fields(*each, max_tokens=6, ignore_eos=True) for each in parts]
    compare(
        hyperclovax.build_checkpoint("usual"), requests, 0, stage="thinker", max_batch=4, max_context=2048
    )


def test_hyperclovaxs_audio_decoder(compare):
    requests = [{"codes": hyperclovax.UNITS[:20]} | voice for voice in hyperclovax.VOICES.values()]
    compare(hyperclovax.build_checkpoint("usual"), requests, 1e-4, graphs=False, stage="audio-decoder")


@pytest.mark.slow
def test_hyperclovaxs_image_decoder(compare):
    request = {"codes": hyperclovax.CODES, "size": "64x64", "num_inference_steps": 2, "seed": 1}
    requests = [request, request | {"guidance_scale": 2}]
    compare(hyperclovax.build_checkpoint("usual"), requests, 1, graphs=False, stage="image-decoder")


def test_stable_audio(compare, gpu):
    steps = 3 if gpu == "pretend" else 1  # Between steps, the solver draws noise that differs on a real GPU.
    requests = [request | {"num_inference_steps": steps} for request in stable_audio.REQUESTS[:3]]
    compare(stable_audio.build_checkpoint(), requests, 1e-4, max_batch=4)


@pytest.mark.parametrize(
    "make", [tiny_diffusion.stable_diffusion, pytest.param(tiny_diffusion.flux, marks=pytest.mark.slow)]
)
def test_images(compare, make, tmp_path):
    request = {"prompt": "A red bus", "size": "64x64", "num_inference_steps": 2, "seed": 7}
    requests = [request, request | {"n": 2, "lora": {"name": "ink"}}]
    lora = tiny_diffusion.save_lora(make, tmp_path, 0)
    compare(tiny_diffusion.saved(make(), make_folder()), requests, 1, graphs=False, loras={"ink": str(lora)})
