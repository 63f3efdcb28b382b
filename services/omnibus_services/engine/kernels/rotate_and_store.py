"""Normalises and rotates queries and keys, and writes keys and values to the KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from omnibus_services.engine.kernels.kernel import Kernel, RandomTensors
from omnibus_services.engine.kernels.pages import Pages, example_pages


class HeadNorms(NamedTuple):
    """A weight is [head_dim] to normalise each head alone, or [heads, head_dim] for all of them together."""

    queries: Tensor
    keys: Tensor
    eps: float


@dataclass(frozen=True)
class Rotation:
    """Holds the rotary position embedding (RoPE) of one pass."""

    positions: Tensor  # [rows or 1, tokens]
    frequencies: Tensor
    scale: float = 1.0
    interleaved: bool = False
    dtype: torch.dtype = torch.float32  # The sines and cosines are rounded to this.

    @cached_property
    def waves(self) -> tuple[Tensor, Tensor]:
        """These multiply each value of a head and its partner. The Triton kernel computes its own."""
        angles = self.positions[..., None, None] * self.frequencies
        cos, sin = ((wave * self.scale).to(self.dtype).float() for wave in (angles.cos(), angles.sin()))
        axis = -1 if self.interleaved else -2
        return torch.stack([cos, cos], axis).flatten(-2), torch.stack([-sin, sin], axis).flatten(-2)


def rotate_and_store(
    heads: Tensor, num_heads: int, norms: HeadNorms | None, rotation: Rotation | None, pages: Pages | None
) -> None:
    """Change `heads` in place: [rows, tokens, `num_heads` of queries, then keys, then values, head_dim]."""
    rows, tokens, all_heads, head_dim = heads.shape
    queries_and_keys = heads[:, :, : (all_heads + num_heads) // 2]
    if norms:
        for weight, part in zip(norms[:2], queries_and_keys.tensor_split([num_heads], 2), strict=True):
            part.copy_(rms_norm(part, weight.shape, weight, norms.eps))
    if rotation:
        cos, sin = rotation.waves
        if rotation.interleaved:
            partners = torch.unflatten(queries_and_keys, -1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partners = queries_and_keys.roll(head_dim // 2, -1)
        torch.addcmul(queries_and_keys * cos, partners, sin, out=queries_and_keys)
    if pages:
        new_kv = heads[:, :, num_heads:].view(rows, tokens, 2, -1, head_dim)
        page_size, is_padding = pages.kv.shape[3], pages.positions < 0
        # Shapes are static, so padding rewrites what it finds in the last page, which is a spare.
        page = (
            pages.by_row().gather(1, pages.positions.clamp(min=0) // page_size).masked_fill_(is_padding, -1)
        )
        place = page, slice(None), slice(None), pages.positions % page_size
        pages.kv[place] = torch.where(is_padding[..., None, None, None], pages.kv[place], new_kv)


def _examples(random: RandomTensors) -> Iterator[tuple[Any, ...]]:
    pages = example_pages(random, 2, 128, [[63, 64, 65], [200, -1, -1]])
    rotation = Rotation(pages.positions, random(64).float())
    yield random(2, 3, 8, 128), 4, HeadNorms(random(128), random(128), 1e-6), rotation, pages
    rotation = Rotation(pages.positions[:1], random(40).float(), 1.2, interleaved=True)
    yield random(2, 3, 9, 80), 3, HeadNorms(random(3, 80), random(3, 80), 1e-6), rotation, None


ROTATE_AND_STORE = Kernel(rotate_and_store, _examples)
