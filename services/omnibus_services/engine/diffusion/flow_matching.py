"""What the flows that make speech share."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from omnibus_services.engine.loading.weights import Weights


def time_embeddings(weights: Weights, first: str, second: str, times: Tensor) -> Tensor:
    """Sines of each time, through two layers. A solver's times are fixed, so this runs once."""
    half = weights.take(f"{first}.weight").shape[1] // 2
    angles = 1000 * times[:, None] * torch.exp(torch.arange(half) * -(math.log(10_000) / (half - 1)))
    waves = weights.placement.put(torch.cat([angles.sin(), angles.cos()], -1))
    return weights.linear(second)(silu(weights.linear(first)(waves)))


def with_unguided(conditions: Tensor) -> Tensor:
    """The second half of a batch is the same without its conditions."""
    return torch.cat([conditions, torch.zeros_like(conditions)])


def solved(
    velocity: Callable[[Tensor, int], Tensor],
    values: Tensor,
    strides: Sequence[float],
    guidance: Tensor | float,
) -> Tensor:
    """By Euler's steps, in float32. `velocity` takes the values and the step, and gives both halves."""
    for step, stride in enumerate(strides):
        guided, free = velocity(values, step).float().chunk(2)
        values = values + stride * (guided + guidance * (guided - free))
    return values
