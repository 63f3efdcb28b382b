"""Frames of codes, one from each of several books."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, normalize

from omnibus_services.engine.devices import Placement
from omnibus_services.engine.weights import Table, Weights

FREE = -1


class Books:
    """Maps [..., books] to the sum of each code's row."""

    def __init__(self, rows: Tensor, sizes: Sequence[int], placement: Placement) -> None:
        """`rows` has one book after another."""
        self.sizes = sizes
        self._table = Table(rows, placement)
        self._first_rows = torch.tensor(np.cumsum([0, *sizes[:-1]]), device=placement.device)

    @classmethod
    def of(cls, books: Sequence[Tensor], placement: Placement) -> Self:
        return cls(torch.cat(list(books)), list(map(len, books)), placement)

    def __call__(self, codes: Tensor) -> Tensor:
        return self._table(codes.long() + self._first_rows).sum(-2)

    def one(self, book: int, codes: Tensor) -> Tensor:
        return self._table(codes + self._first_rows[book])


class Quantizer:
    """Books of which each takes what those before it have left over, and chooses by angle, as DAC's do."""

    def __init__(self, weights: Weights, names: Sequence[str]) -> None:
        put = weights.placement.put
        self._stages = []
        for name in names:
            into, out_of = (
                (put(weights.normed(f"{name}.{part}")[..., 0]), weights.put(f"{name}.{part}.bias"))
                for part in ("in_proj", "out_proj")
            )
            codes = weights.put(f"{name}.codebook.weight")
            self._stages.append((into, normalize(codes), linear(codes, *out_of)))
        self.books = Books.of([rows for *_, rows in self._stages], weights.placement)

    def __call__(self, latents: Tensor) -> Tensor:
        codes = []
        for into, directions, rows in self._stages:
            codes.append((linear(latents, *into) @ directions.T).argmax(-1))
            latents = latents - rows[codes[-1]]
        return torch.stack(codes, -1)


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
