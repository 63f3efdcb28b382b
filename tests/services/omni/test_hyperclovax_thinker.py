"""HyperCLOVAX's thinker on random weights: its prompt, and what it is allowed to generate."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest

from omnibus import ChatRequest, Codes, OmnibusError, Text
from omnibus_services.omni.hyperclovax.files import REPOSITORY, Options
from omnibus_services.omni.hyperclovax.routing import OmniOutputParser, OmniTokenRouter
from omnibus_services.omni.hyperclovax.thinker import HyperClovaxThinker
from tests.parity.recorded_hyperclovax import INPUTS
from tests.support.checkpoints.hyperclovax import taught, thinker
from tests.support.checkpoints.layouts import empty_weights
from tests.support.hyperclovax import (
    AUDIO,
    IMAGE,
    answer,
    audio_part,
    build_checkpoint,
    chat_fields,
    encode_png,
    image_part,
    load_stage,
    model_of,
)
from tests.support.published import published_file
from tests.support.recordings import saved
from tests.support.speaking import watch


@pytest.fixture(scope="module")
def stage():
    return load_stage("thinker")


async def test_a_prefix_is_reused_up_to_media_that_differ():
    stage, other = load_stage("thinker"), image_part(encode_png(255 - INPUTS["pixels"]))
    usages = [
        (await answer(stage, chat_fields(each, "Hm?", max_tokens=1)))[2].usage
        for each in (IMAGE, IMAGE, other)
    ]
    assert usages[1].cached_tokens == usages[1].input_tokens - 1
    assert usages[2].cached_tokens < 20


def test_a_callers_text_is_never_a_placeholder_or_a_code(stage):
    model = model_of(stage)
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
            chat_fields("a", AUDIO, **plain),
            chat_fields(text, AUDIO, **plain | {"tools": [tool], "instructions": text}),
        )
    ]
    assert counts[0] == counts[1]


@pytest.mark.parametrize(("size", "opening"), [(None, -100), ("1024x576", 100)])
async def test_even_random_weights_generate_a_well_formed_image(stage, size, opening):
    vocabulary = model_of(stage).vocabulary
    bias = {str(vocabulary.token_id("vision_token")): opening}
    tokens, frames, end = await answer(
        stage, chat_fields("A dog.", modalities=["image"], size=size, seed=1, logit_bias=bias)
    )
    (block,) = (frame for frame in frames if isinstance(frame, Codes))
    if opening > 0:
        assert (tokens.pop(1), block.fields) == (vocabulary.token_id("vision_token"), {"ratio": "16:9"})
    assert tokens == [*vocabulary.image_tokens(block.codes, block.fields["ratio"]), vocabulary.image_end]
    assert len(block.codes) == 729
    assert len(set(block.codes)) > 30
    assert end.finish_reason == "stop"
    assert not any(frame.text or frame.tool_calls for frame in frames if isinstance(frame, Text))


async def test_an_image_that_would_exceed_max_tokens_is_not_begun(stage):
    bias = {str(model_of(stage).vocabulary.image_start): 100}
    tokens, frames, end = await answer(
        stage, chat_fields("Two.", modalities=["text", "image"], max_tokens=1000, logit_bias=bias)
    )
    assert (sum(isinstance(frame, Codes) for frame in frames), end.finish_reason) == (1, "length")
    assert len(tokens) < 765


async def test_no_image_is_begun_unasked_and_a_short_limit_does_not_bar_the_other_outputs(stage):
    start = model_of(stage).vocabulary.image_start
    tokens, _, _ = await answer(stage, chat_fields("Hi.", max_tokens=3, logit_bias={str(start): 100}))
    assert start not in tokens
    assert (await answer(stage, chat_fields("Hi.", modalities=["text", "image"], max_tokens=3)))[0]


def test_the_speaker_stays_over_a_stray_token_and_a_call_of_an_unknown_tool_is_passed_on(stage):
    vocabulary = model_of(stage).vocabulary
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


async def test_a_bad_request_names_its_field(stage):
    image_tool = {"type": "function", "function": {"name": "t2i_model_generation"}}
    for request, param, says in [
        (chat_fields(image_part(b"no picture")), "messages", "not an image"),
        (chat_fields(image_part(encode_png(np.zeros((1, 300, 3), np.uint8)))), "messages", "Crop"),
        (chat_fields(*[IMAGE] * 6), "messages", "4096"),
        (chat_fields(audio_part(saved(np.zeros(16_000 * 90, np.float32)))), "messages", "4096"),
        (chat_fields(audio_part(saved(np.zeros(100, np.float32)))), "messages", "shorter"),
        (chat_fields(*[IMAGE] * 4, "~" * 300, modalities=["image"]), "messages", "4096"),
        (chat_fields(IMAGE, role="system"), "messages", "user's"),
        (chat_fields("A dog.", modalities=["image"], max_tokens=100), "max_tokens", "760"),
        (chat_fields("A dog.", modalities=["image"], negative_prompt="cat"), "negative_prompt", ""),
        (chat_fields("A dog.", tools=[image_tool]), "tools", "modalities"),
        (chat_fields("Hello.", modalities=["audio"], codes=False), "modalities", "pipeline"),
    ]:
        with pytest.raises(OmnibusError, match=says or None) as caught:
            await stage.accept(request, None)
        assert (caught.value.status, caught.value.param) == (400, param)


def test_at_full_size_every_tensor_of_the_published_index_is_loaded_or_skipped_by_name(tmp_path, monkeypatch):
    config, index = (
        json.loads(published_file(REPOSITORY, name, f"hyperclovax-omni-8b.{copy}.json").read_text())
        for name, copy in (("config.json", "config"), ("model.safetensors.index.json", "index"))
    )
    shapes = thinker.shapes(config, thinker.PUBLISHED)
    values = Counter()
    for name, shape in shapes.items():
        values[name.split(".")[1]] += math.prod(shape)
    assert set(shapes) < set(index["weight_map"])
    # With these, whose shapes the index does not tell, it comes to the published size.
    video, rebuilding = 83_011_130, 591_032_006 - values["discrete_vision_model"]
    assert 4 * (values.total() + video + rebuilding) == index["metadata"]["total_size"]

    folder = shutil.copytree(
        build_checkpoint("usual"),
        tmp_path / "copy",
        ignore=shutil.ignore_patterns("decoder"),
    )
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
