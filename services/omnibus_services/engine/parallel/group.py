"""Defines the ranks that run one model together, and the collectives between them."""

import os
import socket
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A rank waits this long for another that is still loading. Rank 0 notices one that has failed much sooner.
_TIMEOUT = timedelta(minutes=30)


class Group:
    """Every rank must make the same collectives in the same order. A group of one makes none."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def connect(self, store: Path, device: torch.device) -> None:
        """Wait for the other ranks. They meet through a file, and listen on loopback alone."""
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, socket.if_indextoname(1))
        on_cuda = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_cuda else "gloo",
            init_method=f"file://{store}",
            rank=self.rank,
            world_size=self.size,
            timeout=_TIMEOUT,
            device_id=device if on_cuda else None,
        )
        if "OMP_NUM_THREADS" not in os.environ:  # Otherwise every rank would take every core.
            torch.set_num_threads(max(1, torch.get_num_threads() // self.size))

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with rank 0's."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with its sum over the ranks."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Join the ranks' tensors along their last axis."""
        if self.size == 1:
            return tensor
        dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(self.size)], tensor)
        return torch.cat(parts, -1)

    def least(self, value: float, device: torch.device) -> float:
        if self.size == 1:
            return value
        return float(self.all_gather(torch.tensor([value], dtype=torch.float64, device=device)).min())

    def send(self, *message: Any) -> None:
        """Tell the followers what to do next. Only rank 0 has any."""

    def mirror(self, *message: Any) -> AbstractContextManager[None]:
        """Have the followers run the pass that this block runs."""
        return nullcontext()


ALONE = Group()
