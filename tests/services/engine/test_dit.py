"""The families' parity tests prove the DiTs' arithmetic. These cover their batches."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from omnibus_services.engine.diffusion.dit import F5, DiT, DiTConfig, RMSNormDiT
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights

WIDTH, HEAD = 16, 8
SQUARE = (WIDTH, WIDTH)
PROJECTIONS = {f"{name}_proj": SQUARE for name in ("q", "k", "v", "o", "up", "down")}
ADALN_ZERO = {"position_convs.0": (WIDTH, 4, 5), "position_convs.1": (WIDTH, 4, 5), "modulation": (32, WIDTH)}
ADALN_ZERO_BLOCK = {"modulation": (9 * WIDTH, WIDTH), "q_norm": (HEAD,), "k_norm": (HEAD,)}
ADALN_ZERO_BLOCK |= {"conv1": (*SQUARE, 3), "conv_norm": (WIDTH,), "conv2": (*SQUARE, 3)}
RMS_NORM_BLOCK = {"attention_norm.modulation": (32, WIDTH), "mlp_norm.modulation": SQUARE}
RMS_NORM_BLOCK |= {"gate_proj": SQUARE, "skip_proj": (WIDTH, 32)}


@pytest.mark.parametrize(
    ("network", "config", "outer", "block"),
    [
        (DiT, F5, ADALN_ZERO, ADALN_ZERO_BLOCK),
        (DiT, DiTConfig(block_frames=4), ADALN_ZERO, ADALN_ZERO_BLOCK),
        (
            RMSNormDiT,
            DiTConfig(rope_theta=100, interleaved=False),
            {"norm.modulation": SQUARE},
            RMS_NORM_BLOCK,
        ),
    ],
)
def test_padded_rows_with_fixed_times_equal_each_row_alone_with_its_embedding(network, config, outer, block):
    generator, tensors = torch.Generator().manual_seed(0), {}
    layers = {f"layers.{n}.{name}": shape for n in range(3) for name, shape in (PROJECTIONS | block).items()}
    for name, shape in (outer | layers).items():
        tensors[f"dit.{name}.weight"] = torch.randn(shape, generator=generator) / 4
        tensors[f"dit.{name}.bias"] = torch.randn(shape[0], generator=generator) / 4
    weights = Weights(Path("dit"), Placement(torch.device("cpu"), torch.float32, graphs=False), tensors)
    config = replace(config, head_dim=HEAD)
    hidden, times = torch.randn(2, 11, WIDTH, generator=generator), torch.randn(3, WIDTH, generator=generator)
    steps, lengths = torch.tensor([2, 0]), torch.tensor([6, 11])
    batch = network(config, weights, "dit", times)(hidden, steps, lengths)
    dit = network(config, weights, "dit")
    weights.check_all_taken()
    for row, length in enumerate(lengths):
        alone = dit(hidden[None, row, :length], times[steps[None, row]], length[None])
        torch.testing.assert_close(batch[row, :length], alone[0])
