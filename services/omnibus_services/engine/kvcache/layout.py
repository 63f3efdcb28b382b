"""Describes where keys and values lie in memory, for the passes that read them in place."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from omnibus_services.engine.loading.onnx_session import RunOptions


class CacheShape(Protocol):
    @property
    def num_layers(self) -> int: ...

    @property
    def num_kv_heads(self) -> int: ...

    @property
    def head_dim(self) -> int: ...


def by_page(kv: Tensor) -> Tensor:
    """View [layers, 2, pages, ...] as [layers, pages, 2, ...]. onnxruntime needs a layer's keys together."""
    return kv.transpose(1, 2)


class Span(NamedTuple):
    """A pass computes the positions of one sequence from `start` to `stop`."""

    slot: int
    pages: Sequence[int]
    start: int
    stop: int


class ContiguousBackend(ABC):
    """Keeps each sequence in one page, with a spare position after its span, as the CPU back end needs."""

    spans: Sequence[Span]
    is_prefill = False
    options: RunOptions | None = None

    @abstractmethod
    def pool(self, shape: CacheShape) -> Tensor:
        """Return all pages, as [layers, pages, 2, num_kv_heads, length, head_dim] from `by_page`."""


@dataclass
class CrossMemory:
    """Holds an encoder's keys and values for each slot."""

    kv: Tensor  # [layers, slots, 2, num_kv_heads, length, head_dim]
    lengths: Tensor  # [slots]
    queries: list[Tensor] | None = None  # A list receives each layer's [rows, tokens, num_heads, head_dim].
