"""Implements the Euler solver of the flow-matching speech models."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from omnibus_services.engine.diffusion.guidance import apply_guidance


def cosine_times(steps: int) -> Tensor:
    """Return the `steps + 1` times from 0 to 1 of a schedule whose first steps are the shortest."""
    return 1 - torch.cos(torch.linspace(0, 1, steps + 1) * math.pi / 2)


def euler_step(
    values: Tensor, velocities: Tensor, step_size: Tensor | float, guidance_scale: Tensor | float
) -> Tensor:
    """Take a step in float32. `velocities` has the conditional rows, then the unconditional."""
    conditional, unconditional = velocities.float().chunk(2)
    return values + step_size * apply_guidance(conditional, unconditional, guidance_scale)


def euler_solve(
    velocity: Callable[[Tensor, int], Tensor],
    values: Tensor,
    step_sizes: Sequence[float],
    guidance_scale: Tensor | float,
) -> Tensor:
    """Take every step. `velocity(values, step)` gives the conditional rows, then the unconditional."""
    for step, step_size in enumerate(step_sizes):
        values = euler_step(values, velocity(values, step), step_size, guidance_scale)
    return values
