"""Images from both of their routes, on a stack with a worker for each of two architectures."""

import asyncio
import base64
import io
import resource
import zipfile

import numpy as np
import openai
import psutil
import pytest
from PIL import Image
from playwright.async_api import expect

from omnibus import Client
from tests.support.bare import publisher
from tests.support.browser import panel_of, playground, screenshot, tabs_of
from tests.support.checkpoints import tiny_diffusion
from tests.support.checkpoints.tiny_diffusion import flux, stable_diffusion
from tests.support.hub import hub
from tests.support.openapi import IMAGES, send_examples
from tests.support.processes import STAND_INS, Site, fork_omnibus, sync_http, wait_until

QUICK = {"prompt": "A red bus", "size": "96x64", "num_inference_steps": 3, "seed": 7}
ASK = {"messages": [{"role": "user", "content": "A red bus"}]}
STACK = """
[models.flux]
source = "someone/flux"
[models.sd]
loras = { ink = "styles/ink", oil = "someone/oil" }
[defaults]
image = "sd"
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    tiny_diffusion.saved(stable_diffusion(), folder / "sd")
    tiny_diffusion.save_lora(stable_diffusion, folder / "styles" / "ink", seed=1)
    repositories = {
        "someone/flux": tiny_diffusion.saved(flux(), folder / "flux"),
        "someone/oil": tiny_diffusion.save_lora(stable_diffusion, folder / "oil", seed=2),
    }
    (folder / "stack.toml").write_text(STACK)
    with hub(repositories, folder / "cache") as server, Site(folder) as site:
        stack = site.serve(folder / "stack.toml", "--device", "cpu", **server.environment)
        stack.folder, stack.site = folder, site
        yield stack


@pytest.fixture
def post(stack):
    return lambda **fields: sync_http.post(f"{stack.url}/v1/images/generations", json=QUICK | fields)


@pytest.fixture
def sdk(stack):
    return openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture
def chat(stack):
    return lambda **fields: sync_http.post(f"{stack.url}/v1/chat/completions", json=ASK | fields)


def pixels_of(parts):
    return np.stack(
        [open_image(part["image_url"]["url"].removeprefix("data:image/png;base64,")) for part in parts]
    )


def open_image(data):
    return Image.open(io.BytesIO(base64.b64decode(data) if isinstance(data, str) else data))


def read_pixels(response):
    return np.stack([open_image(item["b64_json"]) for item in response.raise_for_status().json()["data"]])


@pytest.mark.parametrize("model", ["sd", "flux"])
def test_each_architecture_gives_the_pixels_of_diffusers(stack, post, model):
    expected = tiny_diffusion.reference(stack.folder / model)(
        "A red bus",
        width=96,
        height=64,
        num_inference_steps=3,
        num_images_per_prompt=2,
        guidance_scale=4,
        generator=tiny_diffusion.generator(7),
        output_type="np",
    ).images
    assert np.std(expected) > 10 / 255
    tiny_diffusion.assert_rounded(read_pixels(post(model=model, n=2, guidance_scale=4)), expected)


def test_the_openai_client_gets_the_default_model_at_its_own_size(sdk):
    hints = {"quality": "high", "style": "vivid", "response_format": "url"}
    reply = sdk.images.generate(
        model="dall-e-3", prompt="A bus", size="auto", extra_body={"num_inference_steps": 2}, **hints
    )
    (item,) = reply.data
    assert (reply.size, reply.output_format, item.url, item.revised_prompt) == ("64x64", "png", None, None)
    assert open_image(item.b64_json).size == (64, 64)


def test_a_stream_has_one_completed_event_for_each_image(sdk):
    stream = sdk.images.generate(
        model="gpt-image-1", prompt="A bus", n=2, stream=True, extra_body={"num_inference_steps": 2}
    )
    events = [(event.type, open_image(event.b64_json).size) for event in stream]
    assert events == [("image_generation.completed", (64, 64))] * 2


@pytest.mark.parametrize("model", [None, "flux"])
def test_vllm_omnis_chat_client_gets_the_same_images(chat, post, model):
    shared = {"num_inference_steps": 3, "seed": 7, "true_cfg_scale": 4.0, "negative_prompt": "Blur"}
    reply = chat(
        model=model, extra_body=shared | {"height": 64, "width": 96, "num_outputs_per_prompt": 2}
    ).json()
    assert (reply["model"], reply["choices"][0]["finish_reason"]) == (model or "sd", "stop")
    expected = read_pixels(post(model=model, n=2, **shared))
    np.testing.assert_array_equal(pixels_of(reply["choices"][0]["message"]["content"]), expected)
    # Only a model that has the setting is changed by it.
    without = read_pixels(post(model=model, n=2, negative_prompt="Blur"))
    assert np.array_equal(without, expected) == (model is None)


def test_a_streamed_chat_draws_the_users_turns(sdk, post):
    turns = [
        ("system", "Draw."),
        ("user", "A red"),
        ("assistant", "?"),
        ("user", [{"type": "text", "text": "bus"}]),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    settings = {"size": "96x64", "num_inference_steps": 3, "lora": {"name": "ink"}}
    chunks = sdk.chat.completions.create(
        model="sd", messages=messages, seed=7, stream=True, extra_body=settings
    )
    (parts,) = [chunk.choices[0].delta.content for chunk in chunks if chunk.modality == "image"]
    np.testing.assert_array_equal(pixels_of(parts), read_pixels(post(lora={"name": "ink"})))


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"messages": [{"role": "system", "content": "A bus"}]}, "messages", "Describe"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "only text"),
        ({"extra_body": {"num_outputs_per_prompt": 11}}, "num_outputs_per_prompt", "10"),
        ({"extra_body": {"width": 64}}, "height", "both"),
        ({"size": "4096x4096"}, "size", "4,194,304 pixels"),
        ({"cfg_scale": 21}, "true_cfg_scale", "20"),
        ({"modalities": ["text"]}, "modalities", "only images"),
        ({"n": 2}, "n", "one choice"),
    ],
)
def test_a_bad_field_of_a_chat_is_a_400(chat, fields, param, says):
    error = chat(**fields).json()["error"]
    assert error["param"] == param
    assert says in error["message"]


def test_a_chat_that_is_meant_for_a_chat_model_gets_no_image(stack, chat):
    def answerer(**fields):
        reply = chat(**fields)
        return reply.json().get("model", reply.status_code)

    assert answerer(model="gpt-4o") == 503
    for name in ("dall-e-3", "gpt-image-1"):
        assert answerer(model=name, num_inference_steps=2) == "sd"
    assert "The stack runs: flux, sd." in chat(model="sdd").json()["error"]["message"]
    parrot = stack.site.spawn([*STAND_INS, "parrot", "--nats", stack.nats], "Serving", fork=True)
    try:
        wait_until(lambda: answerer(model="parrot") == "parrot")
        assert [answerer(), answerer(extra_body={"num_inference_steps": 2})] == ["parrot", "sd"]
    finally:
        parrot.kill()
    (stack.folder / "with-chat.toml").write_text("[models.sd]\n[models.parrot]\n")
    gateway = stack.site.gateway("--stack", stack.folder / "with-chat.toml", "--nats", stack.nats)
    assert sync_http.post(f"{gateway.url}/v1/chat/completions", json=ASK).status_code == 503


@pytest.mark.parametrize("name", ["jpeg", "webp"])
def test_lossy_formats_show_the_same_picture_and_follow_the_compression(post, name):
    best, small = (post(output_format=name, output_compression=quality) for quality in (100, 10))
    assert open_image(best.json()["data"][0]["b64_json"]).format == name.upper()
    assert len(small.content) < len(best.content) / 2
    greys = [
        np.asarray(Image.fromarray(read_pixels(response)[0]).convert("L"), int) for response in (best, post())
    ]
    assert np.abs(greys[0] - greys[1]).mean() < 4


def test_a_file_is_an_attachment_and_several_are_a_zip(post):
    one, two = post(response_format="file"), post(response_format="file", n=2)
    assert (one.headers["content-type"], one.headers["content-disposition"]) == (
        "image/png",
        'attachment; filename="image.png"',
    )
    np.testing.assert_array_equal(open_image(one.content), read_pixels(post())[0])
    with zipfile.ZipFile(io.BytesIO(two.content)) as archive:
        np.testing.assert_array_equal(
            [open_image(archive.read(name)) for name in archive.namelist()], read_pixels(post(n=2))
        )


def test_a_lora_is_chosen_from_the_list_and_never_left_on(stack, post):
    plain, ink, oil = (read_pixels(post(lora=lora)) for lora in (None, {"name": "ink"}, {"name": "oil"}))
    assert len({picture.tobytes() for picture in (plain, ink, oil)}) == 3
    np.testing.assert_array_equal(read_pixels(post(lora={"name": "label", "path": "styles/ink"})), ink)
    np.testing.assert_array_equal(read_pixels(post()), plain)
    for lora in ({"name": "other"}, {"name": "ink", "local_path": str(stack.folder / "oil")}, {}):
        error = post(lora=lora).json()["error"]
        assert error["param"] == "lora"
        assert error["message"].endswith("one of: ink, oil.")


async def test_pixels_cross_nats_in_parts_after_the_progress(stack):
    async with publisher(stack.nats) as bare:
        frames = await (await bare.call("vision.flux", QUICK | {"size": "512x512"})).rest()
    assert [frame["type"] for frame in frames] == ["progress"] * 3 + ["part"] * 2 + ["end"]


def test_an_image_larger_than_one_message_arrives_whole(post):
    assert read_pixels(post(model="flux", size="768x512")).shape == (1, 512, 768, 3)


async def test_a_hang_up_frees_the_worker(stack, post, http):
    endless = QUICK | {"num_inference_steps": 200, "size": "256x256", "n": 10}
    logged = len(stack.output)
    request = asyncio.create_task(http.post(f"{stack.url}/v1/images/generations", json=endless))
    async with Client(stack.nats) as client, asyncio.timeout(60):
        while not any(card.load.running for card in await client.discover() if card.name == "sd"):
            assert not request.done()
    request.cancel()
    await asyncio.to_thread(wait_until, lambda: "stage=vision outcome=cancelled" in stack.output[logged:])
    assert post().status_code == 200


def test_running_out_of_memory_fails_that_request_alone(stack, post):
    before = read_pixels(post())
    (worker,) = [child for child in stack.system.children() if "sd" in child.cmdline()]
    worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + 100 * 2**20, resource.RLIM_INFINITY))
    try:
        response = post(size="2048x2048", n=4)
        assert response.status_code == 500
        assert "ran out of memory. Lower `size` or `n`." in response.json()["error"]["message"]
        np.testing.assert_array_equal(read_pixels(post()), before)
    finally:
        worker.rlimit(psutil.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert worker.is_running()


@pytest.mark.parametrize(
    ("field", "value", "says"),
    [
        ("prompt", "", "Describe"),
        ("prompt", "x" * 32_001, "32000"),
        ("n", 11, "10"),
        ("size", "large", "WIDTHxHEIGHT"),
        ("size", "0x0", "WIDTHxHEIGHT"),
        ("size", "7680x4320", "4,194,304 pixels"),
        ("num_inference_steps", 201, "200"),
        ("guidance_scale", 21, "20"),
        ("output_format", "gif", "jpeg, png, webp"),
        ("output_compression", 101, "100"),
        ("generator_device", "cuda", "'cpu'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_a_400_with_its_limit(post, field, value, says):
    response = post(**{field: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert says in response.json()["error"]["message"]


def test_the_command_shows_progress_and_writes_the_files(stack, post, tmp_path):
    def image(*flags):
        settings = ["--model", "sd", "--size", "96x64", "--steps", 3, "--seed", 7, "--nats", stack.nats]
        return fork_omnibus("image", "A red bus", *settings, *flags, cwd=tmp_path)

    assert "3/3" in image("-o", "bus.png", "--lora", "ink").stderr
    np.testing.assert_array_equal(
        Image.open(tmp_path / "bus.png"), read_pixels(post(lora={"name": "ink"}))[0]
    )
    image("-o", "bus.JPG", "-n", 2)
    assert [Image.open(tmp_path / f"bus-{n}.JPG").format for n in (1, 2)] == ["JPEG"] * 2
    assert "jpeg, jpg, png, webp" in image("-o", "bus.gif").stderr


@pytest.mark.slow
def test_every_example_of_the_openapi_document_succeeds(stack):
    replies = send_examples(stack.url, IMAGES.__eq__)
    assert Image.open(io.BytesIO(replies["post", IMAGES, "As webp"].content)).format == "WEBP"


def test_progress_without_a_stream_is_refused(post):
    assert post(progress=True).json()["error"]["param"] == "progress"


@pytest.mark.slow
async def test_the_playground_makes_a_picture_with_progress(stack):
    async with playground(stack.url) as page:
        assert await tabs_of(page) == ["Voices", "Image", "Workers"]
        panel = await panel_of(page, "Image")
        await expect(panel.get_by_label("Model")).to_have_value("sd")
        await panel.get_by_label("Size").fill("96x64")
        await panel.get_by_label("Steps", exact=True).fill("3")
        await panel.get_by_role("button", name="Make the image").click()
        await expect(panel.get_by_role("img")).to_have_js_property("naturalWidth", 96)
        await expect(panel.locator("progress")).to_have_js_property("position", 1)
        await screenshot(page, "picture")
