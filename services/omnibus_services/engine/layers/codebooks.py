"""Implements codebook embeddings and residual vector quantisation (RVQ)."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from omnibus_services.engine.layers.embedding import Embedding
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights


class CodebookEmbedding:
    """Maps codes, [..., num_codebooks], to the sum of their embeddings."""

    def __init__(self, rows: Tensor, sizes: Sequence[int], placement: Placement) -> None:
        """`rows` holds the codebooks one after another."""
        self.sizes = sizes
        self._embedding = Embedding(rows, placement)
        self._offsets = torch.tensor(np.cumsum([0, *sizes[:-1]]), device=placement.device)

    @classmethod
    def concatenate(cls, codebooks: Sequence[Tensor], placement: Placement) -> Self:
        return cls(torch.cat(list(codebooks)), list(map(len, codebooks)), placement)

    def __call__(self, codes: Tensor) -> Tensor:
        return self._embedding(codes.long() + self._offsets).sum(-2)

    def embed_one(self, codebook: int, codes: Tensor) -> Tensor:
        return self._embedding(codes + self._offsets[codebook])


class ResidualQuantizer:
    """Each codebook quantises the residual of the ones before it, by cosine similarity, as in DAC."""

    def __init__(self, weights: Weights, names: Sequence[str]) -> None:
        put = weights.placement.put
        self._stages = []
        for name in names:
            in_proj, out_proj = (
                (put(weights.take_weight_norm(f"{name}.{part}")[..., 0]), weights.put(f"{name}.{part}.bias"))
                for part in ("in_proj", "out_proj")
            )
            codes = weights.put(f"{name}.codebook.weight")
            self._stages.append((in_proj, normalize(codes), linear(codes, *out_proj)))
        self.codebooks = CodebookEmbedding.concatenate([rows for *_, rows in self._stages], weights.placement)

    @classmethod
    def factorised(cls, weights: Weights, name: str) -> Self:
        """Load Amphion's factorised quantizer of one codebook, whose projections have other names."""
        weights.rename({r"\.(in|out)_project\.": r".\1_proj."})
        return cls(weights, [f"{name}.quantizers.0"])

    def __call__(self, latents: Tensor) -> Tensor:
        codes = []
        for in_proj, directions, rows in self._stages:
            codes.append((linear(latents, *in_proj) @ directions.T).argmax(-1))
            latents = latents - rows[codes[-1]]
        return torch.stack(codes, -1)
