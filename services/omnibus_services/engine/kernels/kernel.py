"""Pairs a Triton kernel with its torch reference."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from omnibus_services.engine.loading.device import Placement

P = ParamSpec("P")
R = TypeVar("R")

# A kernel rounds once, where its reference rounds after each operation.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class RandomTensors:
    """Makes the same normally distributed tensors on every device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)


@dataclass(frozen=True)
class Kernel(Generic[P, R]):
    reference: Callable[P, R]
    examples: Callable[[RandomTensors], Iterable[tuple[Any, ...]]]  # Each is the arguments of one call.

    @property
    def name(self) -> str:
        return self.reference.__name__

    def choose(self, placement: "Placement") -> Callable[P, R]:
        """Return the Triton kernel if the placement uses it, and otherwise the reference."""
        return self._load() if self.name in placement.kernels else self.reference

    def compare(self, arguments: tuple[Any, ...], dtype: torch.dtype) -> None:
        """Raise AssertionError unless both return the same, and leave the same in their arguments."""

        def outcome(run: Callable[..., R]) -> list[Tensor]:
            copies = copy.deepcopy(arguments)
            return _tensors_in((run(*copies), copies))

        for actual, expected in zip(outcome(self._load()), outcome(self.reference), strict=True):
            tolerance = _TOLERANCES[dtype] if expected.is_floating_point() else 0
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)

    def _load(self) -> Callable[P, R]:
        run: Callable[P, R] = getattr(import_module(f"{self.reference.__module__}_triton"), self.name)
        return run


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
