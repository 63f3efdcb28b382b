"""Each Triton kernel matches its reference, in the interpreter and on a GPU, and compiles without spills."""

import logging
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from itertools import product

import pytest
import torch

from omnibus_services.engine.kernels.add_norm import ADD_NORM
from omnibus_services.engine.kernels.draw import DRAW
from omnibus_services.engine.kernels.kernel import RandomTensors
from omnibus_services.engine.kernels.paged_attention import PAGED_ATTENTION
from omnibus_services.engine.kernels.pages import Pages, example_pages
from omnibus_services.engine.kernels.rotate_and_store import ROTATE_AND_STORE, HeadNorms, Rotation
from omnibus_services.engine.kernels.selection import KERNELS, select_kernels
from omnibus_services.engine.kernels.snake import SNAKE
from omnibus_services.engine.kernels.swiglu import SWIGLU
from omnibus_services.engine.kvcache.pool import allocate_pool
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.transformer import rotary_frequencies
from tests.support.costs import count_cost, launch_bytes
from tests.support.hardware import each_device, needs_gpu
from tests.support.triton_kernels import (
    addresses_in,
    compile_for,
    interpreted,
    kernels_on,
    on_launch,
    require_triton,
    spilled_bytes,
    with_all_kernels,
)

CPU = Placement(torch.device("cpu"), torch.float32, graphs=True)
HALF, BFLOAT = torch.float16, torch.bfloat16
# These are the published numbers of heads and KV heads, and the size of a head.
HEADS = {
    "Qwen3-TTS": (16, 8, 128),
    "Qwen3-8B, Higgs v3, Fish Speech, MOSS and Voxtral": (32, 8, 128),
    "Higgs v2": (24, 8, 128),
    "VoxCPM2": (16, 2, 128),
    "Qwen2 0.5B": (14, 2, 64),
    "SmolLM2": (9, 3, 64),
    "MOSS local": (32, 32, 80),
    "Whisper large": (20, 20, 64),
}
DECODE = [[300], [-1], [0]]
# The first row crosses a page, and the second ends its prompt.
PREFILL = [range(59, 75), [*range(5), *[-1] * 11]]

each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
each_shape = pytest.mark.parametrize("shape", HEADS.values(), ids=HEADS)


@pytest.fixture
def random(device):
    with kernels_on(device):
        yield RandomTensors(torch.device(device), torch.float32)


def in_triton(kernel):
    return kernel.choose(with_all_kernels(CPU))


def attention_cases(random, shape, passes=(DECODE, PREFILL)):
    heads, kv_heads, head_dim = shape
    for positions in passes:
        # As in a layer, the queries are a view of the projection.
        queries = random(len(positions), len(positions[0]), heads + 2 * kv_heads, head_dim)[:, :, :heads]
        yield queries, example_pages(random, kv_heads, head_dim, positions), None


def rotation_case(random, shape, norm="each head", **rotary):
    heads, kv_heads, head_dim = shape
    pages = example_pages(random, kv_heads, head_dim, [[63, 64], [200, -1]])
    norms = {
        "each head": HeadNorms(random(head_dim), random(head_dim), 1e-6),
        "all heads": HeadNorms(random(heads, head_dim), random(kv_heads, head_dim), 1e-6),
    }.get(norm)
    rotation = Rotation(pages.positions, rotary_frequencies(1e6, head_dim).to(random.device), **rotary)
    return random(2, 2, heads + 2 * kv_heads, head_dim), heads, norms, rotation, pages


def draw_case(random, vocab_size, settings):
    """The parameters and the random numbers are columns of wider rows, as in a step."""
    params = torch.tensor([[*row, 0, 0, 1] for row in settings], dtype=torch.float32, device=random.device)
    return 6 * random(len(params), vocab_size), params, random(len(params), 3).float().sigmoid()[:, 1]


@each_device
@each_kernel
@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
def test_a_kernel_passes_the_check_at_start(device, kernel, dtype, caplog):
    with kernels_on(device):
        placement = select_kernels(Placement(torch.device(device), dtype, graphs=False), [kernel])
    assert (placement.kernels, caplog.text) == ({kernel.name}, "")


@each_device
@each_shape
def test_attention_matches_on_the_published_heads(random, shape):
    for arguments in attention_cases(random, shape, ([[260]], [[*range(55, 70), -1]])):
        PAGED_ATTENTION.compare(arguments, random.dtype)


@each_device
@pytest.mark.parametrize("window", [1, 10, 64, 290])
def test_attention_matches_with_a_window(random, window):
    for queries, pages, _ in attention_cases(random, (4, 2, 16)):
        PAGED_ATTENTION.compare((queries, pages, window), random.dtype)


@each_device
@pytest.mark.parametrize(("page_size", "tokens"), [(16, 1), (16, 2), (1500, 1), (1500, 37)])
def test_attention_matches_with_one_page_for_each_sequence(random, page_size, tokens):
    """These are a depth transformer's cache and Whisper's encoder memory."""
    slots = torch.tensor([2, 0], device=random.device)
    positions = torch.arange(page_size - tokens, page_size, device=random.device).expand(2, -1)
    pages = Pages(random(3, 2, 2, page_size, 64), None, slots, positions)
    PAGED_ATTENTION.compare((random(2, tokens, 2, 64), pages, None), random.dtype)


@each_device
def test_attention_matches_when_a_split_has_several_blocks_of_keys(random):
    pages = example_pages(random, 1, 16, [[4200], [129]])
    PAGED_ATTENTION.compare((random(2, 1, 20, 16), pages, None), random.dtype)


def test_the_reference_of_attention_copies_one_long_row_at_a_time():
    random = RandomTensors(torch.device("meta"), BFLOAT)
    pages = example_pages(random, 1, 2, [[20_000]] * 3)
    with torch.inference_mode(), count_cost() as cost:
        PAGED_ATTENTION.reference(random(3, 1, 1, 2), pages)
    assert cost.launches["scaled_dot_product_attention"] == 3


@each_device
@pytest.mark.parametrize("positions", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_a_nan_reaches_its_own_row_and_no_other(random, positions):
    pages, queries = example_pages(random, 1, 16, positions), random(len(positions), len(positions[0]), 2, 16)
    for row, row_pages in enumerate(pages.by_row().tolist()):
        for index, page in enumerate(row_pages):
            pages.kv[page, :, :, max(max(positions[row]) + 1 - 64 * index, 0) :] = torch.nan
    pages.kv[pages.by_row()[0, 0], 0, :, 5] = torch.nan
    for attend in (PAGED_ATTENTION.reference, in_triton(PAGED_ATTENTION)):
        attended = attend(queries, pages)
        assert attended[0].isnan().all()
        assert attended[1:].isfinite().all()


@pytest.mark.parametrize(("window", "keys"), [(None, 301 + 1), (100, 100 + 1)])
def test_attention_loads_only_the_keys_that_it_needs_and_each_once(window, keys):
    random = RandomTensors(CPU.device, CPU.dtype)
    pages = example_pages(random, 2, 16, DECODE)
    with interpreted() as launches:
        in_triton(PAGED_ATTENTION)(random(3, 1, 8, 16), pages, window)
    assert sum(len(addresses_in(pages.kv, [load])) for load in launches[0].loads) == keys * 2 * 2 * 16


@each_device
def test_a_page_beyond_32_bits_of_offset_is_written_and_read(random):
    kv = allocate_pool(Placement(random.device, HALF, False), 2**20 + 2, 2, 1, 64, 16)
    table, slots = torch.tensor([[2**20]], dtype=torch.int32, device=kv.device), kv.new_zeros(1).long()
    pages, heads = Pages(kv, table, slots, slots[None]), random(1, 1, 3, 16).half()
    in_triton(ROTATE_AND_STORE)(heads, 1, None, None, pages)
    assert torch.equal(kv[2**20, :, 0, 0], heads[0, 0, 1:])
    assert torch.equal(in_triton(PAGED_ATTENTION)(heads[:, :, :1], pages), heads[:, :, 2])


@each_device
@each_shape
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
def test_rotation_matches_on_the_published_heads(random, shape, interleaved):
    ROTATE_AND_STORE.compare(rotation_case(random, shape, interleaved=interleaved), random.dtype)


@each_device
@pytest.mark.parametrize("norm", [None, "each head", "all heads"])
def test_rotation_matches_with_any_of_its_steps_left_out(random, norm):
    heads, num_heads, norms, rotation, pages = rotation_case(
        random, (6, 3, 16), norm, scale=1.3, dtype=BFLOAT
    )
    for steps in product([rotation, None], [pages, None]):
        ROTATE_AND_STORE.compare((heads, num_heads, norms, *steps), random.dtype)


@each_device
@pytest.mark.parametrize("width", [24, 576, 2560, 4096])
def test_add_and_norm_matches(random, width):
    for residual, bias in product([random(3, 2, width), None], [random(width), None]):
        ADD_NORM.compare((random(3, 2, width) + 1, residual, random(width), bias, 1e-2), random.dtype)


@each_device
@pytest.mark.parametrize("width", [48, 4864, 12288])
def test_swiglu_matches_even_where_its_exponential_overflows(random, width):
    SWIGLU.compare((50 * random(3, 1, 2 * width),), random.dtype)


@each_device
def test_snake_matches_on_a_transposed_signal(random):
    SNAKE.compare((20 * random(2, 96, 70).transpose(1, 2), random(96), random(96)), random.dtype)


@each_device
@pytest.mark.parametrize("vocab_size", [2, 65, 1026, 2048, 6761])
def test_a_draw_gives_the_token_of_the_reference(random, vocab_size):
    settings = [(0, 0, 1, 0), (1e-5, 3, 0.5, 0), (1, 0, 0, 0), (1, 0, 1, 1), (2, 10**6, 1, 0), (2, -1, 1, 0)]
    settings += product([2], [0, 1, 2, 50], [0.3, 0.9, 1], [0, 0.1])
    DRAW.compare(draw_case(random, vocab_size, settings), random.dtype)


@each_device
@pytest.mark.parametrize("vocab_size", [151_936, 200_704])
def test_a_draw_from_a_large_vocabulary_gives_the_token_of_the_reference(random, vocab_size):
    DRAW.compare(draw_case(random, vocab_size, [(0, 0, 1, 0), (1, 0, 1, 0), (2, 20, 0.8, 0)]), random.dtype)


@each_device
def test_a_draw_treats_ties_as_the_reference_does(random):
    """Logits in bfloat16 often tie."""
    logits, *rest = draw_case(random, 300, list(product([0, 4, 9], [0, 3, 20], [0.55, 0.85, 1], [0])))
    DRAW.compare(((logits / 4).round().clamp(max=3) * 4, *rest), random.dtype)


@each_device
def test_a_draw_never_gives_a_banned_token_or_leaves_the_vocabulary(random):
    logits, params, uniform = draw_case(random, 5000, [(1, 0, 1, 0), (1, 50, 0.9, 0), (0, 0, 1, 0)])
    logits[:, :10] = logits[:, 30:] = -torch.inf
    for extreme in (0, 1):
        tokens = in_triton(DRAW)(logits, params, uniform.fill_(extreme))
        assert ((tokens >= 10) & (tokens < 30)).all()
    for broken in (torch.nan, torch.inf, -torch.inf):
        tokens = in_triton(DRAW)(logits.fill_(broken), params, uniform)
        assert ((tokens >= 0) & (tokens < 5000)).all()


@pytest.mark.parametrize("dtype", [torch.float32, HALF, BFLOAT], ids=str)
def test_the_draws_checked_at_start_do_not_depend_on_rounding(dtype):
    for logits, params, uniform in DRAW.examples(RandomTensors(CPU.device, dtype)):
        for factor in (1 - 2e-5, 1 + 2e-5):
            nudged = torch.where((params > 0) & (params < 1), params * factor, params)
            assert torch.equal(
                DRAW.reference(logits, nudged, uniform * factor), DRAW.reference(logits, params, uniform)
            )


def test_the_counter_of_bytes_agrees_with_the_interpreter():
    random = RandomTensors(CPU.device, BFLOAT)
    pages = example_pages(random, 2, 128, [[200], [63]])
    heads, _, norms, rotation, _ = rotation_case(random, (4, 2, 128))
    heads, rotation = heads[:, :1].contiguous(), replace(rotation, positions=pages.positions)
    with interpreted() as launches:
        in_triton(ROTATE_AND_STORE)(heads, 4, norms, rotation, pages)
        in_triton(PAGED_ATTENTION)(heads[:, :, :4], pages)
        in_triton(PAGED_ATTENTION)(
            heads[:, :, :4], pages._replace(table=None, positions=torch.arange(16)[None, 9:10].expand(2, 1))
        )
        for kernel in (ADD_NORM, DRAW, SNAKE, SWIGLU):
            in_triton(kernel)(*next(kernel.examples(random)))
    for launch in launches:
        tensors = [value for value in launch.named.values() if isinstance(value, torch.Tensor)]
        moved = sum(
            len(addresses_in(tensor, accesses)) * tensor.itemsize
            for tensor, accesses in product(tensors, (launch.loads, launch.stores))
        )
        assert launch_bytes(launch, keys=[201, 64]) == pytest.approx(moved, rel=0.01), launch.name


def published_launches():
    """Return the launches of the check at start, and those of the published shapes."""
    launches, random = [], RandomTensors(CPU.device, BFLOAT)
    with on_launch(launches.append):
        for kernel, dtype in product(KERNELS, (BFLOAT, torch.float32)):
            for arguments in kernel.examples(RandomTensors(CPU.device, dtype)):
                in_triton(kernel)(*arguments)
        for name, shape in HEADS.items():
            typed = RandomTensors(CPU.device, HALF) if "Whisper" in name else random
            for arguments in attention_cases(typed, shape):
                in_triton(PAGED_ATTENTION)(*arguments)
            in_triton(ROTATE_AND_STORE)(*rotation_case(typed, shape, interleaved="MOSS" in name))
        in_triton(ADD_NORM)(random(1, 4096), random(1, 4096), random(4096), None, 1e-6)
        for vocab_size in (2, 200_704):
            in_triton(DRAW)(*draw_case(RandomTensors(CPU.device, torch.float32), vocab_size, [(1, 0, 1, 0)]))
    return {launch.variant: launch for launch in launches}.values()


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_every_kernel_compiles_without_spills(capability):
    for launch in published_launches():
        compiled = compile_for(capability, launch)
        assert spilled_bytes(compiled) == 0, launch.variant
        assert compiled.metadata.shared <= 99 * 1024, launch.variant  # A block on sm_89 has no more.


def test_a_kernel_that_differs_is_replaced_by_its_reference(monkeypatch, caplog):
    require_triton()
    module = import_module("omnibus_services.engine.kernels.swiglu_triton")
    monkeypatch.setattr(module, "swiglu", lambda both, right=module.swiglu: right(both) * 1.01)
    with interpreted():
        placement = select_kernels(CPU, [SWIGLU, SNAKE])
    assert SWIGLU.choose(placement) is SWIGLU.reference
    assert SNAKE.choose(placement) is not SNAKE.reference
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "swiglu" in caplog.text
    assert "not close" in caplog.text


def test_a_kernel_that_writes_to_the_wrong_page_is_replaced_by_its_reference(monkeypatch):
    require_triton()
    module = import_module("omnibus_services.engine.kernels.rotate_and_store_triton")

    def wrong(*arguments, right=module.rotate_and_store):
        *others, pages = arguments
        right(*others, pages and pages._replace(slots=pages.slots.flip(0)))

    monkeypatch.setattr(module, "rotate_and_store", wrong)
    with interpreted():
        assert not select_kernels(CPU, [ROTATE_AND_STORE]).kernels


def test_passes_run_without_graphs_only_if_attention_cannot_compile(caplog):
    def fail(launch):
        raise RuntimeError("Failed to find C compiler.")

    with on_launch(fail):
        placement = select_kernels(CPU)
    assert (placement.kernels, placement.graphs) == (frozenset(), False)
    assert caplog.text.count("Failed to find C compiler.") == len(KERNELS)
    with interpreted():
        assert select_kernels(CPU, [PAGED_ATTENTION]).graphs


def test_the_engine_imports_triton_only_for_a_kernel_that_it_uses():
    script = """
import sys
from omnibus_services.engine import convolutions, sampling, transformer
from omnibus_services.engine.kernels.selection import KERNELS, select_kernels, torch
from omnibus_services.engine.loading.device import Placement
cpu = Placement(torch.device("cpu"), torch.float32, graphs=False)
assert all(kernel.choose(cpu) is kernel.reference for kernel in KERNELS) and "triton" not in sys.modules
sys.modules["triton"] = None
assert not select_kernels(cpu).kernels
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@needs_gpu
@each_kernel
def test_a_kernel_can_be_captured_and_replayed(kernel):
    random = RandomTensors(torch.device("cuda"), BFLOAT)
    captured, eager = (next(kernel.examples(RandomTensors(random.device, BFLOAT))) for _ in range(2))
    expected, graph = in_triton(kernel)(*eager), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = in_triton(kernel)(*captured)
    graph.replay()
    torch.testing.assert_close((result, captured[0]), (expected, eager[0]), rtol=0, atol=0)
