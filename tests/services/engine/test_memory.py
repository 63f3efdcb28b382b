"""The KV cache's budget on a GPU, for models of published sizes."""

from itertools import permutations

import pytest
import torch

from omnibus_deploy.supervisor.gpus import Demand, divide_gpus
from omnibus_services.engine.loading.device import choose_placement
from omnibus_services.engine.loading.memory import cache_budget
from omnibus_services.spec import ModelSpec
from tests.support.pretend_cuda import pretend_cuda

L4, H100 = 23.58e9, 85.0e9  # These are sold as 24 GB and 80 GB.
CONTEXT = 0.5e9
QWEN3_8B, TOKEN = 16.4e9, 147_456


def budget(card, weights, others=0, **settings):
    with pretend_cuda([card]) as machine:
        machine.reserved, machine.others = weights, others + CONTEXT
        return cache_budget(choose_placement(ModelSpec("m", "s", "cuda", **settings), torch.bfloat16))


@pytest.mark.parametrize(("card", "chats"), [(L4, 28), (H100, 300)])
def test_qwen3_8b_holds_many_chats_and_leaves_room_to_run_them(card, chats):
    cache = budget(card, QWEN3_8B)
    assert cache // (1152 * TOKEN) >= chats
    sampler = 10 * 151_936 * 256
    assert card - CONTEXT - QWEN3_8B - cache - sampler > 1.3e9


def test_workers_on_one_gpu_get_the_same_budgets_whoever_loads_first():
    weights = {"thinker": QWEN3_8B, "speech": 4.2e9, "small": 0.27e9}
    places = divide_gpus({name: Demand(size, {"gpu": int(H100)}) for name, size in weights.items()})
    outcomes = []
    for order in permutations(weights):
        taken, budgets = 0, {}
        for name in order:
            budgets[name] = budget(H100, weights[name], taken, gpu_share=places[name][0][1])
            taken += CONTEXT + weights[name] + budgets[name] * 4 / 3  # It also fills its working memory.
        assert taken < H100
        outcomes.append(budgets)
    assert all(budgets == outcomes[0] for budgets in outcomes)
    assert outcomes[0]["thinker"] > outcomes[0]["speech"] > outcomes[0]["small"] > 0.5e9


def test_the_operators_ceiling_and_other_programs_lower_the_budget():
    assert 15e9 < budget(H100, QWEN3_8B, gpu_memory_utilization=0.5) < H100 / 2 - QWEN3_8B - 2e9
    assert 10e9 < budget(H100, QWEN3_8B, others=50e9) < H100 - 50e9 - QWEN3_8B - 2e9
    assert budget(L4, QWEN3_8B, gpu_memory_utilization=0.5) == 0
