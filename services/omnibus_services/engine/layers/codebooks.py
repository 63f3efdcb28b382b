"""Frames of codes, one from each of several books."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from omnibus_services.engine.layers.embedding import Table
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights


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
