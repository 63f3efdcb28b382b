"""Compares HyperCLOVAX with recordings of OmniServe, and its LLM with transformers."""

import numpy as np
import pytest
import torch
from PIL import Image

from omnibus.protocol.requests.decoders import ImageDecoderRequest
from omnibus_services.runtime.jobs import run_inline_for_result
from tests.parity.recorded import STRIDE
from tests.parity.recorded_hyperclovax import FILE, INPUTS, thinned
from tests.support.broken_tensors import reverse_tensor
from tests.support.checkpoints.hyperclovax import taught
from tests.support.hardware import each_device
from tests.support.hyperclovax import (
    AUDIO,
    CODES,
    IMAGE,
    UNITS,
    VOICES,
    answer,
    build_checkpoint,
    chat_fields,
    load_stage,
    model_of,
)
from tests.support.speaking import difference, synthesize, watch

RECORDED = np.load(FILE)
each_checkpoint = pytest.mark.parametrize("name", ["usual", "other"])


async def measure_speech_error(stage, name, voice):
    speech = await synthesize(stage, VOICES[voice], codes=UNITS)
    assert len(speech.samples) == 960 * len(UNITS)
    assert len(speech.chunks) == 6
    return difference(speech.samples[::STRIDE], RECORDED[f"{name} {voice}"])


@each_checkpoint
@each_device
async def test_audio_chunks_join_into_omniserves_single_pass(name, device):
    stage = load_stage("audio-decoder", name, device)
    for voice in VOICES:
        assert RECORDED[f"{name} {voice}"].std() > 0.02
        assert np.abs(RECORDED[f"{name} {voice}"]).max() < 1
        assert await measure_speech_error(stage, name, voice) < 1e-4


@pytest.mark.parametrize(
    "tensor", ["resblocks.4.activations.3.upsample.filter", "spk_emb.layer3.Res2Conv1dReluBn.convs.2.weight"]
)
async def test_the_audio_differs_with_a_broken_tensor(monkeypatch, tensor):
    reverse_tensor(monkeypatch, tensor)
    assert await measure_speech_error(load_stage("audio-decoder"), "usual", "cloned") > 1e-3


async def test_the_audio_differs_with_too_little_context():
    stage = load_stage("audio-decoder")
    model_of(stage).fixed.layers[2].right_context = 0
    assert await measure_speech_error(stage, "usual", "fixed") > 1e-3


def measure_image_error(stage, name, guidance):
    request = ImageDecoderRequest(codes=CODES, num_inference_steps=7, guidance_scale=guidance, seed=3)
    pixels = run_inline_for_result(model_of(stage).decode(request, 80, 48))
    return difference(pixels.astype(int), RECORDED[f"{name} picture {guidance}"].astype(int))


@each_checkpoint
@each_device
def test_an_image_has_the_pixels_of_omniserve(name, device):
    stage = load_stage("image-decoder", name, device)
    for guidance in (0, 0.75):
        assert RECORDED[f"{name} picture {guidance}"].std() > 20
        assert measure_image_error(stage, name, guidance) <= 1  # A value may round to the next level.


@pytest.mark.parametrize("tensor", ["single_blocks.0.norm.key_norm.scale", "vector_in.in_layer.weight"])
def test_the_image_differs_with_a_broken_tensor(monkeypatch, tensor):
    reverse_tensor(monkeypatch, tensor)
    assert measure_image_error(load_stage("image-decoder"), "usual", 0.75) > 2


def encode(model, name):
    """Return the codes and the embeddings of the recorded input: the image ("seen"), or else audio."""
    if name == "seen":
        encoder = model.vision_encoder
        return run_inline_for_result(encoder.encode(encoder.preprocess(Image.fromarray(INPUTS["pixels"]))))
    units, vectors = run_inline_for_result(model.audio_encoder.encode(INPUTS[name]))
    assert (len(units), len(vectors)) == model.audio_encoder.token_counts(INPUTS[name])
    return units, vectors


def measure_encoder_errors(stage, name):
    """Return the share of codes that differ, and the largest difference in the embeddings."""
    codes, vectors = encode(model_of(stage), name)
    expected = RECORDED[f"{name} {'codes' if name == 'seen' else 'units'}"]
    assert len(set(expected)) > 8
    vectors = thinned(f"{name} vectors", vectors.cpu().numpy())
    return {"codes": np.mean(codes != expected), "vectors": difference(vectors, RECORDED[f"{name} vectors"])}


@each_device
def test_the_encoders_give_the_codes_and_embeddings_of_omniserve(device):
    stage = load_stage("thinker", device=device)
    for name in ("short", "long", "seen"):
        errors = measure_encoder_errors(stage, name)
        assert errors["codes"] == 0, name
        assert errors["vectors"] < 1e-3, name


@pytest.mark.parametrize(
    ("name", "tensor", "output"),
    [
        ("short", "discrete_audio_model.encoder.blocks.1.attn.fsmn_block.weight", "codes"),
        ("short", "audio_model.layers.1.self_attn.k_proj.weight", "vectors"),
        ("seen", "discrete_vision_model.encoder.encoder.layers.1.mlp.fc2.weight", "codes"),
        ("seen", "vision_model.blocks.0.attn.qkv.weight", "vectors"),
    ],
)
def test_an_encoder_differs_with_a_broken_tensor(monkeypatch, name, tensor, output):
    reverse_tensor(monkeypatch, f"model.{tensor}")
    assert measure_encoder_errors(load_stage("thinker"), name)[output] > 0.01


async def test_media_enter_as_codes_and_embeddings_and_the_reply_equals_transformers(monkeypatch):
    stage = load_stage("thinker")
    model, request = model_of(stage), chat_fields(AUDIO, "What is this?", IMAGE, temperature=0, max_tokens=12)
    vocabulary, prompt = model.vocabulary, taught.prompt_of(model, request)
    units, _ = run_inline_for_result(model.audio_encoder.encode(np.zeros(16_000, np.float32)))
    assert sum(token in vocabulary.audio_units for token in prompt.tokens) == len(units) == 25

    start = prompt.tokens.index(vocabulary.image_start)
    ratio, *grid, grid_end, end = prompt.tokens[start + 1 : start + 760]
    assert (vocabulary.ratios[ratio], grid_end, end) == ("9:6", vocabulary.grid_end, vocabulary.image_end)
    rows = np.reshape(grid, (27, 28))
    assert set(rows[:, -1]) == {vocabulary.row_end}
    assert (rows[:, :-1] - vocabulary.image_codes.start).ravel().tolist() == encode(model, "seen")[0]
    for kind, item, length in zip(("audio", "image"), prompt.media, (25, 35), strict=True):
        assert prompt.tokens[item.start - 1] == vocabulary.token_id(f"{kind}_start")
        assert prompt.tokens[item.start + length] == vocabulary.token_id(f"{kind}_end")
        assert len(item.embeddings) == length

    llama = taught.llama_of(build_checkpoint("usual"))
    banned = (~vocabulary.no_image_mask).nonzero()[:, 0].tolist()
    with torch.no_grad():
        (expected,) = llama.generate(
            inputs_embeds=taught.embedded(llama, prompt),
            do_sample=False,
            max_new_tokens=12,
            suppress_tokens=banned,
        ).tolist()
    encodings = watch(monkeypatch, model, "_encode")
    tokens, _, end = await answer(stage, request)
    assert tokens == expected
    assert end.usage.input_tokens == len(prompt.tokens)
    assert encodings == []  # The media were cached when the prompt was first built.
