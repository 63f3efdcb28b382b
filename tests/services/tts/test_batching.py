"""Requests that share decode steps, padded batches and slots do not affect each other."""

import asyncio

import torch

from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.runner.model_runner import DecodeRunner, PrefillRunner
from tests.support.engines import core_of
from tests.support.families import NETWORKS, REPRESENTATIVES, VOICED_NETWORKS, each_head_and_codec, each_kind
from tests.support.hardware import each_device
from tests.support.speaking import alike, difference, synthesize, watch
from tests.support.texts import EIGHT
from tests.support.traits import Codec
from tests.support.tts_internals import (
    adapter_of,
    captured_graphs_of,
    clear_caches,
    graph_runners_of,
    hold_until_all_arrive,
    runners_of,
)
from tests.support.tts_stages import fresh_stage, load_stage, short_request, tiny_checkpoint, voiced_request


def make_requests(kind, count):
    """Return requests that alternate between two voices, each with its own text, seed and length."""
    return [
        voiced_request(kind, n % 2, input=EIGHT[n], seed=n, max_new_tokens=kind.batch_frames[n])
        for n in range(count)
    ]


async def synthesize_alone(stage, requests):
    """Speak one request after another. A single chunk for each is the cheapest way through the codec."""
    return [await synthesize(stage, request, initial_codec_chunk_frames=99) for request in requests]


async def synthesize_together(monkeypatch, stage, requests):
    """Return the speeches, and the size of each decode batch. Only the voices' prefixes start cached."""
    clear_caches(adapter_of(stage))
    for request in requests[:2]:
        await synthesize(stage, request, input="Hi.", max_new_tokens=1)
    steps = watch(monkeypatch, DecodeRunner, "__call__")
    hold_until_all_arrive(monkeypatch, stage, len(requests))
    speeches = await asyncio.gather(*(synthesize(stage, request) for request in requests))
    return speeches, [len(slots) for _, slots, *_ in steps]


async def assert_batching_changes_nothing(monkeypatch, kind, dtype):
    stage, requests = fresh_stage(kind, ends=False, dtype=dtype), make_requests(kind, 8)
    alone = await synthesize_alone(stage, requests)
    codec_calls = watch(monkeypatch, adapter_of(stage).codec, "decode")
    flow_calls = watch(monkeypatch, PaddedBatch, "_run_rows")
    together, batch_sizes = await synthesize_together(monkeypatch, stage, requests)
    for expected, batched in zip(alone, together, strict=True):
        assert difference(batched.samples, expected.samples) < 1e-4
    assert max(batch_sizes) >= 5
    if kind.codec is Codec.SENTENCE:
        codec_calls = [arguments for _, *arguments in flow_calls]
    assert max(len(rows) for rows, *_ in codec_calls) >= 2


@each_head_and_codec(NETWORKS)
async def test_eight_requests_in_one_batch_each_equal_their_run_alone(monkeypatch, kind):
    await assert_batching_changes_nothing(monkeypatch, kind, "auto")


@each_kind(REPRESENTATIVES[:2])
async def test_batching_changes_nothing_with_unpacked_linear_layers_either(monkeypatch, kind):
    """With `auto` a CPU quantizes or packs the linear layers, and with `float32` it does not."""
    await assert_batching_changes_nothing(monkeypatch, kind, "float32")


@each_head_and_codec(NETWORKS)
@each_device
async def test_batches_padded_to_a_graphs_size_equal_eager_runs(monkeypatch, kind, device):
    """A CPU runs the padded buffers directly. Only a GPU captures graphs and replays them."""
    requests = make_requests(kind, 3)  # This is the smallest batch that needs a padding row.
    eager = await synthesize_alone(fresh_stage(kind, ends=False), requests)
    stage = load_stage(tiny_checkpoint(kind, ends=False), device, graphs=True, max_batch=8, max_context=512)
    replays = watch(monkeypatch, torch.cuda.CUDAGraph, "replay")
    padded, batch_sizes = await synthesize_together(monkeypatch, stage, requests)
    for expected, batched in zip(eager, padded, strict=True):
        assert difference(batched.samples, expected.samples) < 1e-3
    assert 3 * kind.step_rows in batch_sizes

    prefill, decode, codec = runners_of(adapter_of(stage))
    for runner in (prefill, decode, codec) if kind.codec_uses_graphs else (prefill, decode):
        assert graph_runners_of(runner)
        if device == "cuda":
            captured = [captured_graphs_of(each) for each in graph_runners_of(runner).values()]
            assert all(captured)
            assert any(graph in graphs for (graph,) in replays for graphs in captured)


@each_head_and_codec(VOICED_NETWORKS)
async def test_an_overflow_fails_only_its_own_request_and_leaves_its_pages_clean(monkeypatch, kind):
    """The step after the overflow has started before the host sees it, on a history of NaNs."""
    stage = load_stage(tiny_checkpoint(kind, ends=False), graphs=True, max_batch=2, max_context=512)
    short = short_request(kind)
    expected, cache = await synthesize(stage, short), core_of(adapter_of(stage).engine)._cache
    prefill, position = PrefillRunner.__call__, expected.end.usage.input_tokens + 6

    def prefill_and_overflow(runner, spans, prompts, options):
        prefill(runner, spans, prompts, options)
        for span in spans:
            if span.stop > position:  # Only the long prompt reaches this position.
                page, offset = divmod(position, cache.page_size)
                cache.tensor[0, span.pages[page], :, :, offset] = torch.nan

    monkeypatch.setattr(PrefillRunner, "__call__", prefill_and_overflow)
    failure, neighbour = await asyncio.gather(
        synthesize(stage, short, input=EIGHT[0]), synthesize(stage, short), return_exceptions=True
    )
    assert "overflowed" in failure.message
    assert alike(neighbour, expected)
    assert cache.tensor[:, : cache.padding_page].isfinite().all()

    hold_until_all_arrive(monkeypatch, stage, 2)  # This makes the next two requests take both slots.
    for speech in await asyncio.gather(synthesize(stage, short), synthesize(stage, short)):
        assert alike(speech, expected)


@each_kind(REPRESENTATIVES)
async def test_a_hang_up_frees_its_slot_and_leaves_it_clean(kind):
    stage = load_stage(tiny_checkpoint(kind, ends=False), max_batch=1)
    request = voiced_request(kind, max_new_tokens=12)
    before = await synthesize(stage, request, initial_codec_chunk_frames=99)
    # A whole sentence is generated before its first chunk, so it need only be longer than that chunk.
    length = round(2.2 * kind.frame_rate) if kind.codec is Codec.SENTENCE else 400
    frames = await stage.accept(voiced_request(kind, 1, max_new_tokens=length), None)
    await anext(frames)
    await frames.aclose()
    assert alike(await synthesize(stage, request, initial_codec_chunk_frames=99), before)
