"""Implements the linear layers outside a quantized transformer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from omnibus_services.engine.loading.device import Placement

Linear = Callable[[Tensor], Tensor]


def linear(weight: Tensor, bias: Tensor | None, placement: Placement) -> Linear:
    """Packed float16 halves what a CPU reads, and unlike 8 bits it is precise enough for a codec."""
    weight = placement.put(weight).contiguous()
    bias = None if bias is None else placement.put(bias)
    if not placement.packed:
        return partial(torch.nn.functional.linear, weight=weight, bias=bias)
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    run = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda hidden: run(hidden, packed)
