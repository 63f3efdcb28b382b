"""Implements the Euler solver of the flow-matching speech models."""

from collections.abc import Callable, Sequence

from torch import Tensor

from omnibus_services.engine.diffusion.guidance import apply_guidance


def euler_solve(
    velocity: Callable[[Tensor, int], Tensor],
    values: Tensor,
    step_sizes: Sequence[float],
    guidance_scale: Tensor | float,
) -> Tensor:
    """Integrate in float32. `velocity(values, step)` gives the conditional rows, then the unconditional."""
    for step, step_size in enumerate(step_sizes):
        conditional, unconditional = velocity(values, step).float().chunk(2)
        values = values + step_size * apply_guidance(conditional, unconditional, guidance_scale)
    return values
