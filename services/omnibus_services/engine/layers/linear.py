"""Implements linear layers. Decoding is memory-bound, so on a CPU their weights are packed as float16."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from omnibus_services.engine.loading.device import Placement

Linear = Callable[[Tensor], Tensor]


def linear(weight: Tensor, bias: Tensor | None, placement: Placement) -> Linear:
    """Build a linear layer. Packed weights are summed in float32, so rows stay independent of their batch."""
    weight = placement.put(weight).contiguous()
    bias = None if bias is None else placement.put(bias)
    if not placement.packed:
        return partial(torch.nn.functional.linear, weight=weight, bias=bias)
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    run = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda hidden: run(hidden, packed)
