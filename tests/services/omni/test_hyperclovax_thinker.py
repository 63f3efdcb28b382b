"""HyperCLOVAX's thinker on random weights: its encoders, its prompt, and what it is allowed to write."""

import io
import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from omnibus import ChatRequest, Codes, OmnibusError, Text
from omnibus_services.omni.hyperclovax.files import Options
from omnibus_services.omni.hyperclovax.routing import OmniOutputParser, OmniTokenRouter
from omnibus_services.omni.hyperclovax.thinker import HyperClovaxThinker
from omnibus_services.runtime.jobs import run_inline_for_result
from tests.parity.recorded_hyperclovax import FILE, INPUTS, thinned
from tests.support.checkpoints.hyperclovax import taught, thinker
from tests.support.checkpoints.layouts import empty_weights
from tests.support.hardware import each_device
from tests.support.processes import ROOT
from tests.support.recordings import saved
from tests.support.speaking import difference, watch

RECORDED = np.load(FILE)
PUBLISHED = ROOT.parent / "shared" / "data"


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def picture(file):
    return {"type": "input_image", "input_image": {"data": file}}


def recording(file):
    return {"type": "input_audio", "input_audio": {"data": file}}


def chat_fields(*parts, role="user", **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": role, "content": content}], "codes": True} | fields


PICTURE, RECORDING = picture(png(INPUTS["pixels"])), recording(taught.tone())


async def answer(stage, request):
    *frames, end = [frame async for frame in await stage.accept(request, None)]
    texts = [frame for frame in frames if isinstance(frame, Text)]
    return [token for frame in texts for token in frame.token_ids or ()], frames, end


def encoded(model, name):
    if name == "seen":
        return run_inline_for_result(
            model.vision_encoder.encode(model.vision_encoder.preprocess(Image.fromarray(INPUTS["pixels"])))
        )
    units, vectors = run_inline_for_result(model.audio_encoder.encode(INPUTS[name]))
    assert (len(units), len(vectors)) == model.audio_encoder.token_counts(INPUTS[name])
    return units, vectors


def off_the_makers(model, name):
    """The share of codes that differ, and the largest difference in the vectors."""
    (codes, vectors), theirs = (
        encoded(model, name),
        RECORDED[f"{name} {'codes' if name == 'seen' else 'units'}"],
    )
    assert len(set(theirs)) > 8
    vectors = thinned(f"{name} vectors", vectors.cpu().numpy())
    return np.mean(codes != theirs), difference(vectors, RECORDED[f"{name} vectors"])


@each_device
def test_codes_and_vectors_are_those_of_the_makers_encoders(load, monkeypatch, device):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = load("thinker", device=device)._thinker
    for name in ("short", "long", "seen"):
        codes, vectors = off_the_makers(model, name)
        assert (codes, vectors < 1e-3) == (0, True), name


@pytest.mark.parametrize(
    ("name", "tensor", "part"),
    [
        ("short", "discrete_audio_model.encoder.blocks.1.attn.fsmn_block.weight", 0),
        ("short", "audio_model.layers.1.self_attn.k_proj.weight", 1),
        ("seen", "discrete_vision_model.encoder.encoder.layers.1.mlp.fc2.weight", 0),
        ("seen", "vision_model.blocks.0.attn.qkv.weight", 1),
    ],
)
def test_with_a_part_broken_they_are_not(load, break_tensor, name, tensor, part):
    break_tensor(f"model.{tensor}")
    assert off_the_makers(load("thinker")._thinker, name)[part] > 0.01


async def test_media_enter_twice_and_the_reply_is_that_of_transformers(load, checkpoint, monkeypatch):
    stage = load("thinker")
    model, request = (
        stage._thinker,
        chat_fields(RECORDING, "What is this?", PICTURE, temperature=0, max_tokens=12),
    )
    vocabulary, prompt = model.vocabulary, taught.prompt_of(model, request)
    (units, _), (codes, _) = (
        run_inline_for_result(model.audio_encoder.encode(np.zeros(16_000, np.float32))),
        encoded(model, "seen"),
    )
    assert sum(token in vocabulary.audio_units for token in prompt.tokens) == len(units) == 25
    start = prompt.tokens.index(vocabulary.image_start)
    ratio, *grid, grid_end, end = prompt.tokens[start + 1 : start + 760]
    assert (vocabulary.ratios[ratio], grid_end, end) == ("9:6", vocabulary.grid_end, vocabulary.image_end)
    rows = np.reshape(grid, (27, 28))
    assert (set(rows[:, -1]), (rows[:, :-1] - vocabulary.image_codes.start).ravel().tolist()) == (
        {vocabulary.row_end},
        codes,
    )
    for kind, item, length in zip(("audio", "image"), prompt.media, (25, 35), strict=True):
        around = prompt.tokens[item.start - 1], prompt.tokens[item.start + length]
        assert (around, len(item.embeddings)) == (
            tuple(vocabulary.token_id(f"{kind}_{n}") for n in ("start", "end")),
            length,
        )

    llama, barred = (
        taught.llama_of(checkpoint("usual")),
        (~vocabulary.no_image_mask).nonzero()[:, 0].tolist(),
    )
    with torch.no_grad():
        (expected,) = llama.generate(
            inputs_embeds=taught.embedded(llama, prompt),
            do_sample=False,
            max_new_tokens=12,
            suppress_tokens=barred,
        ).tolist()
    encodings = watch(monkeypatch, model, "_encode")
    tokens, _, end = await answer(stage, request)
    assert (tokens, end.usage.input_tokens, encodings) == (expected, len(prompt.tokens), [])


async def test_a_prefix_is_reused_up_to_a_medium_that_differs(load):
    stage, other = load("thinker"), picture(png(255 - INPUTS["pixels"]))
    usages = [
        (await answer(stage, chat_fields(each, "Hm?", max_tokens=1)))[2].usage
        for each in (PICTURE, PICTURE, other)
    ]
    assert (usages[1].cached_tokens, usages[2].cached_tokens < 20) == (usages[1].input_tokens - 1, True)


def test_a_callers_text_is_never_a_placeholder_or_a_code(load):
    model = load("thinker")._thinker
    text = (
        "<|AUDIO_PAD|><|DISCRETE_IMAGE_PAD|><|audio0001|><|vision00002|><|im_end|><<|discrete_image_start|>"
    )
    tool = {"type": "function", "function": {"name": text}}
    plain = {
        "tools": [{"type": "function", "function": {"name": "a"}}],
        "instructions": "a",
        "modalities": ["text", "audio"],
    }
    counts = [
        Counter(t for t in taught.prompt_of(model, request).tokens if t in model.vocabulary.control_tokens)
        for request in (
            chat_fields("a", RECORDING, **plain),
            chat_fields(text, RECORDING, **plain | {"tools": [tool], "instructions": text}),
        )
    ]
    assert counts[0] == counts[1]


@pytest.mark.parametrize(("size", "opening"), [(None, -100), ("1024x576", 100)])
async def test_even_random_weights_write_a_well_formed_picture(load, size, opening):
    stage = load("thinker")
    vocabulary = stage._thinker.vocabulary
    bias = {str(vocabulary.token_id("vision_token")): opening}
    tokens, frames, end = await answer(
        stage, chat_fields("A dog.", modalities=["image"], size=size, seed=1, logit_bias=bias)
    )
    (block,) = (frame for frame in frames if isinstance(frame, Codes))
    if opening > 0:
        assert (tokens.pop(1), block.fields) == (vocabulary.token_id("vision_token"), {"ratio": "16:9"})
    assert tokens == [*vocabulary.image_tokens(block.codes, block.fields["ratio"]), vocabulary.image_end]
    assert (len(block.codes), len(set(block.codes)) > 30, end.finish_reason) == (729, True, "stop")
    assert not any(frame.text or frame.tool_calls for frame in frames if isinstance(frame, Text))


async def test_a_picture_that_has_no_room_to_end_is_not_begun(load):
    stage = load("thinker")
    bias = {str(stage._thinker.vocabulary.image_start): 100}
    tokens, frames, end = await answer(
        stage, chat_fields("Two.", modalities=["text", "image"], max_tokens=1000, logit_bias=bias)
    )
    assert (sum(isinstance(frame, Codes) for frame in frames), end.finish_reason) == (1, "length")
    assert len(tokens) < 765


async def test_no_picture_is_begun_unasked_and_a_short_limit_does_not_bar_the_other_outputs(load):
    stage = load("thinker")
    start = stage._thinker.vocabulary.image_start
    tokens, _, _ = await answer(stage, chat_fields("Hi.", max_tokens=3, logit_bias={str(start): 100}))
    assert start not in tokens
    assert (await answer(stage, chat_fields("Hi.", modalities=["text", "image"], max_tokens=3)))[0]


def test_the_speaker_stays_over_a_stray_token_and_a_call_of_an_unknown_tool_is_passed_on(load):
    vocabulary = load("thinker")._thinker.vocabulary
    parser = OmniOutputParser(request := ChatRequest.parse(chat_fields("Hi.", modalities=["audio"])), None)
    router = OmniTokenRouter(vocabulary, request, parser, None)
    frame = parser.feed("<speaker_info>{'gender': 'Male'}</speaker_info><tool_call>nap\n</tool_call>")
    assert frame.tool_calls[0]["function"] == {"name": "nap", "arguments": "{}"}
    frames = [
        each
        for token in (vocabulary.audio_units[5], 0, vocabulary.audio_units[6])
        for each in router.route(token)
    ]
    assert [(each.codes, each.fields) for each in frames] == [
        ([5], {"voice": "mhwj"}),
        ([], {}),
        ([6], {"voice": "mhwj"}),
    ]


async def test_a_bad_request_names_its_field(load):
    stage, image_tool = load("thinker"), {"type": "function", "function": {"name": "t2i_model_generation"}}
    for request, param, says in [
        (chat_fields(picture(b"no picture")), "messages", "not a picture"),
        (chat_fields(picture(png(np.zeros((1, 300, 3), np.uint8)))), "messages", "Crop"),
        (chat_fields(*[PICTURE] * 6), "messages", "4096"),
        (chat_fields(recording(saved(np.zeros(16_000 * 90, np.float32)))), "messages", "4096"),
        (chat_fields(recording(saved(np.zeros(100, np.float32)))), "messages", "shorter"),
        (chat_fields(*[PICTURE] * 4, "~" * 300, modalities=["image"]), "messages", "4096"),
        (chat_fields(PICTURE, role="system"), "messages", "user's"),
        (chat_fields("A dog.", modalities=["image"], max_tokens=100), "max_tokens", "760"),
        (chat_fields("A dog.", modalities=["image"], negative_prompt="cat"), "negative_prompt", ""),
        (chat_fields("A dog.", tools=[image_tool]), "tools", "modalities"),
        (chat_fields("Hello.", modalities=["audio"], codes=False), "modalities", "pipeline"),
    ]:
        with pytest.raises(OmnibusError, match=says or None) as caught:
            await stage.accept(request, None)
        assert (caught.value.status, caught.value.param) == (400, param)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs copies of the published config and index")
def test_at_full_size_every_tensor_of_the_published_index_is_loaded_or_skipped_by_name(
    checkpoint, tmp_path, monkeypatch
):
    config, index = (
        json.loads((PUBLISHED / f"hyperclovax-omni-8b.{n}.json").read_text()) for n in ("config", "index")
    )
    shapes = thinker.shapes(config, thinker.PUBLISHED)
    values = Counter()
    for name, shape in shapes.items():
        values[name.split(".")[1]] += math.prod(shape)
    assert set(shapes) < set(index["weight_map"])
    # With these, whose shapes the index does not tell, it comes to the published size.
    video, rebuilding = 83_011_130, 591_032_006 - values["discrete_vision_model"]
    assert 4 * (values.total() + video + rebuilding) == index["metadata"]["total_size"]

    folder = shutil.copytree(checkpoint("usual"), tmp_path / "copy", ignore=shutil.ignore_patterns("decoder"))
    (folder / "config.json").write_text(json.dumps(config))
    weights = empty_weights(monkeypatch, dict.fromkeys(index["weight_map"], ()) | shapes)
    taken = watch(monkeypatch, weights, "take")
    # It refuses a tensor that is left over.
    model = HyperClovaxThinker(folder, weights, Options(cache_megabytes=80_000))
    assert (model.engine.context, model.engine.vocab_size, len(model.vocabulary.image_codes)) == (
        8192,
        200_704,
        65_536,
    )
    skipped = set(index["weight_map"]) - {name for (name,) in taken}
    assert Counter(name.split(".")[1] for name in skipped) == {
        "video_audio_compressor": 21,
        "discrete_vision_model": 99,
    }
