"""These tests cover what is particular to CosyVoice3."""

import pytest
import torch

from omnibus_services.runtime.jobs import Listener
from omnibus_services.tts.cosyvoice3.adapter import _drop_long_silence
from omnibus_services.tts.cosyvoice3.codec import CosyVoiceDecoding, VocoderChunk
from tests.support.families import BY_NAME
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import difference, expect_refusal, synthesize, watch
from tests.support.tts_internals import adapter_of
from tests.support.tts_stages import (
    fresh_stage,
)

KIND = BY_NAME["CosyVoice3"]
HELLO = {"input": "Good day.", "seed": 1, "max_new_tokens": 8}
SAMPLE = {"ref_audio": make_reference_audio(24_000), "ref_text": "Ah."}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "ref_audio"),
        ({"ref_audio": SAMPLE["ref_audio"]}, "ref_text"),
        (SAMPLE | {"x_vector_only_mode": True}, "x_vector_only_mode"),
    ],
)
async def test_a_bad_request_names_its_field(fields, param):
    assert (await expect_refusal(fresh_stage(KIND), HELLO | fields))[0] == param


async def test_each_text_token_gives_2_to_20_speech_tokens(monkeypatch):
    stage, request = (
        fresh_stage(KIND, ends=False),
        HELLO | SAMPLE | {"input": "Hi.", "max_new_tokens": None},
    )
    endless = await synthesize(stage, request)
    network = adapter_of(stage).network
    head, eager_to_end = network._head, 99.0 * (torch.arange(500) >= network.first_control_token)
    monkeypatch.setattr(network, "_head", lambda hidden: head(hidden) + eager_to_end)
    brief = await synthesize(stage, request)
    assert [(each.frames, each.end.finish_reason) for each in (endless, brief)] == [
        (60, "length"),
        (6, "stop"),
    ]


async def test_chunks_join_without_a_seam_though_each_pass_of_the_flow_rounds_differently(monkeypatch):
    stage = fresh_stage(KIND, ends=False)
    codec = adapter_of(stage).codec
    step, decodings = codec.flow.step, watch(monkeypatch, CosyVoiceDecoding, "decode")
    monkeypatch.setattr(codec.flow, "step", lambda mels, *more: step(mels, *more) * (1 + mels.shape[1] / 1e5))
    monkeypatch.setattr(Listener, "buffered_seconds", 0.3)  # The chunk sizes then ignore the machine's speed.
    speech = await synthesize(stage, HELLO | SAMPLE | {"max_new_tokens": 80})
    [(whole, _)] = codec.decode([VocoderChunk(decodings[0][0].mels, 0, slice(0, 160), 0)])
    assert len(speech.chunks) > 2
    assert difference(speech.samples, whole) < 1e-4


def test_no_more_than_five_silent_tokens_follow_each_other():
    rows = [[token] for token in (7, 1, 2, 28, 29, 55, 1, 2, 7, 1)]
    kept = [frame for n in range(len(rows)) for frame in _drop_long_silence(rows[: n + 1])]
    assert kept == [[token] for token in (7, 1, 2, 28, 29, 55, 7, 1)]
