"""Applies the Snake activation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from omnibus_services.engine.kernels.kernel import Kernel, RandomTensors


def snake(signal: Tensor, alpha: Tensor, gain: Tensor) -> Tensor:
    """Compute x + gain sin²(alpha x).

    `alpha` and `gain` are [channels] for a signal of [rows, time, channels], and [channels, 1] for one of
    [rows, channels, time].
    """
    return torch.addcmul(signal, (signal * alpha).sin_().square_(), gain)


def _examples(random: RandomTensors) -> Iterator[tuple[Tensor, ...]]:
    yield random(2, 37, 48), random(48), random(48)
    yield random(2, 48, 37), random(48, 1), random(48, 1)


SNAKE = Kernel(snake, _examples)
