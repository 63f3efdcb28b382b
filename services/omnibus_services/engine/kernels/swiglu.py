"""Applies a gated MLP's activation."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn.functional import silu

from omnibus_services.engine.kernels.kernel import Kernel, RandomTensors


def swiglu(gate_and_up: Tensor) -> Tensor:
    """Map [..., 2 x width] to [..., width]."""
    gate, up = gate_and_up.chunk(2, -1)
    return silu(gate).mul_(up)


def _examples(random: RandomTensors) -> Iterator[tuple[Tensor]]:
    yield (random(3, 2, 2 * 1536),)


SWIGLU = Kernel(swiglu, _examples)
