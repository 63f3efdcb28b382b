"""Vocos in padded batches and in windows. The families that use it compare it with its makers' code."""

from pathlib import Path

import pytest
import torch

from omnibus_services.engine.layers.vocos import Vocos, VocosBackbone
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from tests.support.checkpoints import layouts, vocos

HOP = 8


@pytest.fixture
def weights():
    tensors = layouts.tensors(vocos.vocoder(6, 8, 16, 2, 4 * HOP), torch.float32)
    tensors["head.istft.window"] = torch.hann_window(4 * HOP)
    return Weights(Path("vocoder"), Placement(torch.device("cpu"), torch.float32, graphs=False), tensors)


def test_a_padded_row_equals_itself_alone(weights):
    backbone, mels = VocosBackbone(weights, "backbone"), layouts.drawn("embedding", (2, 20, 6))
    alone = backbone(mels[1:, :7])[0]
    torch.testing.assert_close(backbone(mels, torch.tensor([20, 7]))[1, :7], alone)
    assert not torch.allclose(backbone(mels)[1, :7], alone, atol=1e-2)


def test_a_span_depends_on_exactly_the_stated_context(weights):
    vocoder, mels = Vocos(weights, HOP), layouts.drawn("embedding", (1, 40, 6)).requires_grad_()
    samples = vocoder(mels, slice(15, 20))
    torch.testing.assert_close(samples, vocoder(mels, slice(0, 40))[:, 15 * HOP : 20 * HOP])
    samples.sum().backward()
    reached = mels.grad[0].any(1).nonzero().flatten().tolist()
    assert reached == list(range(15 - vocoder.context, 20 + vocoder.context))
