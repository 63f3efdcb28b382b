"""Compares the mixture of experts with transformers' Qwen3-MoE, in its sparse form and its static one."""

from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from omnibus_services.engine.layers.experts import MixtureOfExperts, Routing
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from tests.support.checkpoints.layouts import drawn, tensors

EXPERTS, CHOSEN, WIDTH, INNER = 8, 3, 16, 12
_EXPERT = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
SAVED = tensors(
    {f"mlp.experts.{n}.{part}_proj.weight": shape for n in range(EXPERTS) for part, shape in _EXPERT.items()}
    | {"mlp.gate.weight": (EXPERTS, WIDTH)},
    torch.float32,
)
HIDDEN = drawn("embedding", (2, 5, WIDTH))


def build(graphs=False, normalize=True, device="cpu"):
    weights = Weights(Path("experts"), Placement(torch.device(device), torch.float32, graphs), SAVED)
    layer = MixtureOfExperts(weights, "mlp", Routing(CHOSEN, normalize))
    weights.check_all_taken()
    return layer


def stacked(part):
    return torch.stack([SAVED[f"mlp.experts.{n}.{part}_proj.weight"] for n in range(EXPERTS)])


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_the_output_equals_transformers(graphs, normalize):
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": INNER, "num_experts": EXPERTS}
    theirs = Qwen3MoeSparseMoeBlock(
        Qwen3MoeConfig(**sizes, num_experts_per_tok=CHOSEN, norm_topk_prob=normalize)
    )
    theirs.load_state_dict(
        {
            "gate.weight": SAVED["mlp.gate.weight"],
            "experts.gate_up_proj": torch.cat([stacked("gate"), stacked("up")], 1),
            "experts.down_proj": stacked("down"),
        }
    )
    torch.testing.assert_close(build(graphs, normalize)(HIDDEN), theirs(HIDDEN))


def test_a_cpu_computes_only_the_chosen_experts():
    layer = build()
    with FlopCounterMode(display=False) as counter:
        layer(HIDDEN)
    products = EXPERTS * WIDTH + CHOSEN * 3 * WIDTH * INNER
    assert counter.get_total_flops() == 2 * HIDDEN[..., 0].numel() * products


def test_another_device_needs_no_value_on_the_host():
    assert build(device="meta")(HIDDEN.to("meta")).shape == HIDDEN.shape
