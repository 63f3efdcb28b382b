"""Implements a linear layer as a product of 8-bit weights and 8-bit activations (W8A8).

The weights have a scale for each output and the activations one for each token, and the sums are integers.
So a token's result is the same in any batch. Both are first multiplied by a Hadamard matrix, which leaves
their product as it is, but spreads the outliers that would otherwise take up the whole range.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from omnibus_services.engine.cpu.graph import Graph
from omnibus_services.engine.cpu.graph_cache import open_cached
from omnibus_services.engine.loading.weights import Weights

_BLOCK = 64  # The rotation mixes this many inputs. Larger blocks cost more time than they save error.
_ROWS_AT_ONCE = 256  # This many rows of a matrix stay in the processor's cache while they are quantized.


def add_linear(
    graph: Graph,
    hidden: str,
    weight: Tensor,
    bias: Tensor | None,
    gains: Tensor | None = None,
    rotate: bool = True,
) -> str:
    """Add the layer to a graph. `hidden` is [tokens, inputs], and `weight` is [outputs, inputs].

    If the inputs have been multiplied by `gains`, the weights undo that.
    """
    width = weight.shape[1]
    rotation = _hadamard(math.gcd(width, _BLOCK))
    if rotate:
        blocks = graph("MatMul", graph.reshape(hidden, -1, len(rotation)), graph.constant(rotation.numpy()))
        hidden = graph.reshape(blocks, -1, width)
    else:
        rotation = torch.eye(len(rotation))
    gains = torch.ones(width) if gains is None else gains
    transform = rotation / gains.view(-1, 1, len(rotation))
    codes, scales = zip(
        *(_quantize(rows, transform) for rows in torch.split(weight, _ROWS_AT_ONCE)), strict=True
    )
    peaks = graph("ReduceMax", graph("Abs", hidden), graph.constant([1]))
    step, zero = graph.constant(np.float32(1 / 127)), graph.constant(np.uint8(128))
    hidden = graph("QuantizeLinear", graph("Div", hidden, peaks), step, zero)
    matrix, steps = graph.weight(torch.cat(codes, 1)), torch.cat(scales) / 127
    hidden = graph("com.microsoft.MatMulIntegerToFloat", hidden, matrix, peaks, graph.weight(steps), zero)
    # The operator's own bias would be added before the tokens' scales.
    return hidden if bias is None else graph("Add", hidden, graph.weight(bias.float()))


def smoothing_gains(weight: Tensor) -> Tensor:
    """Return gains for the inputs that take over half of the columns' differences, as in SmoothQuant."""
    squares = torch.stack([rows.float().square().sum(0) for rows in torch.split(weight, _ROWS_AT_ONCE)])
    return (squares.sum(0) / len(weight)).pow_(0.25).clamp_(min=1e-4)


class QuantizedLinear:
    """Runs one such layer by itself and with no bias, as an LM head does."""

    def __init__(self, weights: Weights, name: str) -> None:
        def write() -> tuple[Graph, list[str]]:
            graph = Graph()
            return graph, [add_linear(graph, graph.input("hidden"), weights.take(name), None)]

        self._session = open_cached(weights, name, write)

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.numpy()
        (output,) = self._session.run(None, {"hidden": rows.reshape(-1, rows.shape[-1])})
        return torch.from_numpy(output.reshape(*rows.shape[:-1], -1))


@cache
def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)


def _quantize(rows: Tensor, transform: Tensor) -> tuple[Tensor, Tensor]:
    """Transform each block of inputs, and return the rows as int8 columns, with the scale of each.

    Without VNNI, x86 adds two neighbouring products in 16 bits, which saturate unless the sum of their
    weights is in range too.
    """
    columns = (transform @ rows.float().reshape(len(rows), len(transform), -1).permute(1, 2, 0)).flatten(0, 1)
    even = pad(columns, (0, 0, 0, 1)) if len(columns) % 2 else columns
    peaks = torch.maximum(columns.abs().amax(0), (even[::2] + even[1::2]).abs_().amax(0))
    scales = peaks.clamp_(min=torch.finfo().tiny * 127) / 127
    return columns.div_(scales).round_().to(torch.int8), scales
