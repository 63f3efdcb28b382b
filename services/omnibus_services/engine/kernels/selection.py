"""Decides which kernels a worker uses, by comparing each with its reference on the worker's own device."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from omnibus_services.engine.kernels.add_norm import ADD_NORM
from omnibus_services.engine.kernels.causal_convolution import CAUSAL_CONVOLUTION
from omnibus_services.engine.kernels.draw import DRAW
from omnibus_services.engine.kernels.kernel import Kernel, RandomTensors
from omnibus_services.engine.kernels.paged_attention import PAGED_ATTENTION
from omnibus_services.engine.kernels.penalise import PENALISE
from omnibus_services.engine.kernels.rotate_and_store import ROTATE_AND_STORE
from omnibus_services.engine.kernels.snake import SNAKE
from omnibus_services.engine.kernels.swiglu import SWIGLU

if TYPE_CHECKING:
    from omnibus_services.engine.loading.device import Placement

KERNELS: tuple[Kernel[..., Any], ...] = (
    ADD_NORM,
    CAUSAL_CONVOLUTION,
    DRAW,
    PAGED_ATTENTION,
    PENALISE,
    ROTATE_AND_STORE,
    SNAKE,
    SWIGLU,
)

log = logging.getLogger(__name__)


def select_kernels(placement: "Placement", candidates: Iterable[Kernel[..., Any]] = KERNELS) -> "Placement":
    """Return the placement with those of `candidates` that compile and match their references."""
    names = frozenset(kernel.name for kernel in candidates if _works(kernel, placement))
    # In a graph, attention's reference would copy a whole context for every row, however short the row is.
    return replace(placement, kernels=names, graphs=placement.graphs and PAGED_ATTENTION.name in names)


def _works(kernel: Kernel[..., Any], placement: "Placement") -> bool:
    try:
        for dtype in {placement.dtype, placement.as_fp32.dtype}:
            for arguments in kernel.examples(RandomTensors(placement.device, dtype)):
                kernel.compare(arguments, dtype)
    except torch.AcceleratorError:  # The device is lost, so the reference could not run either.
        raise
    except Exception as error:  # Triton, its C compiler and ptxas share no error class.
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        log.warning("The %s kernel failed its check, so slower torch code runs. %.500s", kernel.name, cause)
        return False
    return True
