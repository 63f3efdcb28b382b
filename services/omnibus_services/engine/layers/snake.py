"""Implements the Snake activation, which DAC, HiFT and BigVGAN use."""

from collections.abc import Callable

from torch import Tensor

from omnibus_services.engine.kernels.snake import SNAKE
from omnibus_services.engine.loading.device import Placement


def snake_activation(placement: Placement, alpha: Tensor, beta: Tensor) -> Callable[[Tensor], Tensor]:
    """Build x + sin²(alpha x) / beta. Plain Snake has beta equal to alpha, and SnakeBeta learns both."""
    alpha, gain = placement.put(alpha), placement.put(1 / (beta + 1e-9))
    snake = SNAKE.choose(placement)
    return lambda signal: snake(signal, alpha, gain)
