"""The engine on several ranks. Rank 0 is the test's own process, and the followers are real ones."""

import asyncio
import os
import random
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import transformers

from omnibus import OmnibusError, Text
from omnibus.errors import SetupError
from omnibus_services.engine.layers.backbone import convert_config
from omnibus_services.engine.loading.device import Placement, choose_placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.parallel import leader
from omnibus_services.engine.parallel.group import Group
from omnibus_services.engine.parallel.shards import ShardedWeights, heads_per_rank
from omnibus_services.engine.runner import llm_engine
from omnibus_services.engine.runner.llm_engine import MediaEmbeddings, Prompt
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.jobs import YIELD_SLOT
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.spec import ModelSpec, Rank
from omnibus_services.thinker.chat_engine import build_engine
from omnibus_services.thinker.options import ThinkerOptions
from tests.support.checkpoints import tiny_chat
from tests.support.checkpoints.weights import drawn
from tests.support.engines import core_of
from tests.support.pretend_nccl import pretend_nccl
from tests.support.processes import ROOT, wait_until

EAGER = Placement(torch.device("cpu"), torch.float32, graphs=False)
TOKENS = random.Random(0).choices(range(400), k=400)


@pytest.fixture
def exits(monkeypatch):
    """This has an item for each time that rank 0 would have ended its process."""
    monkeypatch.setattr(leader, "exit_for_restart", lambda: calls.append(True))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return (calls := [])


@contextmanager
def on_two_ranks(placement, follower_share=1.0):
    spec = ModelSpec("model", "", str(placement.device), "float32", followers=(Rank(None, follower_share),))
    placement = leader.start_followers(spec, placement)
    try:
        yield placement
    finally:
        placement.group.stop()
        dist.destroy_process_group()


class Chats:
    def __init__(self, folder, placement, **options):
        config = transformers.AutoConfig.from_pretrained(folder)
        self.engine = build_engine(config, Weights(folder, placement), ThinkerOptions(max_batch=9, **options))
        self.scheduler = Scheduler(cache_slots=9)
        self.reused = []  # This has the cached tokens of each start, and of each resumption.

    async def __call__(self, tokens, media=(), new=8, **sampling):
        prompt, params, output = Prompt(tokens, media), SamplingParams(**sampling), []

        def job():
            while len(output) < new:
                with self.engine.open_chat(prompt, params, output) as chat:
                    while len(output) < new and (len(chat.tokens) == 1 or self.engine.make_room(chat)):
                        output.append((yield from self.engine.next_token(chat)))
                    self.reused.append(chat.sequence.num_cached_tokens)
                yield YIELD_SLOT
            yield Text(text="", token_ids=output)

        return [token async for frame in self.scheduler.run(job()) for token in frame.token_ids]


def checkpoint_with_biases(folder):
    """Every product has a bias, and neither the vocabulary nor the MLP's width is even."""
    sizes = {"hidden_size": 64, "intermediate_size": 99, "num_hidden_layers": 2, "vocab_size": 401}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, attention_bias=True, mlp_bias=True
    )
    drawn(transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    return folder


async def converse(chats, device="cpu"):
    """The second chat continues the first's pages, and the third copies a part of one."""
    sound = torch.randn(40, 64, generator=torch.Generator().manual_seed(1)).to(device)
    first = await chats(TOKENS[:100])
    replies = [first, await chats([*TOKENS[:100], *first, 7]), await chats(TOKENS[:20] + TOKENS[200:220])]
    assert chats.reused == [0, 107, 20]
    return replies + await asyncio.gather(
        chats(TOKENS[50:250], [MediaEmbeddings(100, sound, b"sound")]),
        chats(TOKENS[1:9], temperature=1.0, seed=1, repetition_penalty=1.2, logit_bias={400: 5.0}),
    )


@pytest.mark.slow
async def test_the_group_survives_an_overflow_but_not_a_pass_that_fails(tmp_path, exits, monkeypatch, caplog):
    folder = checkpoint_with_biases(tmp_path)
    prompts = [TOKENS[n : n + 60] for n in range(300, 309)]  # Each fills one of the nine pages.
    monkeypatch.setattr(llm_engine, "RESERVED_TOKENS", 1)

    async def run(chats):
        replies = await converse(chats)
        with pytest.raises(OmnibusError, match="overflowed"):
            await chats(TOKENS[9:], [MediaEmbeddings(0, torch.full((5, 64), torch.nan), b"broken")])
        chats.reused.clear()
        with chats.scheduler._changed:  # The device thread sees them all at once.
            crowd = asyncio.gather(*map(chats, prompts))
            await asyncio.sleep(0)
        return replies + await crowd

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    expected = await run(Chats(folder, EAGER))
    with on_two_ranks(EAGER) as placement:
        chats = Chats(folder, placement, cache_megabytes=0.148)  # A token takes 256 bytes on each rank.
        assert await run(chats) == expected
        assert len(chats.reused) > len(prompts)  # Some were preempted.
        assert not exits
        chats.engine._model.backbone.layers.insert(1, run_out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            await chats(TOKENS[:9])
    assert exits == [True]
    assert "Rank 0 of 2 failed (OutOfMemoryError" in caplog.text


@pytest.mark.slow
async def test_ranks_replay_the_same_graphs_with_the_cache_that_the_fullest_gpu_holds(
    tmp_path, exits, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    folder = tiny_chat.checkpoint(tmp_path, "qwen3")  # It has QK norms, and its head is its embedding table.
    expected = await converse(Chats(folder, EAGER))
    with pretend_nccl() as machine:
        placement = choose_placement(ModelSpec("model", "", "cuda"), torch.float32)
        with pytest.raises(SetupError, match="split over 3 GPUs, but torch sees 2"):
            leader.start_followers(ModelSpec("model", "", followers=(Rank(), Rank())), placement)
        # Beside CUDA's context, the follower's share leaves 0.8 MB, of which the cache may take half.
        with on_two_ranks(placement, follower_share=0.6008 / 80) as placement:
            chats = Chats(folder, placement)
            assert await converse(chats, "cuda") == expected
    assert core_of(chats.engine).size.pages == 400_000 // (64 * 512)
    assert machine.replays > 8
    assert not exits


@pytest.mark.slow
def test_a_follower_that_cannot_load_ends_the_group_with_its_reason(tmp_path, exits, caplog):
    folder = tiny_chat.checkpoint(tmp_path)
    with on_two_ranks(EAGER) as placement:
        placement.group.send(
            folder, "other", 2, convert_config(transformers.AutoConfig.from_pretrained(folder)), ""
        )
        wait_until(lambda: exits)
    assert f"Rank 1 of 2 failed ({folder} lacks the tensors other." in caplog.text


def test_a_rank_holds_only_its_slices(tmp_path):
    folder, layer = checkpoint_with_biases(tmp_path), "model.layers.1"
    whole = Weights(folder, EAGER)
    shards = [ShardedWeights(folder, replace(EAGER, group=Group(rank, 4)), kv_heads=2) for rank in range(4)]
    for name, axis in {"self_attn.q": 0, "self_attn.o": 1, "mlp.gate": 0, "mlp.up": 0, "mlp.down": 1}.items():
        parts = [shard.take(key := f"{layer}.{name}_proj.weight") for shard in shards]
        assert torch.equal(torch.cat(parts, axis), whole.take(key))
        assert sum(part.untyped_storage().nbytes() for part in parts) == whole.take(key).nbytes
    keys = whole.take(key := f"{layer}.self_attn.k_proj.weight").view(2, 16, 64)
    assert torch.equal(torch.stack([shard.take(key) for shard in shards]), keys[[0, 0, 1, 1]])


def test_a_size_that_does_not_divide_the_heads_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"3 does not divide the model's 4 heads .* one of: 1, 2, 4\.$"):
        Chats(checkpoint_with_biases(tmp_path), replace(EAGER, group=Group(0, 3)))
    with pytest.raises(SetupError, match=r"one of: 1, 2, 4, 12\.$"):
        heads_per_rank(heads=12, kv_heads=4, ranks=6)
