"""Compares the LLM engine with transformers, alone, in batches and with prefix reuse."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers

from omnibus import OmnibusError
from omnibus_services.engine.kvcache.attention import CpuAttention
from omnibus_services.engine.kvcache.layout import Span
from omnibus_services.engine.kvcache.paged_attention import PagedAttention
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.sizing import size_kv_cache
from omnibus_services.engine.layers import backbone
from omnibus_services.engine.runner.llm_engine import LLMEngine, MediaEmbeddings, Prompt
from omnibus_services.engine.runner.model_runner import DecodeRunner, PrefillRunner
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.jobs import Call, Until, run_inline_for_result
from omnibus_services.runtime.workload import Workload, current_workload
from tests.support.checkpoints import tiny_chat
from tests.support.engines import core_of, run_blank_passes
from tests.support.hardware import needs_gpu
from tests.support.pacing import wait_for_event_loop
from tests.support.pretend_cuda import pretend_cuda
from tests.support.speaking import watch
from tests.support.token_generator import EAGER, NEW_TOKENS, Generator, load_parts, random_tokens

PADDED = replace(EAGER, graphs=True)
each_layout = pytest.mark.parametrize("layout", tiny_chat.LAYOUTS)


PROMPTS = [random_tokens(length, length) for length in (1, 30, 34, 250, 5, 300)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(
        lambda layout: tiny_chat.checkpoint(tmp_path_factory.mktemp(layout), layout, max_shard_size="200KB")
    )


load_reference = cache(transformers.AutoModelForCausalLM.from_pretrained)


@cache
def expected_tokens(folder):
    return [run_reference(folder, prompt) for prompt in PROMPTS]


def run_reference(folder, prompt=None, **inputs):
    model = load_reference(folder)
    if prompt:
        inputs["input_ids"] = torch.tensor([prompt])
    return model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None)[
        0, -NEW_TOKENS:
    ].tolist()


@each_layout
def test_embeddings_give_the_hidden_states_of_transformers_unless_a_part_is_broken(
    checkpoint, layout, monkeypatch
):
    embeddings = torch.randn(1, 100, 64, generator=torch.Generator().manual_seed(1))
    with torch.inference_mode():
        expected = transformers.AutoModel.from_pretrained(checkpoint(layout))(
            inputs_embeds=embeddings
        ).last_hidden_state

    @torch.inference_mode()
    def error():
        decoder, _ = load_parts(checkpoint(layout))
        kv_cache = KVCache(EAGER, decoder.config, size_kv_cache(EAGER, 2, 128, 256))
        chunks = [
            decoder(embeddings[:, a:b], CpuAttention(kv_cache, [Span(0, [1], a, b)], is_prefill=True))
            for a, b in ((0, 60), (60, 99), (99, 100))
        ]
        return (torch.cat(chunks, 1) - expected).abs().max()

    assert error() < 1e-4
    real = backbone._frequencies
    monkeypatch.setattr(backbone, "_frequencies", lambda *given: (real(*given)[0] * 1.01, 1.0))
    assert error() > 1e-2


@each_layout
@pytest.mark.parametrize("placement", [EAGER, PADDED], ids=["eager", "padded"])
async def test_greedy_tokens_are_those_of_transformers_alone_and_in_a_batch(checkpoint, layout, placement):
    expected = expected_tokens(checkpoint(layout))
    assert len({token for row in expected for token in row}) > 15
    assert await Generator(checkpoint(layout), placement)(PROMPTS[3]) == expected[3]
    generate = Generator(checkpoint(layout), placement)
    shapes = generate.watch_passes()
    lengths = [20, 3, 11, 20, 7, 20]  # Rows then leave the batch, and padding takes their place.
    generated = await asyncio.gather(
        *(generate(prompt, new=new) for prompt, new in zip(PROMPTS, lengths, strict=True))
    )
    assert generated == [row[:new] for row, new in zip(expected, lengths, strict=True)]
    assert max(rows for rows, _ in shapes) > 2


async def test_pretend_graphs_give_the_tokens_of_transformers(checkpoint):
    expected = expected_tokens(checkpoint("qwen2"))
    with pretend_cuda() as machine:
        generate = Generator(checkpoint("qwen2"), replace(PADDED, device=torch.device("cuda", 0)))
        assert await asyncio.gather(*map(generate, PROMPTS)) == expected
    assert machine.replays > NEW_TOKENS


async def test_padded_steps_read_buffers_whose_addresses_never_change(checkpoint, monkeypatch):
    seen, real = set(), PagedAttention.__init__

    def note(self, cache, slots, positions, length=None):
        if positions.shape[1] == 1:  # This is decode, and not prefill.
            seen.add((length, slots.data_ptr(), positions.data_ptr(), cache.page_table.data_ptr()))
        real(self, cache, slots, positions, length)

    monkeypatch.setattr(PagedAttention, "__init__", note)
    generate = Generator(checkpoint("llama"), PADDED)
    await generate(PROMPTS[1])
    await asyncio.gather(*map(generate, PROMPTS))
    assert [length for length, *_ in seen] == [None]


@each_layout
def test_a_step_reads_nothing_back_from_its_device(checkpoint, layout):
    """On the meta device, any look at a value raises."""
    meta = replace(PADDED, device=torch.device("meta"))
    engine = LLMEngine(*load_parts(checkpoint(layout), meta), meta, size_kv_cache(meta, 4, 512, 2048))
    chosen = run_blank_passes(engine, [5, 300, 7])
    assert chosen.shape == (3, 2)
    assert chosen.is_meta


async def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(checkpoint):
    generate = Generator(checkpoint("llama"), replace(EAGER, packed=True))
    settings = [{"temperature": 0.8, "seed": seed} for seed in range(6)]
    settings[1] |= {"top_k": 5, "presence_penalty": 1.0}
    settings[2] |= {"top_p": 0.5, "logit_bias": {7: 3.0}}
    alone = [await generate(PROMPTS[1], **each) for each in settings]
    assert len(set(map(tuple, alone))) == 6
    assert await asyncio.gather(*(generate(PROMPTS[1], **each) for each in settings)) == alone


@pytest.mark.parametrize("placement", [EAGER, PADDED], ids=["eager", "padded"])
async def test_an_overflow_fails_its_request_and_leaves_nothing_in_its_pages(checkpoint, placement):
    generate = Generator(checkpoint("llama"), placement, slots=1)
    expected = await generate(PROMPTS[1])
    core_of(generate.engine)._cache.tensor[0, 0, :, :, 20] = torch.nan
    with pytest.raises(OmnibusError, match="overflowed"):
        await generate(PROMPTS[1])
    assert await generate(PROMPTS[1]) == expected


async def test_a_mask_holds_for_its_own_request_alone(checkpoint):
    generate = Generator(checkpoint("llama"), slots=2)
    free = await generate(PROMPTS[1])
    masked, beside = await asyncio.gather(
        generate(PROMPTS[1], torch.arange(416) < 3, temperature=2), generate(PROMPTS[1])
    )
    assert set(masked) <= {0, 1, 2}
    assert [beside, *await asyncio.gather(generate(PROMPTS[1]), generate(PROMPTS[1]))] == [free] * 3


async def test_a_long_prompt_is_prefilled_in_chunks_between_the_decode_steps_of_others(checkpoint):
    generate = Generator(checkpoint("llama"))
    shapes = generate.watch_passes()
    running = asyncio.create_task(generate(PROMPTS[0], new=100))
    while len(shapes) < 3:
        await asyncio.sleep(0.001)
    await generate(random_tokens(400))
    await running
    chunks = [at for at, (_, length) in enumerate(shapes) if length > 1]
    assert [shapes[at][1] for at in chunks] == [128, 128, 128, 15]
    assert chunks[-1] - chunks[0] > 3


async def test_more_requests_than_slots_wait_and_come_out_right(checkpoint):
    generate = Generator(checkpoint("qwen2"), slots=2)
    assert await asyncio.gather(*map(generate, PROMPTS)) == expected_tokens(checkpoint("qwen2"))


async def test_a_prefix_is_reused_from_an_earlier_turn_and_from_another_chat(checkpoint):
    generate, first = Generator(checkpoint("qwen2")), random_tokens(100)
    second = [*first, *await generate(first), *random_tokens(9, seed=1)]
    other = first[:30] + random_tokens(20, seed=2)
    for prompt in (other, second):
        assert await generate(prompt) == run_reference(checkpoint("qwen2"), prompt)
    assert generate.reused == [0, 30, 100 + NEW_TOKENS - 1]


async def test_media_are_part_of_a_prefixs_cache_key(checkpoint):
    generate, text = Generator(checkpoint("llama")), random_tokens(200)
    table = transformers.AutoModel.from_pretrained(checkpoint("llama")).embed_tokens.weight.detach()
    for seed in (1, 2, 1):
        sound = torch.randn(70, 64, generator=torch.Generator().manual_seed(seed))
        embeddings = torch.cat([table[text[:100]], sound, table[text[170:]]])
        generated = await generate(Prompt(text, [MediaEmbeddings(100, sound, digest=bytes([seed]))]))
        assert generated == run_reference(checkpoint("llama"), inputs_embeds=embeddings[None])
    assert generate.reused == [0, 100, 199]


@pytest.mark.parametrize("placement", [EAGER, PADDED], ids=["eager", "padded"])
async def test_chats_that_outgrow_the_cache_are_preempted_and_give_the_same_tokens(
    checkpoint, monkeypatch, placement
):
    prompts = [random_tokens(40 + n, seed=n) for n in range(4)]
    settings = [{"new": 220, "temperature": 1.0, "seed": n, "frequency_penalty": 0.5} for n in range(4)]
    roomy, tight = Generator(checkpoint("llama")), Generator(checkpoint("llama"), placement, 9, tokens=576)

    def run(generate):
        return asyncio.gather(
            *(generate(prompt, **each) for prompt, each in zip(prompts, settings, strict=True))
        )

    expected, steps = await run(roomy), watch(monkeypatch, DecodeRunner, "__call__")
    assert await run(tight) == expected
    assert len(tight.reused) > len(roomy.reused) == 4
    assert max(len(rows) for _, rows in steps) == 3  # The cache holds only one whole context.


@pytest.mark.parametrize("placement", [EAGER, PADDED], ids=["eager", "padded"])
async def test_a_caller_who_fills_the_cache_gives_way_to_another(checkpoint, placement):
    generate, finished = Generator(checkpoint("llama"), placement, 9, tokens=576), []
    shapes = generate.watch_passes()

    async def chat(caller, prompt, new):
        current_workload.set(Workload(caller))
        tokens = await generate(prompt, new=new)
        finished.append(caller)
        return tokens[:NEW_TOKENS]

    crowd = [asyncio.create_task(chat("many", random_tokens(40, seed), 100)) for seed in range(6)]
    while len(shapes) < 5:
        await asyncio.sleep(0.001)
    assert await chat("one", PROMPTS[1], 2) == expected_tokens(checkpoint("llama"))[1][:2]
    expected = [run_reference(checkpoint("llama"), random_tokens(40, seed)) for seed in range(6)]
    assert await asyncio.gather(*crowd) == expected
    assert finished[0] == "one"


def test_pages_that_a_running_chat_shares_count_once_for_admission(checkpoint):
    engine, system = Generator(checkpoint("llama"), PADDED, tokens=11 * 64).engine, random_tokens(320)
    with ExitStack() as stack:
        first, second, third = (
            stack.enter_context(engine.open_chat(Prompt([*system, n, n]), SamplingParams())) for n in range(3)
        )
        run_inline_for_result(engine.next_token(first))  # It takes eight pages, of which five are shared.
        assert isinstance(next(engine.next_token(second)), Call)
        assert isinstance(next(engine.next_token(third)), Until)


async def test_the_prompts_of_several_requests_share_a_pass(checkpoint, monkeypatch):
    generate, prompts = Generator(checkpoint("qwen2"), PADDED), [PROMPTS[n] for n in (1, 2, 4)]
    passes = watch(monkeypatch, PrefillRunner, "__call__")
    with generate.scheduler._changed:  # The device thread sees all three at once.
        tasks = [asyncio.create_task(generate(prompt)) for prompt in prompts]
        await asyncio.sleep(0)
    assert await asyncio.gather(*tasks) == [expected_tokens(checkpoint("qwen2"))[n] for n in (1, 2, 4)]
    assert [len(spans) for _, spans, *_ in passes] == [3]


@pytest.mark.parametrize(("placement", "lead"), [(EAGER, 0), (PADDED, 1)], ids=["eager", "padded"])
def test_a_device_starts_the_next_step_before_the_last_is_read(checkpoint, monkeypatch, placement, lead):
    engine, steps = (
        Generator(checkpoint("llama"), placement).engine,
        watch(monkeypatch, DecodeRunner, "__call__"),
    )
    with engine.open_chat(Prompt(PROMPTS[1]), SamplingParams()) as chat:
        started = [run_inline_for_result(engine.next_token(chat)) and len(steps) for _ in range(4)]
    assert started == [1, 2 + lead, 3 + lead, 4 + lead]  # The first token waits for no other step.


@pytest.mark.parametrize("placement", [EAGER, PADDED], ids=["eager", "padded"])
async def test_a_shared_pass_that_runs_out_of_memory_fails_no_request_that_fits_alone(checkpoint, placement):
    settings = {"temperature": 1.0, "seed": 1, "frequency_penalty": 2.0}
    expected = [await Generator(checkpoint("llama"))(prompt, **settings) for prompt in PROMPTS[1:4]]
    generate, failures = Generator(checkpoint("llama"), placement), []
    model, loop = generate.engine._model, asyncio.get_running_loop()
    step = model.step

    def fail_after_sampling(attention, **inputs):
        output = step(attention, **inputs)
        wait_for_event_loop(loop)
        if len(attention.slots) > 1:
            failures.append(len(attention.slots))
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return output

    model.step = fail_after_sampling
    assert await asyncio.gather(*(generate(prompt, **settings) for prompt in PROMPTS[1:4])) == expected
    assert failures


@needs_gpu
@each_layout
async def test_graphs_give_the_tokens_of_transformers(checkpoint, layout):
    generate = Generator(checkpoint(layout), replace(PADDED, device=torch.device("cuda", 0)))
    assert await asyncio.gather(*map(generate, PROMPTS)) == expected_tokens(checkpoint(layout))
