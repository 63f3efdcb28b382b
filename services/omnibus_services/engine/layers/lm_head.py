"""Loads the LM head of a model that draws from its whole vocabulary."""

from torch import Tensor

from omnibus_services.engine.layers.linear import Linear, linear
from omnibus_services.engine.loading.weights import Weights


def load_lm_head(weights: Weights, name: str, table: Tensor | None = None) -> Linear:
    """`name` is the matrix's. A tied head gets the loaded embedding `table`, to share its memory."""
    if not weights.placement.quantized:
        return linear(weights.take(name) if table is None else table, None, weights.placement)
    from omnibus_services.engine.cpu.quantized_linear import QuantizedLinear  # A GPU needs no onnxruntime.

    return QuantizedLinear(weights, name)
