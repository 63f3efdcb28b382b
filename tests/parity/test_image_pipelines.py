"""Compares the vision stage with diffusers' pipelines, on the same checkpoints.

A stage warms up at its model's full size, so the stage's other tests are here too, and share those stages.
"""

import asyncio
import json
import shutil
from contextlib import aclosing
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from omnibus import Client, Image, OmnibusError, Progress
from omnibus.errors import SetupError
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from tests.support.checkpoints import tiny_diffusion
from tests.support.checkpoints.tiny_diffusion import assert_rounded, flux, pixart, stable_diffusion
from tests.support.hardware import needs_cached, needs_gpu
from tests.support.pacing import wait_for_event_loop

REQUEST = {"prompt": "A red bus", "size": "96x64", "num_inference_steps": 4, "seed": 7}
PUBLISHED = "stable-diffusion-v1-5/stable-diffusion-v1-5"
each_architecture = pytest.mark.parametrize("make", [stable_diffusion, flux])


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    builders = (stable_diffusion, flux, pixart)
    return {make: tiny_diffusion.saved(make(), tmp_path_factory.mktemp(make.__name__)) for make in builders}


def load_stage(checkpoint, device="cpu", dtype=None, **options):
    spec = ModelSpec("pictures", str(checkpoint), device, dtype, options=options)
    return family_of(str(checkpoint)).load(spec, Client())


@pytest.fixture(scope="module")
def stages(checkpoints):
    return cache(lambda make: load_stage(checkpoints[make]))


@pytest.fixture(scope="module")
def references(checkpoints):
    return cache(lambda make: tiny_diffusion.reference(checkpoints[make]))


async def generate_frames(stage, **fields):
    return [frame async for frame in await stage.accept(REQUEST | fields, None)]


async def generate_pixels(stage, **fields):
    return np.stack(
        [frame.pixels for frame in await generate_frames(stage, **fields) if isinstance(frame, Image)]
    )


def run_reference(pipeline, n=1, size=REQUEST["size"], **settings):
    width, height = map(int, size.split("x"))
    pictures = pipeline(
        REQUEST["prompt"],
        width=width,
        height=height,
        num_images_per_prompt=n,
        num_inference_steps=4,
        generator=tiny_diffusion.generator(7),
        output_type="np",
        **settings,
    ).images
    assert np.std(pictures) > 10 / 255
    return pictures


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (stable_diffusion, {}),
        (stable_diffusion, {"n": 3, "negative_prompt": "Blur", "guidance_scale": 3}),
        (flux, {}),
        (flux, {"n": 2, "negative_prompt": "Blur", "guidance_scale": 0, "true_cfg_scale": 4}),
        (pixart, {"size": "256x256", "negative_prompt": "Blur"}),
    ],
)
async def test_the_pixels_equal_diffusers_and_follow_a_progress_frame_for_each_step(
    stages, references, make, fields
):
    stage, expected = stages(make), run_reference(references(make), **fields)
    frames = await generate_frames(stage, **fields)
    assert [(frame.step, frame.total) for frame in frames[:4]] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert [frame.index for frame in frames[4:-1]] == list(range(len(expected)))
    assert_rounded(np.stack([frame.pixels for frame in frames[4:-1]]), expected)
    assert np.abs(await generate_pixels(stage, **fields, seed=8) - 255 * expected).mean() > 5


async def test_a_flow_shift_holds_for_its_request_alone(checkpoints, stages):
    stage, pipeline = stages(flux), tiny_diffusion.reference(checkpoints[flux])
    shifted, plain = await generate_pixels(stage, flow_shift=3), await generate_pixels(stage)
    assert_rounded(plain, run_reference(pipeline))
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
    assert_rounded(shifted, run_reference(pipeline))
    assert not np.array_equal(shifted, plain)


@each_architecture
async def test_a_lora_holds_for_its_request_alone_however_that_ends(checkpoints, tmp_path, make):
    folders = {
        name: tiny_diffusion.save_lora(make, tmp_path / name, seed)
        for seed, name in enumerate(["ink", "oil.v2"])
    }
    stage = load_stage(checkpoints[make], loras={name: str(folder) for name, folder in folders.items()})
    pipeline = tiny_diffusion.reference(checkpoints[make])
    plain = run_reference(pipeline)
    assert_rounded(await generate_pixels(stage), plain)
    for name, scale in (("ink", 0.5), ("oil.v2", 1), ("ink", 1)):
        pipeline.unload_lora_weights()
        pipeline.load_lora_weights(folders[name], adapter_name="only")
        pipeline.set_adapters("only", scale)
        styled = await generate_pixels(stage, lora={"name": name, "scale": scale})
        assert_rounded(styled, run_reference(pipeline))
        assert np.abs(styled - 255 * plain).mean() > 1
    np.testing.assert_array_equal(
        await generate_pixels(stage, lora={"name": "any", "local_path": str(folders["ink"])}), styled
    )

    async with aclosing(
        await stage.accept(REQUEST | {"lora": {"name": "ink"}, "num_inference_steps": 200}, None)
    ) as cut:
        await anext(cut)
    assert_rounded(await generate_pixels(stage), plain)


def test_a_lora_that_is_missing_or_for_another_model_stops_the_start(checkpoints, tmp_path):
    with pytest.raises(SetupError, match="The LoRA 'ink': there is no file"):
        load_stage(checkpoints[flux], loras={"ink": "loras/ink.safetensors"})
    (file,) = tiny_diffusion.save_lora(flux, tmp_path, 0).glob("*.safetensors")
    with pytest.raises(SetupError, match="fits no layer of this model's denoiser"):
        load_stage(checkpoints[stable_diffusion], loras={"ink": str(file)})
    norm = {"transformer.transformer_blocks.0.attn.norm_q.weight": torch.ones(16)}
    save_file(load_file(file) | norm, tmp_path / "norm.safetensors")
    with pytest.raises(SetupError, match="changes the model for every request"):
        load_stage(checkpoints[flux], loras={"ink": str(tmp_path / "norm.safetensors")})


@pytest.mark.parametrize(
    ("make", "network"),
    [(stable_diffusion, diffusers.UNet2DConditionModel), (pixart, diffusers.PixArtTransformer2DModel)],
)
async def test_a_cancellation_stops_the_pipeline_within_two_steps(stages, monkeypatch, make, network):
    stage, forward, steps = stages(make), network.forward, []
    loop = asyncio.get_running_loop()

    def count_step(*arguments, **keywords):
        steps.append(1)
        wait_for_event_loop(loop)
        return forward(*arguments, **keywords)

    monkeypatch.setattr(network, "forward", count_step)
    async with aclosing(await stage.accept(REQUEST | {"num_inference_steps": 100}, None)) as frames:
        assert isinstance(await anext(frames), Progress)
        before = len(steps)
    await asyncio.sleep(0.5)
    assert len(steps) <= before + 2


@pytest.mark.parametrize(
    ("make", "fields", "says"),
    [
        (stable_diffusion, {"size": "100x64"}, "multiples of 8. Try 96x64"),
        (flux, {"size": "72x64"}, "multiples of 16. Try 64x64"),
        (stable_diffusion, {"size": "4096x4096"}, "at most 4,194,304 pixels, as in 2048x2048"),
        (stable_diffusion, {"size": "80000x8"}, "7680 a side"),
        (stable_diffusion, {"n": 5, "size": "2048x2048"}, "at most 4 images"),
        (stable_diffusion, {"flow_shift": 3}, "does not take it"),
        (stable_diffusion, {"layers": 3}, "does not take it"),
        (stable_diffusion, {"extra_params": {"eta": 1}}, "does not take it"),
        (stable_diffusion, {"lora": {"name": "ink"}}, "started with none"),
    ],
)
async def test_what_the_model_cannot_do_is_refused_before_any_work(stages, make, fields, says):
    with pytest.raises(OmnibusError, match=says) as caught:
        await stages(make).accept(REQUEST | fields, None)
    assert (caught.value.status, caught.value.param) == (400, next(iter(fields)))


async def test_a_distilled_models_limit_on_steps_is_enforced(tmp_path):
    pipeline = stable_diffusion()
    pipeline.scheduler = diffusers.LCMScheduler()
    with pytest.raises(OmnibusError, match="at most 50 steps"):
        await load_stage(tiny_diffusion.saved(pipeline, tmp_path)).accept(
            REQUEST | {"num_inference_steps": 51}, None
        )


async def test_a_table_of_positions_and_a_stretched_schedule_set_limits(tmp_path):
    parts = flux()
    sizes = {
        "attention_head_dim": 8,
        "num_attention_heads": 4,
        "caption_projection_dim": 32,
        "joint_attention_dim": 32,
    }
    network = diffusers.AuraFlowTransformer2DModel(
        8, num_mmdit_layers=1, num_single_dit_layers=1, pos_embed_max_size=4096, **sizes
    )
    schedule = diffusers.FlowMatchEulerDiscreteScheduler(shift_terminal=0.02)
    pipeline = diffusers.AuraFlowPipeline(
        parts.tokenizer_2,
        parts.text_encoder_2,
        tiny_diffusion.image_vae(mid_block_add_attention=False),  # Attention is slow at 1024x1024.
        network,
        schedule,
    )
    stage = load_stage(tiny_diffusion.saved(pipeline, tmp_path))
    assert (await generate_pixels(stage, size="1024x64", num_inference_steps=2)).shape == (1, 64, 1024, 3)
    for fields, says in (({"size": "1040x64"}, "1024 a side"), ({"num_inference_steps": 1}, "at least 2")):
        with pytest.raises(OmnibusError, match=says):
            await stage.accept(REQUEST | fields, None)


async def test_a_pipeline_that_diffusers_does_not_list_as_text_to_image_works(tmp_path):
    parts = flux()
    sizes = {
        "attention_head_dim": 8,
        "num_attention_heads": 2,
        "joint_attention_dim": 32,
        "axes_dims_rope": [0, 4, 4],
    }
    network = diffusers.BriaTransformer2DModel(in_channels=16, num_layers=1, num_single_layers=1, **sizes)
    pipeline = diffusers.BriaPipeline(
        network, parts.scheduler, parts.vae, parts.text_encoder_2, parts.tokenizer_2
    )
    assert (await generate_pixels(load_stage(tiny_diffusion.saved(pipeline, tmp_path)))).shape == (
        1,
        64,
        96,
        3,
    )


async def test_a_prompt_that_is_cut_is_reported(stages):
    prompt = "a b c d " * 30
    *_, end = await generate_frames(stages(stable_diffusion), prompt=prompt)
    assert (end.result["revised_prompt"], end.usage.input_tokens) == (prompt[:149], 77)
    *_, end = await generate_frames(stages(flux), prompt=prompt)  # Its second encoder reads all of it.
    assert end.result is None


async def test_a_picture_that_the_safety_checker_blacks_out_is_an_error(stages, monkeypatch):
    stage = stages(stable_diffusion)
    monkeypatch.setattr(
        diffusers.StableDiffusionPipeline, "run_safety_checker", lambda _, image, *rest: (image * 0, [True])
    )
    with pytest.raises(OmnibusError, match="safety checker"):
        await generate_frames(stage)


@pytest.mark.parametrize("key", ["unet", "_class_name"])
def test_a_checkpoints_own_code_is_never_run(checkpoints, tmp_path, key):
    shutil.copytree(checkpoints[stable_diffusion], tmp_path, dirs_exist_ok=True)
    for folder in (tmp_path, tmp_path / "unet"):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Net: pass\n")
    index = json.loads((tmp_path / "model_index.json").read_text()) | {key: ["own", "Net"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(SetupError, match="does not load"):
        load_stage(tmp_path)
    assert not (tmp_path / "ran").exists()


async def test_a_checkpoint_saved_as_a_half_precision_variant_loads(tmp_path):
    stable_diffusion().to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    with pytest.raises(SetupError, match="Set `variant`"):
        load_stage(tmp_path)
    (file,) = tmp_path.glob("vae/*.safetensors")
    file.rename(str(file).replace(".fp16", ""))  # A part need not have the variant.
    expected = run_reference(tiny_diffusion.reference(tmp_path, variant="fp16", dtype=torch.float32))
    assert_rounded(await generate_pixels(load_stage(tmp_path, variant="fp16")), expected)


@needs_gpu
@each_architecture
async def test_on_a_gpu_the_pixels_equal_diffusers(checkpoints, make):
    expected = run_reference(tiny_diffusion.reference(checkpoints[make], dtype=torch.bfloat16).to("cuda"))
    assert np.abs(await generate_pixels(load_stage(checkpoints[make], "cuda")) - 255 * expected).max() <= 1.5


@needs_cached(PUBLISHED, "unet/diffusion_pytorch_model.safetensors")
async def test_published_weights_give_the_pixels_of_diffusers():
    expected = run_reference(tiny_diffusion.reference(PUBLISHED), size="512x512")
    assert_rounded(await generate_pixels(load_stage(PUBLISHED), size="512x512"), expected)
