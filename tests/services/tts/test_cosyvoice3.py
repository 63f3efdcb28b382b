"""What is particular to CosyVoice3. test_frames.py holds what it shares with the others."""

import pytest
import torch

from omnibus_services.runtime.jobs import Listener
from omnibus_services.tts.cosyvoice3.adapter import _drop_long_silence
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import difference, expect_refusal, load_stage, synthesize, watch

HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}
SAMPLE = {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("CosyVoice3, tags", "llm.model.model.layers.0.self_attn.v_proj.weight"),
        ("CosyVoice3, tags", "spk_embed_affine_layer.weight"),
        ("CosyVoice3, tags", "decoder.estimator.transformer_blocks.1.attn.to_k.weight"),
        ("CosyVoice3, tags", "f0_predictor.classifier.weight"),
    ],
)
async def test_with_a_part_broken_its_waveform_is_not_the_recorded_one(broken, case, tensor):
    assert await broken(case, tensor) > 1e-3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "ref_audio"),
        ({"ref_audio": SAMPLE["ref_audio"]}, "ref_text"),
        (SAMPLE | {"x_vector_only_mode": True}, "x_vector_only_mode"),
    ],
)
async def test_a_bad_request_names_its_field(loaded, fields, param):
    assert (await expect_refusal(loaded("CosyVoice3"), HELLO | fields))[0] == param


async def test_a_speech_has_2_to_20_tokens_for_each_of_its_text(tiny, monkeypatch):
    stage, request = (
        load_stage(tiny("CosyVoice3", ends=False)),
        HELLO | SAMPLE | {"input": "Hi.", "max_new_tokens": None},
    )
    endless = await synthesize(stage, request)
    network = stage._adapter.network
    head, eager_to_end = network._head, 99.0 * (torch.arange(500) >= network.first_control_token)
    monkeypatch.setattr(network, "_head", lambda hidden: head(hidden) + eager_to_end)
    brief = await synthesize(stage, request)
    assert [(each.frames, each.end.finish_reason) for each in (endless, brief)] == [
        (60, "length"),
        (6, "stop"),
    ]


async def test_chunks_join_without_a_seam_though_each_pass_of_the_flow_rounds_otherwise(tiny, monkeypatch):
    stage = load_stage(tiny("CosyVoice3", ends=False))
    codec, flow = stage._adapter.codec, stage._adapter.codec._flow
    monkeypatch.setattr(codec, "_flow", lambda *inputs: flow(*inputs) * (1 + inputs[0].shape[1] / 4096))
    monkeypatch.setattr(Listener, "buffered_seconds", 0.3)  # however slow this machine is
    passes = watch(monkeypatch, codec, "_vocoder")
    speech = await synthesize(stage, HELLO | SAMPLE | {"max_new_tokens": 80})
    mels = passes[-1][0]
    whole = codec._vocoder(mels, torch.arange(mels.shape[2])[None])[0, : len(speech.samples)].numpy()
    assert (len(speech.chunks) > 2, difference(speech.samples, whole) < 1e-4) == (True, True)


def test_no_more_than_five_silent_tokens_follow_each_other():
    rows = [[token] for token in (7, 1, 2, 28, 29, 55, 1, 2, 7, 1)]
    kept = [frame for n in range(len(rows)) for frame in _drop_long_silence(rows[: n + 1])]
    assert kept == [[token] for token in (7, 1, 2, 28, 29, 55, 7, 1)]


def test_it_builds_at_the_published_size(at_full_size):
    adapter, billions = at_full_size("CosyVoice3")
    assert (billions, adapter.engine.sample_rate, adapter.capabilities.codec_frame_rate) == (1.0, 24_000, 25)
