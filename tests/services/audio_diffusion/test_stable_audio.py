"""Stable Audio beside diffusers' own pipeline, on one checkpoint."""

import asyncio
import dataclasses
import shutil
import time
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from omnibus import Audio, Client, End, OmnibusError, Progress
from omnibus.errors import SetupError
from omnibus_services.audio_diffusion.stable_audio import adapter
from omnibus_services.audio_diffusion.stable_audio.files import REPOSITORY
from omnibus_services.audio_diffusion.stable_audio.network import StableAudioDiT, decoder_layers
from omnibus_services.audio_diffusion.stage import SoundStage
from omnibus_services.engine.codec.chunked_decode import decode_chunk
from omnibus_services.registry import family_of
from omnibus_services.runtime.worker import Worker
from omnibus_services.spec import ModelSpec
from tests.support.checkpoints import tiny_diffusion
from tests.support.checkpoints.tiny_diffusion import RATE
from tests.support.hardware import needs_cached, needs_gpu

REQUESTS = [
    {
        "input": "A dog barking",
        "negative_prompt": "Low quality",
        "audio_length": 4,
        "num_inference_steps": 12,
    },
    {"input": "Rain", "audio_start": 10.37, "audio_length": 2, "guidance_scale": 3, "num_inference_steps": 9},
    {
        "input": "Wind",
        "negative_prompt": "Rain",
        "audio_start": 45,
        "guidance_scale": 1,
        "num_inference_steps": 6,
    },
    {"input": "Héllo 🐕", "negative_prompt": "", "num_inference_steps": 1},
]
REQUESTS = [request | {"seed": seed} for request, seed in zip(REQUESTS, [42, 0, -7, 2**63 - 1], strict=True)]
pipeline_of = cache(tiny_diffusion.reference)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_diffusion.saved(tiny_diffusion.stable_audio(), tmp_path_factory.mktemp("sound"))


@pytest.fixture
def steps(monkeypatch):
    """The rows of each forward pass. Faults can be put before it, as `steps.before`."""

    class Steps(list):
        def before(self, rows):
            pass

    seen, step = Steps(), StableAudioDiT.step

    def watched(self, latents, *rest):
        seen.before(len(latents))
        seen.append(len(latents))
        return step(self, latents, *rest)

    monkeypatch.setattr(StableAudioDiT, "step", watched)
    return seen


def stage_of(checkpoint, device="cpu", **settings):
    return family_of(str(checkpoint)).load(ModelSpec("sound", str(checkpoint), device, **settings), Client())


async def frames_of(stage, request):
    return [frame async for frame in await stage.accept(request, None)]


async def waveform(stage, request):
    return np.hstack([frame.samples for frame in await frames_of(stage, request) if isinstance(frame, Audio)])


def expected(pipeline, request):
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


def difference(ours, theirs):
    assert abs(ours.shape[-1] - theirs.shape[-1]) <= 1  # diffusers rounds both ends down
    assert theirs.std() > 0.01
    length = min(ours.shape[-1], theirs.shape[-1])
    return np.abs(ours[:, :length] - theirs[:, :length]).max()


@pytest.mark.parametrize("fields", REQUESTS, ids=range(len(REQUESTS)))
async def test_it_gives_the_waveform_of_diffusers(checkpoint, fields):
    ours = await waveform(stage_of(checkpoint), fields)
    assert difference(ours, expected(pipeline_of(checkpoint), fields)) < 1e-4


async def test_with_a_part_broken_it_does_not(checkpoint, monkeypatch):
    condition = StableAudioDiT.condition

    def keys_and_values_swapped(self, *inputs):
        lead, memory = condition(self, *inputs)
        return lead, memory.flip(2)

    monkeypatch.setattr(StableAudioDiT, "condition", keys_and_values_swapped)
    ours = await waveform(stage_of(checkpoint), REQUESTS[0])
    assert difference(ours, expected(pipeline_of(checkpoint), REQUESTS[0])) > 1e-2


async def test_progress_comes_first_then_windows_of_exactly_the_length(checkpoint):
    request = {"input": "Rain", "audio_start": 0.3, "audio_length": 3.7, "num_inference_steps": 3}
    frames = await frames_of(stage_of(checkpoint), request)
    assert [type(frame) for frame in frames] == [Progress] * 3 + [Audio] * 3 + [End]
    assert [(frame.step, frame.total) for frame in frames[:3]] == [(1, 3), (2, 3), (3, 3)]
    assert np.hstack([frame.samples for frame in frames[3:6]]).shape == (2, 163_170)
    assert (frames[-1].usage.audio_seconds, frames[-1].usage.input_tokens) == (3.7, 6)


async def staggered(stage, requests):
    """Each request joins once the one before it has made a step."""

    async def rest(frames):
        return np.hstack([frame.samples async for frame in frames if isinstance(frame, Audio)])

    running = []
    for request in requests:
        await anext(frames := await stage.accept(request, None))
        running.append(asyncio.create_task(rest(frames)))
    return await asyncio.gather(*running)


async def test_requests_at_different_steps_share_a_pass_and_equal_themselves_alone(checkpoint, steps):
    stage = stage_of(checkpoint)
    alone = [await waveform(stage, request) for request in REQUESTS[:3]]
    assert max(steps) == 2
    steps.before = lambda rows: time.sleep(0.05)  # so that the event loop keeps up
    for together, by_itself in zip(await staggered(stage, REQUESTS[:3]), alone, strict=True):
        assert difference(together, by_itself) < 1e-4
    assert max(steps) == 5


async def test_padded_to_buckets_it_gives_the_same_from_the_same_buffers(checkpoint, steps, monkeypatch):
    alone = [await waveform(stage_of(checkpoint), request) for request in REQUESTS[:3]]
    place, step, addresses = adapter.choose_placement, StableAudioDiT.step, set()

    def noting_addresses(self, *inputs):
        addresses.add(tuple(tensor.data_ptr() for tensor in inputs))
        return step(self, *inputs)

    monkeypatch.setattr(StableAudioDiT, "step", noting_addresses)
    monkeypatch.setattr(
        adapter, "choose_placement", lambda *a, **k: dataclasses.replace(place(*a, **k), graphs=True)
    )
    steps.before = lambda rows: time.sleep(0.05)
    for together, by_itself in zip(await staggered(stage_of(checkpoint), REQUESTS[:3]), alone, strict=True):
        assert difference(together, by_itself) < 1e-4
    assert max(steps) == 6
    assert len(addresses) == 1


async def test_what_does_not_change_between_steps_is_computed_once(checkpoint):
    pipeline, calls = tiny_diffusion.reference(checkpoint), []
    model = pipeline.transformer
    for module in (model.cross_attention_proj, model.global_proj, model.transformer_blocks[1].attn2.to_k):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    placement = adapter.choose_placement(ModelSpec("sound", "", "cpu"), torch.float16)
    pipeline.vae.requires_grad_(False)
    await waveform(SoundStage(adapter.StableAudioAdapter(pipeline, placement, 8), Client()), REQUESTS[0])
    assert len(calls) == 3


async def test_a_short_request_is_not_stuck_behind_a_long_one(checkpoint, steps):
    stage = stage_of(checkpoint)
    steps.before = lambda rows: time.sleep(0.05)
    long = asyncio.create_task(waveform(stage, {"input": "Rain", "num_inference_steps": 100}))
    while len(steps) < 5:
        await asyncio.sleep(0.01)
    before = len(steps)
    await waveform(stage, {"input": "Click", "num_inference_steps": 10, "audio_length": 1})
    assert len(steps) - before <= 15
    long.cancel()
    await asyncio.wait([long])


@pytest.mark.parametrize("delivery", [{}, {"stream_format": "sse"}])
async def test_a_hang_up_over_http_stops_the_work_within_two_steps(checkpoint, steps, site, http, delivery):
    url = f"{site.gateway().url}/v1/audio/generate"
    client = Client(site.nats)
    worker = asyncio.create_task(Worker(client, [("sound", stage_of(checkpoint))]).run())
    await asyncio.sleep(0.5)
    steps.clear()
    steps.before = lambda rows: time.sleep(0.3)
    posting = asyncio.create_task(http.post(url, json={"input": "Rain", **delivery}))
    while len(steps) < 3:
        assert not posting.done(), posting.result().text
        await asyncio.sleep(0.01)
    posting.cancel()
    await asyncio.sleep(2)
    assert len(steps) <= 3 + 2
    assert (await client.discover())[0].load.running == 0
    worker.cancel()


async def test_a_batch_that_does_not_fit_is_split_and_a_request_that_does_not_fails_alone(checkpoint, steps):
    stage = stage_of(checkpoint)
    alone = [await waveform(stage, request) for request in REQUESTS[:3]]
    refused = []

    def room_for(most):
        def allocate(rows):
            time.sleep(0.02)
            if rows > most:
                refused.append(rows)
                raise torch.OutOfMemoryError("CUDA out of memory.")

        return allocate

    steps.before = room_for(2)
    for together, by_itself in zip(await staggered(stage, REQUESTS[:3]), alone, strict=True):
        assert difference(together, by_itself) < 1e-4
    assert refused

    steps.before = room_for(1)
    guided, unguided = await asyncio.gather(
        waveform(stage, REQUESTS[0]), waveform(stage, REQUESTS[2]), return_exceptions=True
    )
    assert isinstance(guided, OmnibusError)
    assert "ran out of memory" in guided.message
    assert difference(unguided, alone[2]) < 1e-4


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"audio_length": 47.6}, "audio_length", "at most 47.554 s"),
        ({"audio_start": 40, "audio_length": 10}, "audio_length", "would end at 50 s"),
        ({"audio_start": 48}, "audio_start", "at most 47.554 s"),
        ({"audio_length": 1e-9}, "audio_length", "at least 0.001 s"),
        ({"input": "bark " * 40}, "input", "has 201 tokens, and the model reads 128"),
        ({"negative_prompt": "hiss " * 40}, "negative_prompt", "reads 128"),
    ],
)
async def test_what_the_model_cannot_do_is_refused_before_any_work(checkpoint, fields, param, says):
    with pytest.raises(OmnibusError, match=says) as caught:
        await stage_of(checkpoint).accept({"input": "Rain"} | fields, None)
    assert (caught.value.status, caught.value.param) == (400, param)


@pytest.mark.parametrize(
    "file", ["transformer/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"]
)
def test_a_missing_tensor_or_a_cut_file_stops_the_start(checkpoint, tmp_path, file):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    tensors = load_file(checkpoint / file)
    del tensors[name := sorted(tensors)[0]]
    save_file(tensors, tmp_path / file, {"format": "pt"})
    with pytest.raises(SetupError, match=f"lacks the tensors {name}"):
        stage_of(tmp_path)
    (tmp_path / file).write_bytes((checkpoint / file).read_bytes()[:5000])
    with pytest.raises(SetupError, match="do not load"):
        stage_of(tmp_path)


def test_the_real_size_builds_and_steps_without_reading_a_value():
    """On the meta device, anything that would wait for a GPU raises."""
    with torch.device("meta"):
        model, vae = diffusers.StableAudioDiTModel(), diffusers.AutoencoderOobleck()
        latents, context, timing = torch.empty(2, 64, 1024), torch.empty(2, 130, 768), torch.empty(2, 1, 1536)
    # As the model's paper gives them, in millions.
    assert [round(module.num_parameters() / 1e6) for module in (model, vae)] == [1057, 156]
    transformer = StableAudioDiT(model)
    prediction = transformer.step(latents, latents[:, 0, 0], *transformer.condition(context, timing))
    assert prediction.shape == latents.shape
    assert decode_chunk(decoder_layers(vae.decoder), latents, RATE, 6 * RATE).shape == (2, 2, 5 * RATE)


@needs_gpu
async def test_on_a_gpu_graphs_give_the_waveform_of_diffusers(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pipeline = tiny_diffusion.reference(checkpoint).to("cuda")
    together = await staggered(stage_of(checkpoint, "cuda", dtype="float32"), REQUESTS[:3])
    for ours, request in zip(together, REQUESTS, strict=False):
        assert difference(ours, expected(pipeline, request)) < 1e-3
    assert (await waveform(stage_of(checkpoint, "cuda"), REQUESTS[0])).std() > 0.01  # in float16


@needs_cached(REPOSITORY, "transformer/diffusion_pytorch_model.safetensors")
async def test_the_published_weights_give_the_waveform_of_diffusers():
    ours = await waveform(stage_of(REPOSITORY, dtype="float32"), REQUESTS[0])
    assert difference(ours, expected(tiny_diffusion.reference(REPOSITORY), REQUESTS[0])) < 1e-3
