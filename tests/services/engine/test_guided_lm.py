"""A guided sequence and its twin step together, in any batch and under any shortage of slots or pages."""

import asyncio
from contextlib import aclosing
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from omnibus import End
from omnibus.errors import OmnibusError, SetupError
from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.codec.streaming import StreamingDecoder
from omnibus_services.engine.layers.backbone import Backbone
from omnibus_services.engine.layers.guided_lm import GuidedLM
from omnibus_services.engine.layers.token_lm import TokenLMConfig
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.model_runner import DecodeRunner, PrefillRunner
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.jobs import Listener
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.tts.frame_engine import build_engine
from omnibus_services.tts.frame_options import FrameOptions
from tests.support.checkpoints.weights import drawn
from tests.support.engines import core_of
from tests.support.speaking import watch

STEPS, TOKEN_BYTES = 6, 256
REQUESTS = [([5, 9, 7, 3], 3.0), ([8, 2, 6], 1.0), ([4, 9, 9, 2, 3], 1.5), ([5, 9, 7, 3], 1.0)]


@cache
def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return drawn(LlamaForCausalLM(LlamaConfig(vocab_size=40, **sizes)))


def unconditional(prompt):
    return [0] * (len(prompt) - 1) + prompt[-1:]


@cache
def expected(index):
    """transformers' own guidance takes a second prompt too."""
    prompt, scale = REQUESTS[index]
    return (
        llama()
        .generate(
            torch.tensor([prompt]),
            negative_prompt_ids=torch.tensor([unconditional(prompt)]),
            guidance_scale=scale,
            max_new_tokens=STEPS,
            eos_token_id=None,
        )[0, len(prompt) :]
        .tolist()
    )


class Server:
    def __init__(self, graphs=False, **options):
        placement = Placement(torch.device("cpu"), torch.float32, graphs)
        weights = Weights(Path("llama"), placement, llama().state_dict())
        backbone, config = Backbone(llama().config, weights), TokenLMConfig(range(40), end_tokens=())
        self.lm = GuidedLM(config, backbone, backbone.embed, weights.take("lm_head.weight"), placement)
        codec = SimpleNamespace(sample_rate=2, frame_samples=1, frame_width=1, lag=0)
        codec.conv_state, codec.decode = ConvState(placement, 4), lambda slots, starts, frames: frames[..., 0]
        settings = FrameOptions(**{"max_batch": 4, "max_context": 256} | options)
        self.engine = build_engine(self.lm, StreamingDecoder(codec), placement, settings)
        self._scheduler = Scheduler(cache_slots=self.engine.num_slots)

    def stream(self, index, limit=STEPS):
        """Each sample is a token."""
        (prompt, scale), listener = REQUESTS[index], Listener()
        row = SamplingParams().as_row()

        def job():
            yield from self.engine.speak(
                self.lm.guided_utterance(prompt, unconditional(prompt), scale, row, limit), listener
            )
            yield End()

        return self._scheduler.run(job(), listener)

    async def tokens(self, index, limit=STEPS):
        *audio, _ = [frame async for frame in self.stream(index, limit)]
        return [int(sample) for frame in audio for sample in frame.samples][:STEPS]

    def is_idle(self):
        core = core_of(self.engine)
        return core._prefix_cache.num_idle == core.size.pages


@pytest.mark.parametrize("graphs", [False, True])
async def test_guided_and_plain_sequences_share_steps_and_each_equals_transformers(monkeypatch, graphs):
    server, steps = Server(graphs), watch(monkeypatch, DecodeRunner, "__call__")
    assert await server.tokens(3) == expected(3) != expected(0)
    assert {len(rows) for _, rows in steps} == {1}
    together = await asyncio.gather(*(server.tokens(index, 40) for index in range(4)))
    assert together == list(map(expected, range(4)))
    has_twin = [{bool(row.twin) for row in rows if row.slot < 4} for _, rows in steps]
    assert {True, False} in has_twin


@pytest.mark.parametrize("options", [{"max_batch": 1}, {"cache_megabytes": 9 * 64 * TOKEN_BYTES / 1e6}])
async def test_pairs_take_turns_when_slots_or_pages_are_short(options):
    server, order = Server(**options), [0, 2, 1, 0, 2]
    async with asyncio.timeout(60):
        tokens = await asyncio.gather(*(server.tokens(index, 70) for index in order))
    assert tokens == list(map(expected, order))
    assert server.is_idle()


def test_a_cache_that_cannot_hold_one_pair_is_refused():
    with pytest.raises(SetupError, match="twice max_context"):
        Server(cache_megabytes=7.5 * 64 * TOKEN_BYTES / 1e6)


async def test_a_hang_up_frees_the_pages_of_both():
    server = Server()
    async with aclosing(server.stream(0, 100)) as frames:
        await anext(frames)
        assert not server.is_idle()
    assert server.is_idle()


async def test_an_overflow_in_a_twin_fails_its_own_request_alone(monkeypatch):
    server, prefill = Server(graphs=True), PrefillRunner.__call__
    pool = core_of(server.engine)._cache.tensor

    def overflow(runner, spans, prompts, options):
        prefill(runner, spans, prompts, options)
        for span in spans:
            if span.slot >= server.engine.num_slots:
                pool[0, span.pages[0], :, :, 0] = torch.nan

    monkeypatch.setattr(PrefillRunner, "__call__", overflow)
    plain, failure = await asyncio.gather(server.tokens(1), server.tokens(0), return_exceptions=True)
    assert isinstance(failure, OmnibusError)
    assert "overflowed" in failure.message
    assert plain == expected(1)
    assert pool[:, :-1].isfinite().all()
