"""The delay pattern, in which codebook k lags k steps behind the first."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FREE = -1


def delayed(frames: NDArray[Any], before: int, after: int) -> NDArray[np.int64]:
    """As a model with a delay head reads and writes them: each book a step later than the one before."""
    count, books = frames.shape
    rows = np.full((count + books - 1, books), after)
    for book in range(books):
        rows[:book, book], rows[book : book + count, book] = before, frames[:, book]
    return rows


def forced(step: int, length: float, books: int, before: int, after: int) -> NDArray[np.int64]:
    """What the delay fixes of one such row, in a speech of `length` frames. The other codes are `FREE`."""
    frames = step - np.arange(books)
    return np.select([frames < 0, frames >= length], [before, after], FREE)


def undelayed(rows: Sequence[NDArray[Any]], books: int) -> list[NDArray[Any]]:
    """The frame that the last of such rows completes, if any. The codes are their last `books` columns."""
    return [np.array(rows[-books:])[:, -books:].diagonal().copy()] if len(rows) >= books else []
