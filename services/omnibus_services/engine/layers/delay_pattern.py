"""Implements the delay pattern, in which codebook k lags k steps behind the first."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FREE = -1


def apply_delay_pattern(frames: NDArray[Any], before: int, after: int) -> NDArray[np.int64]:
    """Shift codebook k by k rows. The codes `before` and `after` fill the gaps at the start and the end."""
    count, num_codebooks = frames.shape
    rows = np.full((count + num_codebooks - 1, num_codebooks), after)
    for codebook in range(num_codebooks):
        rows[:codebook, codebook], rows[codebook : codebook + count, codebook] = before, frames[:, codebook]
    return rows


def forced_codes(step: int, length: float, num_codebooks: int, before: int, after: int) -> NDArray[np.int64]:
    """Return the codes that the pattern forces at `step` of `length` frames. The others are `FREE`."""
    frames = step - np.arange(num_codebooks)
    return np.select([frames < 0, frames >= length], [before, after], FREE)


def revert_delay_pattern(rows: Sequence[NDArray[Any]], num_codebooks: int) -> list[NDArray[Any]]:
    """Return the frame that the last row completes, if any. The codes are the last columns of each row."""
    return (
        [np.array(rows[-num_codebooks:])[:, -num_codebooks:].diagonal().copy()]
        if len(rows) >= num_codebooks
        else []
    )
