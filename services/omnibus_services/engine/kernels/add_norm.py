"""Adds a branch's output to the residual stream, and normalises the sum for the next branch."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from omnibus_services.engine.kernels.kernel import Kernel, RandomTensors


def add_norm(
    hidden: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the normalised sum and the sum, which overwrites `hidden`. A bias makes it a layer norm."""
    if residual is not None:
        hidden.add_(residual)
    if bias is not None:
        return layer_norm(hidden, weight.shape, weight, bias, eps), hidden
    return rms_norm(hidden, weight.shape, weight, eps), hidden


def _examples(random: RandomTensors) -> Iterator[tuple[Any, ...]]:
    yield random(3, 2, 2048), random(3, 2, 2048), random(2048), None, 1e-6
    yield random(2, 1, 896) + 1, None, random(896), random(896), 1e-5


ADD_NORM = Kernel(add_norm, _examples)
