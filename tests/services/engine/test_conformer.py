"""The conformer's masking. Its families compare its values with their makers'."""

from pathlib import Path

import pytest
import torch

from omnibus_services.engine.layers.conformer import Conformer
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from tests.support.checkpoints.conformer import conformer_shapes
from tests.support.checkpoints.layouts import drawn, tensors


@pytest.mark.parametrize(("taps", "table"), [(None, None), (15, drawn("embedding", (20, 16)))])
def test_a_padded_row_equals_itself_alone(taps, table):
    saved = tensors(conformer_shapes("layers", 2, 16, 32, 2, taps), torch.float32)
    weights = Weights(Path("conformer"), Placement(torch.device("cpu"), torch.float32, graphs=False), saved)
    conformer = Conformer(weights, "layers", 1e-5, table)
    weights.check_all_taken()
    hidden, lengths = drawn("input embedding", (3, 12, 16)), torch.tensor([12, 5, 1])

    together = conformer(hidden, lengths)

    for row, output, length in zip(hidden, together, lengths, strict=True):
        torch.testing.assert_close(output[:length], conformer(row[None, :length], length[None])[0])
