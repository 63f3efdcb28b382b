"""Implements the delay pattern, in which codebook k lags k steps behind the first."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def apply_delay_pattern(frames: NDArray[Any], before: int, after: int) -> NDArray[np.int64]:
    """Shift codebook k by k rows. The codes `before` and `after` fill the gaps at the start and the end."""
    count, num_codebooks = frames.shape
    rows = np.full((count + num_codebooks - 1, num_codebooks), after)
    for codebook in range(num_codebooks):
        rows[:codebook, codebook], rows[codebook : codebook + count, codebook] = before, frames[:, codebook]
    return rows


def force_codes(codes: Tensor, step: Tensor, num_ended: Tensor, before: int, after: int) -> Tensor:
    """Replace the codes of each row's first `num_ended` codebooks, and of those not yet started at `step`."""
    codebooks = torch.arange(codes.shape[1], device=codes.device)
    return codes.masked_fill(codebooks < num_ended[:, None], after).masked_fill_(
        codebooks > step[:, None], before
    )


def revert_delay_pattern(rows: Sequence[NDArray[Any]], num_codebooks: int) -> list[NDArray[Any]]:
    """Return the frame that the last row completes, if any. The codes are the last columns of each row."""
    return (
        [np.array(rows[-num_codebooks:])[:, -num_codebooks:].diagonal().copy()]
        if len(rows) >= num_codebooks
        else []
    )
