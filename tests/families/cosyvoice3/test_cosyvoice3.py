"""These tests cover what is particular to CosyVoice3."""

import asyncio

import numpy as np
import pytest
import torch

from omnibus_services.engine.codec.token2wav import Token2Wav
from omnibus_services.runtime.jobs import Listener, run_inline_for_result
from omnibus_services.tts.cosyvoice3 import codec as cosyvoice3
from omnibus_services.tts.cosyvoice3.adapter import _drop_long_silence
from omnibus_services.tts.cosyvoice3.codec import CosyVoiceDecoding, VocoderChunk
from tests.benchmarks.token2wav import WorkCounter, random_reference
from tests.support.families import BY_NAME
from tests.support.reference_audio import make_reference_audio
from tests.support.speaking import alike, difference, expect_refusal, synthesize, watch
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
    head, eager_to_end = network.head, 99.0 * (torch.arange(500) >= network.first_control_token)
    monkeypatch.setattr(network, "head", lambda hidden: head(hidden) + eager_to_end)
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


def generate_mels(codec, frames, chunk_frames):
    """Run the flow after a reference of 32 tokens, with a chunk every `chunk_frames`."""
    decoding = codec.begin(random_reference(1.28))
    for settled in [*range(18, len(frames), chunk_frames), len(frames)]:
        while len(decoding.mels) < 2 * settled:
            run_inline_for_result(decoding.extend_mels(frames, settled))
    return decoding.mels


def test_a_long_segment_does_not_depend_on_its_chunks_and_stays_near_whole_prefix_attention(monkeypatch):
    codec = adapter_of(fresh_stage(KIND)).codec
    frames = np.random.default_rng(0).integers(300, size=(280, 1)).astype(np.float32)
    streamed, at_once = generate_mels(codec, frames, 75), generate_mels(codec, frames, 999)
    assert (streamed - at_once).abs().max() < 1e-4
    monkeypatch.setattr(cosyvoice3, "SPAN_BLOCKS", 99)
    whole, first_span = generate_mels(codec, frames, 999), 2 * (125 - 7)
    assert (streamed - whole)[:first_span].abs().max() < 1e-4
    error = (streamed - whole)[first_span:].norm() / whole[first_span:].norm()
    assert 0 < error < 0.2


@pytest.mark.slow
def test_at_the_published_size_work_grows_linearly_and_no_call_grows_with_the_segment():
    count = WorkCounter()
    short, medium, long = count(5), count(10), count(20)
    assert sum(long) <= 4.6 * sum(short)
    assert max(long) == max(medium) < sum(short) / 30


def test_the_flow_runs_outside_the_decode_step_and_takes_one_solver_step_a_call(monkeypatch):
    codec = adapter_of(fresh_stage(KIND)).codec
    decoder, solver_steps = Token2Wav(codec), watch(monkeypatch, codec.flow, "step")
    stream = decoder.open(0, random_reference(1), Listener(), 1)
    stream.add(np.ones((28, 1), np.float32).tolist())
    decoder.decode_due([stream])
    assert stream.ready
    job, result = stream.take(), None
    for done in range(11):  # The last call is the vocoder's.
        call = job.send(result)
        assert len(solver_steps) == done
        [result] = call.operation.run([call.argument])
    with pytest.raises(StopIteration) as end:
        job.send(result)
    assert len(end.value.value) == 22 * codec.frame_samples


@pytest.mark.parametrize(("buffered", "sizes"), [(0.5, [22, 25, 25, 25, 8]), (0, [22, 25, 50, 8])])
async def test_chunks_grow_once_playback_has_stalled(monkeypatch, buffered, sizes):
    monkeypatch.setattr(Listener, "buffered_seconds", buffered)
    sample = SAMPLE | {"ref_audio": make_reference_audio(24_000, 1)}
    speech = await synthesize(fresh_stage(KIND, ends=False), HELLO | sample | {"max_new_tokens": 105})
    assert [len(chunk) // 960 for chunk in speech.chunks] == sizes


async def test_streams_at_different_solver_steps_share_a_call_and_survive_a_full_device(monkeypatch):
    stage = fresh_stage(KIND, ends=False)
    codec, shared = adapter_of(stage).codec, []
    frames = np.arange(12, dtype=np.float32)[:, None]
    jobs = [codec.begin(random_reference(0.4)).extend_mels(frames, settled) for settled in (12, 9)]
    ahead, behind = (next(job).argument for job in jobs)
    run = codec.flow_steps.call(None, 40).operation.run
    [ahead] = run([ahead])
    for together, alone in zip(run([ahead, behind]), run([ahead]) + run([behind]), strict=True):
        assert (together.mels - alone.mels).abs().max() < 1e-4

    requests = [HELLO | SAMPLE | {"seed": seed} for seed in range(3)]
    expected = [await synthesize(stage, request) for request in requests]
    flow_step = codec.flow.step

    def step_one_row(mels, *inputs):
        if len(mels) > 1:
            shared.append(mels)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return flow_step(mels, *inputs)

    monkeypatch.setattr(codec.flow, "step", step_one_row)
    speeches = await asyncio.gather(*(synthesize(stage, request) for request in requests))
    assert shared
    assert all(map(alike, speeches, expected))


def test_no_more_than_five_silent_tokens_follow_each_other():
    rows = [[token] for token in (7, 1, 2, 28, 29, 55, 1, 2, 7, 1)]
    kept = [frame for n in range(len(rows)) for frame in _drop_long_silence(rows[: n + 1])]
    assert kept == [[token] for token in (7, 1, 2, 28, 29, 55, 7, 1)]
