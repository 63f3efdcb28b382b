"""Loads a LayerNorm over the last axis."""

from torch.nn.functional import layer_norm

from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.loading.weights import Weights


def load_layer_norm(weights: Weights, name: str, eps: float = 1e-5) -> Linear:
    gain, offset = map(weights.placement.put, weights.pair(name))
    return lambda hidden: layer_norm(hidden, gain.shape, gain, offset, eps)
