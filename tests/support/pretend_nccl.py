"""Ranks on pretend GPUs, whose collectives go over gloo. As a program, this is a follower on one.

Each collective is one of torch's operators here, so that a graph records it and a replay repeats it.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from omnibus_services.engine.parallel import follower, leader
from tests.support.pretend_cuda import gpu_of, pretend_cuda

_GLOO = {
    name: getattr(dist, name) for name in ("init_process_group", "broadcast", "all_reduce", "all_gather")
}
_OPERATORS = torch.library.Library("pretend_nccl", "DEF")


def _operator(name, schema):
    def run(*arguments):
        tensor = next(each for each in arguments if isinstance(each, Tensor))
        assert gpu_of(tensor) == dist.get_rank(), "NCCL takes only tensors on the rank's own GPU."
        assert tensor.is_contiguous()
        _GLOO[name](*arguments)

    _OPERATORS.define(f"{name}({schema}) -> ()")
    _OPERATORS.impl(name, run, "CPU")
    return getattr(torch.ops.pretend_nccl, name).default


_COLLECTIVES = {
    "broadcast": _operator("broadcast", "Tensor(a!) tensor, int source"),
    "all_reduce": _operator("all_reduce", "Tensor(a!) tensor"),
    "all_gather": _operator("all_gather", "Tensor(a!)[] parts, Tensor tensor"),
}


def _connect(backend, device_id, **settings):
    assert (backend, device_id.index) == ("nccl", settings["rank"])
    _GLOO["init_process_group"]("gloo", **settings)


@contextmanager
def pretend_nccl():
    memories = (80e9, 80e9)
    with (
        pretend_cuda(memories) as machine,
        patch.multiple(dist, init_process_group=_connect, **_COLLECTIVES),
        patch.object(torch.cuda, "device_count", lambda: len(memories)),
        patch.object(leader, "FOLLOWER_MODULE", __name__),
    ):
        yield machine


if __name__ == "__main__":
    with pretend_nccl():
        follower.main()
