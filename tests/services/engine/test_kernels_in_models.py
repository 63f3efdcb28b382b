"""Whole models give the same output through the Triton kernels, at a cost that stays within its targets."""

import asyncio
from dataclasses import replace

import pytest
import torch
import transformers

from omnibus import Text
from omnibus_services.engine.kernels.selection import KERNELS
from omnibus_services.engine.loading.device import Placement, choose_placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.llm_engine import Prompt
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.thinker.chat_engine import ThinkerOptions, build_engine
from omnibus_services.tts import frame_loader
from tests.benchmarks import step_cost
from tests.support.checkpoints import tiny_chat
from tests.support.engines import forget_prefixes, run_blank_passes
from tests.support.families import BY_NAME, VOICED_NETWORKS, each_kind
from tests.support.hardware import each_device
from tests.support.speaking import alike, synthesize
from tests.support.triton_kernels import kernels_on, on_launch, with_all_kernels
from tests.support.tts_stages import fresh_stage, load_on_meta, load_stage, short_request, tiny_checkpoint

CPU = Placement(torch.device("cpu"), torch.float32, graphs=False)


async def answers(folder, placement):
    """Run a greedy chat and a sampled one together. The first crosses a page, and fills the window."""
    config, options = (
        transformers.AutoConfig.from_pretrained(folder),
        ThinkerOptions(max_batch=2, max_context=320),
    )
    engine, scheduler = build_engine(config, Weights(folder, placement), options), Scheduler(cache_slots=2)

    def job(prompt, params):
        with engine.open_chat(Prompt(list(prompt)), params) as chat:
            for _ in range(5):
                yield Text(text="", token_ids=[(yield from engine.next_token(chat))])

    async def answer(prompt, params):
        return [frame.token_ids[0] async for frame in scheduler.run(job(prompt, params))]

    sampled = SamplingParams(1.5, 20, 0.9, repetition_penalty=1.3, logit_bias={7: 2}, seed=1)
    return await asyncio.gather(answer(range(62), SamplingParams()), answer(range(100, 105), sampled))


@each_device
@pytest.mark.parametrize("layout", ["qwen2", "qwen3"])
async def test_a_thinker_gives_the_same_tokens(tmp_path, device, layout):
    folder = tiny_chat.checkpoint(tmp_path, layout)
    expected = await answers(folder, CPU)
    with kernels_on(device) as launches:
        assert (
            await answers(folder, with_all_kernels(Placement(torch.device(device), CPU.dtype, True)))
            == expected
        )
    if device == "cpu":
        assert {each.name for each in launches} >= {
            "_attend",
            "_merge",
            "_rotate_and_store",
            "_penalise",
            "_draw",
        }


@pytest.mark.slow
@each_device
async def test_a_speech_model_gives_the_same_audio(monkeypatch, device):
    def place(*arguments, **keywords):
        return with_all_kernels(replace(choose_placement(*arguments, **keywords), graphs=True))

    kind = BY_NAME["CustomVoice"]
    request = short_request(kind, max_new_tokens=2)
    expected = await synthesize(fresh_stage(kind), request)
    monkeypatch.setattr(frame_loader, "choose_placement", place)
    with kernels_on(device) as launches:
        stage = load_stage(tiny_checkpoint(kind), device, max_batch=2, max_context=512)
        assert alike(await synthesize(stage, request), expected)
    assert expected.frames == 2
    if device == "cpu":
        assert {each.name for each in launches} >= {f"_{each.name}" for each in KERNELS} - {
            "_paged_attention"
        }


@each_kind(VOICED_NETWORKS)
def test_no_batch_needs_a_kernel_that_one_short_request_has_not_compiled(kind):
    """This is without graphs, where no capture has run every shape."""
    launches, names = [], with_all_kernels(CPU).kernels
    with on_launch(launches.append):
        adapter = load_on_meta(
            tiny_checkpoint(kind), False, names, max_batch=16, max_context=512, cache_megabytes=100
        )
        run_blank_passes(adapter.engine, [3])
        warm_up = len(launches)
        for lengths in ([400, 17, 2], [16] * 16):
            forget_prefixes(adapter.engine)
            run_blank_passes(adapter.engine, lengths)
    assert {each.variant for each in launches[warm_up:]} <= {each.variant for each in launches[:warm_up]}
    assert any(each.name == "_attend" for each in launches[warm_up:])


def test_a_transformer_compiles_its_kernels_as_it_loads():
    """No warm-up reaches those that encode a reference recording."""
    loading, running = [], []
    with on_launch(loading.append):
        kind, names = BY_NAME["CustomVoice"], with_all_kernels(CPU).kernels
        codec = load_on_meta(tiny_checkpoint(kind), False, names, max_context=512, cache_megabytes=100).codec
    with on_launch(running.append):
        codec.codec_state(torch.zeros(33, codec.frame_width))
    needed = {each.variant for each in running if each.name in ("_add_norm", "_rotate_and_store", "_swiglu")}
    assert len(needed) == 4
    assert needed <= {each.variant for each in loading}


def test_a_step_of_qwen3_tts_at_its_published_size_meets_its_targets():
    figures = step_cost.measure()
    assert 900 < figures["launches_1_row"] <= 1100
    assert 7 < figures["gigabytes_64_rows"] <= 9
    own_keys = (step_cost.LONG_KEYS - step_cost.KEYS) * 28 * 2 * 8 * 128 * 2
    added = figures["gigabytes_64_rows_one_long"] - figures["gigabytes_64_rows"]
    assert added == pytest.approx(own_keys / 1e9, abs=0.002)
    assert 0 < figures["codec_megabytes_per_frame"] <= 60
