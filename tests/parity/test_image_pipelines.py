"""The vision stage beside diffusers' own pipelines, on the same checkpoints."""

import asyncio
import json
import shutil
import time
from contextlib import aclosing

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

REQUEST = {"prompt": "A red bus", "size": "96x64", "num_inference_steps": 4, "seed": 7}
PUBLISHED = "stable-diffusion-v1-5/stable-diffusion-v1-5"
each_architecture = pytest.mark.parametrize("make", [stable_diffusion, flux])


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    makers = (stable_diffusion, flux, pixart)
    return {make: tiny_diffusion.saved(make(), tmp_path_factory.mktemp(make.__name__)) for make in makers}


def stage_of(checkpoint, device="cpu", dtype=None, **options):
    spec = ModelSpec("pictures", str(checkpoint), device, dtype, options=options)
    return family_of(str(checkpoint)).load(spec, Client())


async def frames_of(stage, **fields):
    return [frame async for frame in await stage.accept(REQUEST | fields, None)]


async def pixels(stage, **fields):
    return np.stack([frame.pixels for frame in await frames_of(stage, **fields) if isinstance(frame, Image)])


def expected(pipeline, n=1, size=REQUEST["size"], **settings):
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
async def test_it_gives_the_pixels_of_diffusers_after_a_frame_for_each_step(checkpoints, make, fields):
    stage = stage_of(checkpoints[make])
    theirs = expected(tiny_diffusion.reference(checkpoints[make]), **fields)
    assert_rounded(await pixels(stage, **fields), theirs)
    assert np.abs(await pixels(stage, **fields, seed=8) - 255 * theirs).mean() > 5
    frames = await frames_of(stage, **fields)
    assert [(frame.step, frame.total) for frame in frames[:4]] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert [frame.index for frame in frames[4:-1]] == list(range(len(theirs)))


async def test_a_flow_shift_holds_for_its_request_alone(checkpoints):
    stage, pipeline = stage_of(checkpoints[flux]), tiny_diffusion.reference(checkpoints[flux])
    shifted, plain = await pixels(stage, flow_shift=3), await pixels(stage)
    assert_rounded(plain, expected(pipeline))
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
    assert_rounded(shifted, expected(pipeline))
    assert not np.array_equal(shifted, plain)


@each_architecture
async def test_a_lora_holds_for_its_request_alone_however_that_ends(checkpoints, tmp_path, make):
    folders = {
        name: tiny_diffusion.save_lora(make, tmp_path / name, seed)
        for seed, name in enumerate(["ink", "oil.v2"])
    }
    stage = stage_of(checkpoints[make], loras={name: str(folder) for name, folder in folders.items()})
    plain = expected(tiny_diffusion.reference(checkpoints[make]))
    assert_rounded(await pixels(stage), plain)
    for name, scale in (("ink", 0.5), ("oil.v2", 1), ("ink", 1)):
        pipeline = tiny_diffusion.reference(checkpoints[make])
        pipeline.load_lora_weights(folders[name], adapter_name="only")
        pipeline.set_adapters("only", scale)
        styled = await pixels(stage, lora={"name": name, "scale": scale})
        assert_rounded(styled, expected(pipeline))
        assert np.abs(styled - 255 * plain).mean() > 1
    np.testing.assert_array_equal(
        await pixels(stage, lora={"name": "any", "local_path": str(folders["ink"])}), styled
    )

    async with aclosing(
        await stage.accept(REQUEST | {"lora": {"name": "ink"}, "num_inference_steps": 200}, None)
    ) as cut:
        await anext(cut)
    assert_rounded(await pixels(stage), plain)


def test_a_lora_that_is_missing_or_for_another_model_stops_the_start(checkpoints, tmp_path):
    with pytest.raises(SetupError, match="The LoRA 'ink': there is no file"):
        stage_of(checkpoints[flux], loras={"ink": "loras/ink.safetensors"})
    (file,) = tiny_diffusion.save_lora(flux, tmp_path, 0).glob("*.safetensors")
    with pytest.raises(SetupError, match="fits no layer of this model's denoiser"):
        stage_of(checkpoints[stable_diffusion], loras={"ink": str(file)})
    norm = {"transformer.transformer_blocks.0.attn.norm_q.weight": torch.ones(16)}
    save_file(load_file(file) | norm, tmp_path / "norm.safetensors")
    with pytest.raises(SetupError, match="changes the model for every request"):
        stage_of(checkpoints[flux], loras={"ink": str(tmp_path / "norm.safetensors")})


@pytest.mark.parametrize(
    ("make", "network"),
    [(stable_diffusion, diffusers.UNet2DConditionModel), (pixart, diffusers.PixArtTransformer2DModel)],
)
async def test_a_cancellation_stops_it_within_two_steps(checkpoints, monkeypatch, make, network):
    stage, forward, steps = stage_of(checkpoints[make]), network.forward, []

    def slow(*arguments, **keywords):
        steps.append(1)
        time.sleep(0.1)
        return forward(*arguments, **keywords)

    monkeypatch.setattr(network, "forward", slow)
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
        (stable_diffusion, {"n": 5, "size": "2048x2048"}, "at most 4 pictures"),
        (stable_diffusion, {"true_cfg_scale": 4}, "does not take it"),
        (stable_diffusion, {"flow_shift": 3}, "does not take it"),
        (stable_diffusion, {"layers": 3}, "does not take it"),
        (stable_diffusion, {"extra_params": {"eta": 1}}, "does not take it"),
        (stable_diffusion, {"lora": {"name": "ink"}}, "started with none"),
    ],
)
async def test_what_the_model_cannot_do_is_refused_before_any_work(checkpoints, make, fields, says):
    with pytest.raises(OmnibusError, match=says) as caught:
        await stage_of(checkpoints[make]).accept(REQUEST | fields, None)
    assert (caught.value.status, caught.value.param) == (400, next(iter(fields)))


async def test_a_distilled_models_limit_on_steps_is_refused_too(tmp_path):
    pipeline = stable_diffusion()
    pipeline.scheduler = diffusers.LCMScheduler()
    with pytest.raises(OmnibusError, match="at most 50 steps"):
        await stage_of(tiny_diffusion.saved(pipeline, tmp_path)).accept(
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
        parts.tokenizer_2, parts.text_encoder_2, stable_diffusion().vae, network, schedule
    )
    stage = stage_of(tiny_diffusion.saved(pipeline, tmp_path))
    assert (await pixels(stage, size="1024x64", num_inference_steps=2)).shape == (1, 64, 1024, 3)
    for fields, says in (({"size": "1040x64"}, "1024 a side"), ({"num_inference_steps": 1}, "at least 2")):
        with pytest.raises(OmnibusError, match=says):
            await stage.accept(REQUEST | fields, None)


async def test_a_pipeline_that_diffusers_does_not_list_as_text_to_image_works_too(tmp_path):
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
    assert (await pixels(stage_of(tiny_diffusion.saved(pipeline, tmp_path)))).shape == (1, 64, 96, 3)


async def test_a_prompt_that_is_cut_is_reported(checkpoints):
    prompt = "a b c d " * 30
    *_, end = await frames_of(stage_of(checkpoints[stable_diffusion]), prompt=prompt)
    assert (end.result["revised_prompt"], end.usage.input_tokens) == (prompt[:149], 77)
    *_, end = await frames_of(stage_of(checkpoints[flux]), prompt=prompt)  # its second encoder reads it all
    assert end.result is None


async def test_a_picture_that_the_safety_checker_blacks_out_is_an_error(checkpoints, monkeypatch):
    stage = stage_of(checkpoints[stable_diffusion])
    monkeypatch.setattr(
        diffusers.StableDiffusionPipeline, "run_safety_checker", lambda _, image, *rest: (image * 0, [True])
    )
    with pytest.raises(OmnibusError, match="safety checker"):
        await frames_of(stage)


@pytest.mark.parametrize("key", ["unet", "_class_name"])
def test_a_checkpoints_own_code_is_never_run(checkpoints, tmp_path, key):
    shutil.copytree(checkpoints[stable_diffusion], tmp_path, dirs_exist_ok=True)
    for folder in (tmp_path, tmp_path / "unet"):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Net: pass\n")
    index = json.loads((tmp_path / "model_index.json").read_text()) | {key: ["own", "Net"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(SetupError, match="do not load"):
        stage_of(tmp_path)
    assert not (tmp_path / "ran").exists()


async def test_a_checkpoint_saved_as_a_half_precision_variant_loads(tmp_path):
    stable_diffusion().to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    with pytest.raises(SetupError, match="Set `variant`"):
        stage_of(tmp_path)
    (file,) = tmp_path.glob("vae/*.safetensors")
    file.rename(str(file).replace(".fp16", ""))  # a part need not have the variant
    theirs = expected(tiny_diffusion.reference(tmp_path, variant="fp16", dtype=torch.float32))
    assert_rounded(await pixels(stage_of(tmp_path, variant="fp16")), theirs)


@needs_gpu
@each_architecture
async def test_on_a_gpu_it_gives_the_pixels_of_diffusers(checkpoints, make):
    theirs = expected(tiny_diffusion.reference(checkpoints[make], dtype=torch.bfloat16).to("cuda"))
    assert np.abs(await pixels(stage_of(checkpoints[make], "cuda")) - 255 * theirs).max() <= 1.5


@needs_cached(PUBLISHED, "unet/diffusion_pytorch_model.safetensors")
async def test_published_weights_give_the_pixels_of_diffusers():
    theirs = expected(tiny_diffusion.reference(PUBLISHED), size="512x512")
    assert_rounded(await pixels(stage_of(PUBLISHED), size="512x512"), theirs)
