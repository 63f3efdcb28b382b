"""CAM++ in torch, against 3D-Speaker's `CAMPPlus` (commit 09e7806) on torchaudio's Kaldi filter banks."""

from pathlib import Path

import numpy as np
import pytest
import torch

from omnibus_services.engine.layers.campplus_torch import TorchCamPlusPlus
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from tests.support.checkpoints import campplus, layouts

# These are the first values that it gave for the same tensors. The longer clip has two segments.
RECORDED = {
    8_000: [0.43238, 0.15679, -0.04438, 0.13421, -0.09448, 0.05599],
    40_000: [0.42803, 0.15482, -0.03999, 0.13524, -0.09057, 0.05712],
}


def test_the_embedding_equals_the_makers():
    tensors = layouts.tensors(campplus.shapes(**campplus.TINY), torch.float32)
    placement = Placement(torch.device("cpu"), torch.float32, graphs=False)
    encoder = TorchCamPlusPlus(Weights(Path("campplus.bin"), placement, tensors))
    for length, expected in RECORDED.items():
        clip = np.random.default_rng(0).standard_normal(length) * np.linspace(0.01, 0.3, length)
        assert encoder(clip.astype(np.float32))[:6] == pytest.approx(expected, abs=1e-5)
