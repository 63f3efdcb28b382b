"""A CPU's KV cache keeps to its budget of memory, although each page could hold a whole context."""

import random
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from omnibus_services.engine.kvcache.long_pages import LongPageCache
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.sizing import bytes_per_token, size_kv_cache
from omnibus_services.engine.loading.device import Placement

CPU = Placement(torch.device("cpu"), torch.float32, graphs=False)
SHAPE = SimpleNamespace(num_layers=4, num_kv_heads=4, head_dim=128)
BUDGET = 2048


@pytest.mark.skipif(
    sys.platform != "linux", reason="Other systems take discarded memory back only when short."
)
def test_memory_stays_within_the_budget_and_no_running_or_cached_position_is_lost():
    size = size_kv_cache(CPU, 8, BUDGET, BUDGET)
    storage, chance, running = KVCache(CPU, SHAPE, size), random.Random(0), []
    cache, hits, before = LongPageCache(storage, size), 0, psutil.Process().memory_info().rss

    def holds(pages, keys, length):
        return storage.tensor[:, pages[0].index, :, :, :length, ::127].eq(keys[0]).all()

    for _ in range(150):
        keys = [chance.randrange(1, 6)] * chance.choice([50, 300, 700, BUDGET])
        while len(running) == size.slots or not cache.has_room(1, len(keys), list):
            pages, own = running.pop(chance.randrange(len(running)))
            assert holds(pages, own, len(own))
            cache.release(pages)
        hits += bool(cached := cache.claim(pages := [], keys))
        assert cache.reserve([pages], len(keys)) >= len(keys)
        assert holds(pages, keys, cached)
        storage.tensor[:, pages[0].index, :, :, cached : len(keys)] = keys[0]
        cache.commit(pages, keys, cached, len(keys))
        running.append((pages, keys))
        assert psutil.Process().memory_info().rss - before < 2 * BUDGET * bytes_per_token(SHAPE, CPU)
    assert hits > 20


def test_a_sequence_grows_only_into_what_the_others_leave():
    size = size_kv_cache(CPU, 8, BUDGET, BUDGET)
    cache, first, second = LongPageCache(KVCache(CPU, SHAPE, size), size), [], []
    assert [cache.reserve([first], 1000), cache.reserve([second], 1)] == [1024, 64]
    assert [cache.reserve([second], 1025), cache.reserve([second], 1024)] == [0, 1024]
    cache.release(first)
    assert cache.reserve([second], BUDGET) == BUDGET


def test_the_pages_may_add_up_to_more_than_the_machines_memory():
    tokens = psutil.virtual_memory().total // 4 // bytes_per_token(SHAPE, CPU)
    assert (
        KVCache(CPU, SHAPE, size_kv_cache(CPU, 16, tokens, tokens, shrink=True)).tensor[3, 15, 1, 3, -1, 0]
        == 0
    )


@pytest.mark.parametrize(("conversation_id", "num_pages"), [("call", 1), (None, 4)])
def test_a_conversation_whose_history_is_cut_keeps_to_one_page(conversation_id, num_pages):
    size = size_kv_cache(CPU, 8, BUDGET, BUDGET)
    cache = LongPageCache(KVCache(CPU, SHAPE, size), size)

    def run(keys, conversation_id):
        cached = cache.claim(pages := [], keys, conversation_id)
        cache.reserve([pages], len(keys))
        cache.commit(pages, keys, cached, len(keys))
        cache.release(pages)
        return pages[0].index, cached

    run(other := [9] * 100, "other")
    runs = [run([0] * 10 + [cut] * 90, conversation_id) for cut in range(1, 5)]
    assert len({page for page, _ in runs}) == num_pages
    assert [cached for _, cached in runs] == [0, 10, 10, 10]
    assert run(other, "other")[1] == 100
