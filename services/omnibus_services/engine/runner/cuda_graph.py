"""Captures a step as a CUDA graph and replays it, which saves launching each kernel from Python."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class CudaGraphRunner:
    """Runs a function whose rows are independent, on a batch that is padded to the next of `buckets`.

    On other devices it runs the same padded buffers without a graph, so the padding can be tested anywhere.
    """

    @torch.inference_mode()
    def __init__(
        self, run: Callable[..., Tensor], padding: Sequence[Tensor], buckets: Sequence[int], pool: Any = None
    ) -> None:
        """`padding` has one row of each input. Graphs that never run at once can share a `pool`."""
        self._run = run
        self._padding = padding
        self.pool = pool
        self._buckets = sorted(buckets)
        self._inputs = [tensor.repeat_interleave(self._buckets[-1], dim=0) for tensor in padding]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        if padding[0].is_cuda:
            self.pool = pool or torch.cuda.graph_pool_handle()
            for size in reversed(self._buckets):  # The smaller graphs reuse the memory of the largest.
                self._run_padded(size)  # Libraries initialise on first use, which cannot be captured.
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=self.pool):
                    self._graphs[size] = graph, self._run_padded(size)

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        rows = len(inputs[0])
        size = self._buckets[bisect_left(self._buckets, rows)]
        for buffer, tensor, padding_row in zip(self._inputs, inputs, self._padding, strict=True):
            buffer[:rows].copy_(tensor, non_blocking=True)
            if rows < size:  # A row left from an earlier step would write to its sequence again.
                buffer[rows:size] = padding_row
        if not self._graphs:
            return self._run_padded(size)[:rows]
        graph, output = self._graphs[size]
        graph.replay()
        return output[:rows].clone()

    def _run_padded(self, size: int) -> Tensor:
        return self._run(*(buffer[:size] for buffer in self._inputs))


def doubling_buckets(first: int, last: int) -> list[int]:
    return [*(first << power for power in range(last.bit_length()) if first << power < last), last]
