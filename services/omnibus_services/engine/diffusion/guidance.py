"""Implements classifier-free guidance (CFG)."""

import torch
from torch import Tensor


def append_unconditional(conditions: Tensor) -> Tensor:
    """Double the batch. The second half has zeros in place of the conditions."""
    return torch.cat([conditions, torch.zeros_like(conditions)])


def apply_guidance(conditional: Tensor, unconditional: Tensor, scale: Tensor | float) -> Tensor:
    """A scale of 1 gives the conditional prediction, and a larger one moves away from the unconditional."""
    return unconditional + scale * (conditional - unconditional)
