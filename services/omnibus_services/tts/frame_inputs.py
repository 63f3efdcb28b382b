"""Builds the inputs of a frame model's prefill and decode steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

Position = tuple[int, tuple[int, ...]]  # A prompt position is a token and one code for each codebook.


def to_columns(positions: Sequence[Sequence[Any]], *names: str) -> dict[str, torch.Tensor]:
    """Transpose prompt positions into one tensor for each named input of `read`."""
    columns = zip(names, zip(*positions, strict=True), strict=True)
    return {name: torch.from_numpy(np.array(column)) for name, column in columns}


def true_from_step(step: int) -> list[bool]:
    """Return the values of a step input that is false in the first `step` steps."""
    return [False] * step + [True]
