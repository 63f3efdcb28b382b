"""The 8-bit CPU back end stays near float32, and gives a sequence the same bits whatever runs beside it."""

import asyncio
import itertools
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

from omnibus.errors import OmnibusError
from omnibus_services.engine.cpu.quantized_linear import QuantizedLinear
from omnibus_services.engine.kvcache.attention import CpuAttention
from omnibus_services.engine.kvcache.layout import CrossMemory, Span
from omnibus_services.engine.kvcache.pool import KVCache, allocate_kv
from omnibus_services.engine.kvcache.sizing import size_kv_cache
from omnibus_services.engine.layers.attention import DepthCache
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.runner.llm_engine import MediaEmbeddings, Prompt
from omnibus_services.engine.transformer import Transformer, TransformerConfig, rotary_frequencies
from tests.support.checkpoints import tiny_chat
from tests.support.token_generator import EAGER, Generator, load_parts, random_tokens

QUANTIZED = replace(EAGER, quantized=True)
WIDTH = 64
CONFIG = TransformerConfig(2, 4, 2, 16, 1e-5, rotary_frequencies(100, 16))
each_layout = pytest.mark.parametrize("layout", tiny_chat.LAYOUTS)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda layout: tiny_chat.checkpoint(tmp_path_factory.mktemp(layout), layout))


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def quantize(weight):
    return QuantizedLinear(Weights(Path("layer"), QUANTIZED, {"weight": weight}), "weight")


def in_chunks(transformer, embeddings, cuts, page=0, **inputs):
    """A chunk of one token is a decode step."""
    kv_cache = KVCache(EAGER, transformer.config, size_kv_cache(EAGER, 3, embeddings.shape[1], 1 << 20))
    chunks = [
        transformer(
            embeddings[:, a:b], CpuAttention(kv_cache, [Span(page, [page], a, b)], b - a > 1), **inputs
        )
        for a, b in itertools.pairwise([0, *cuts, embeddings.shape[1]])
    ]
    return torch.cat(chunks, 1)


@pytest.mark.parametrize("width", [576, 80, 7])
def test_a_linear_layer_stays_near_float32_and_a_row_is_the_same_in_any_batch(width):
    weight, rows = normal(600, width), normal(40, width, seed=2)
    rows[3], rows[4], weight[5] = 0, rows[4] * 1e6, 0
    layer, expected = quantize(weight), rows @ weight.T
    together = layer(rows)
    assert ((together - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()
    assert torch.equal(torch.cat([layer(row[None]) for row in rows]), together)


def test_an_outlier_leaves_the_other_inputs_their_precision():
    weight, rows = normal(64, 576), normal(8, 576, seed=1)
    rows[:, 9] = 100
    weight[:, 9] = 0
    assert relative_error(quantize(weight)(rows), rows @ weight.T) < 0.07  # Unrotated, it is 0.2.


def test_the_largest_products_do_not_saturate():
    """The rotation turns these into equal weights, and into activations that are all at their peak."""
    weight, rows = torch.zeros(32, 128), torch.zeros(2, 128)
    weight[:, ::64], rows[:, ::64] = 1, 1
    assert relative_error(quantize(weight)(rows), rows @ weight.T) < 0.01


@each_layout
@torch.inference_mode()
def test_hidden_states_stay_near_those_of_transformers(checkpoint, layout):
    embeddings = normal(1, 100, WIDTH)
    reference = transformers.AutoModel.from_pretrained(checkpoint(layout))
    decoder, _ = load_parts(checkpoint(layout), QUANTIZED)
    assert decoder._quantized
    actual = in_chunks(decoder, embeddings, [60, 98, 99])
    assert relative_error(actual, reference(inputs_embeds=embeddings).last_hidden_state) < 0.05
    stretched = reference(inputs_embeds=embeddings, position_ids=2 * torch.arange(100)[None])
    assert relative_error(actual, stretched.last_hidden_state) > 0.1


@each_layout
def test_a_position_has_the_same_bits_in_any_chunk_and_in_a_decode_step(checkpoint, layout):
    decoder, embeddings = load_parts(checkpoint(layout), QUANTIZED)[0], normal(1, 500, WIDTH)
    whole = in_chunks(decoder, embeddings, [])
    for cuts in ([1, 3, 130, 131, 499], range(128, 500, 128), range(1, 500)):
        assert torch.equal(in_chunks(decoder, embeddings, cuts, page=2), whole)


@each_layout
async def test_no_batch_prefix_or_preemption_changes_a_requests_tokens(checkpoint, layout):
    start = random_tokens(30)
    prompts = [start[: 6 * n] + random_tokens(1 + 29 * n, seed=n) for n in range(6)]
    settings = [{"new": 200 - 30 * (n % 3), "temperature": 1.0, "seed": n} for n in range(6)]
    alone = [
        await Generator(checkpoint(layout), QUANTIZED)(prompt, **each)
        for prompt, each in zip(prompts, settings, strict=True)
    ]
    tight = Generator(checkpoint(layout), QUANTIZED, tokens=640)
    together = await asyncio.gather(*(tight(p, **each) for p, each in zip(prompts, settings, strict=True)))
    assert together == alone
    assert len(tight.reused) > len(prompts)
    assert any(tight.reused)


async def test_a_nan_fails_its_own_request_alone(checkpoint):
    generate, prompt, sound = Generator(checkpoint("llama"), QUANTIZED), random_tokens(30), normal(4, WIDTH)
    expected = await generate(prompt)
    sound[2, 40] = torch.nan
    broken, beside = await asyncio.gather(
        generate(Prompt(prompt, [MediaEmbeddings(5, sound, b"")])), generate(prompt), return_exceptions=True
    )
    assert isinstance(broken, OmnibusError)
    assert "overflowed" in str(broken)
    assert beside == expected
    assert await asyncio.gather(*(generate(prompt) for _ in range(6))) == [expected] * 6


def both_back_ends(config, extra=(), without=()):
    shapes = {f"self_attn.{part}_proj.weight": (32, WIDTH) for part in "kv"}
    shapes |= {f"self_attn.{part}_proj.weight": (WIDTH, WIDTH) for part in "qo"}
    shapes |= {"mlp.gate_proj.weight": (96, WIDTH), "mlp.up_proj.weight": (96, WIDTH)}
    shapes |= {"mlp.down_proj.weight": (WIDTH, 96), **dict(extra)}
    shapes |= {f"{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
    named = {f"m.layers.{n}.{name}": shapes[name] for n in range(2) for name in shapes if name not in without}
    named |= {"m.norm.weight": (WIDTH,)} if config.final_norm else {}
    tensors = {
        name: normal(*shape, seed=seed) / (8 if len(shape) == 2 else 3) + (len(shape) == 1)
        for seed, (name, shape) in enumerate(named.items())
    }
    for placement in (EAGER, QUANTIZED):
        weights = Weights(Path("transformer"), placement, tensors)
        transformer = Transformer(config, weights, "m", cached=True)
        weights.check_all_taken()
        assert bool(transformer._quantized) == placement.quantized
        yield transformer


GATE = ["mlp.gate_proj.weight"]
BIASED = ["input_layernorm", "post_attention_layernorm", "self_attn.o_proj", "mlp.down_proj"]
VARIANTS = {
    "interleaved": (replace(CONFIG, interleaved=True, rotary_scale=1.3), {}, []),
    "no RoPE or final norm": (replace(CONFIG, frequencies=None, final_norm=False), {}, []),
    **{name: (replace(CONFIG, activation=name), {}, GATE) for name in ("silu", "gelu", "gelu_new", "relu2")},
    "biases": (CONFIG, {f"{name}.bias": (WIDTH,) for name in BIASED}, []),
    "layer scales": (CONFIG, {f"{name}_layer_scale.scale": (WIDTH,) for name in ("self_attn", "mlp")}, []),
    "wide QK norms": (CONFIG, {"self_attn.q_norm.weight": (WIDTH,), "self_attn.k_norm.weight": (32,)}, []),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_kind_of_layer_stays_near_its_float32_form(variant):
    expected, actual = (
        in_chunks(each, normal(1, 40, WIDTH), [38]) for each in both_back_ends(*VARIANTS[variant])
    )
    assert relative_error(actual, expected) < 0.04


def test_a_depth_transformer_stays_near_float32():
    def run(transformer):
        depth_cache = DepthCache(hidden := normal(3, 5, WIDTH), 5)
        return torch.cat(
            [transformer(part, depth_cache.advance(part.shape[1])) for part in hidden.split([2, 1, 1, 1], 1)],
            1,
        )

    expected, actual = map(run, both_back_ends(CONFIG))
    assert relative_error(actual, expected) < 0.04


@pytest.mark.parametrize("shortest", [1, 2, 4])
def test_cross_attention_reads_each_slots_own_memory(shortest):
    cross = {f"encoder_attn.{part}_proj.weight": (WIDTH, WIDTH) for part in "qo"}
    plain, quantized = both_back_ends(CONFIG, cross | {"encoder_attn_layer_norm.weight": (WIDTH,)})
    kv = allocate_kv(EAGER, CONFIG, 4, 50).copy_(normal(2, 4, 2, 2, 50, 16))
    lengths, hidden = torch.tensor([50, 0, shortest, 9]), normal(3, 4, WIDTH)

    def run(transformer, rows):
        kv_cache, memory = (
            KVCache(EAGER, CONFIG, size_kv_cache(EAGER, 5, 4, 1 << 20)),
            CrossMemory(kv, lengths, []),
        )
        places = [[(3, [0]), (0, [4]), (2, [1])][row] for row in rows]
        prompts = CpuAttention(kv_cache, [Span(*place, 0, 3) for place in places], is_prefill=True)
        transformer(hidden[rows, :3].flatten(0, 1)[None], prompts, memory=memory)
        step = CpuAttention(kv_cache, [Span(*place, 3, 4) for place in places], is_prefill=False)
        return transformer(hidden[rows, 3:], step, memory=memory), memory.queries[1]

    expected, actual = run(plain, [0, 1, 2]), run(quantized, [0, 1, 2])
    assert max(map(relative_error, actual, expected)) < 0.04
    assert torch.equal(torch.cat([run(quantized, [row])[0] for row in range(3)]), actual[0])
