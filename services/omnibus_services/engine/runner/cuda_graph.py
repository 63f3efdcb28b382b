"""Replays a step as a CUDA graph, which spares Python's launch of each kernel."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Replayed:
    """A function of tensors whose rows are independent. A batch is padded to the next of `buckets`.

    Off CUDA the same padded buffers are run without a graph, which is how that path is tested anywhere.
    """

    @torch.inference_mode()
    def __init__(
        self, run: Callable[..., Tensor], row: Sequence[Tensor], buckets: Sequence[int], pool: Any = None
    ) -> None:
        """`row` is one row of each input, to pad with. Graphs that never run at once can share a `pool`."""
        self._run = run
        self._row = row
        self.pool = pool
        self._buckets = sorted(buckets)
        self._inputs = [tensor.repeat_interleave(self._buckets[-1], dim=0) for tensor in row]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        if row[0].is_cuda:
            self.pool = pool or torch.cuda.graph_pool_handle()
            for size in reversed(self._buckets):  # the largest first, so that the others fit in its memory
                self._run_padded(size)  # libraries set themselves up on first use, which no graph can hold
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=self.pool):
                    self._graphs[size] = graph, self._run_padded(size)

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        rows = len(inputs[0])
        size = self._buckets[bisect_left(self._buckets, rows)]
        for buffer, tensor, padding in zip(self._inputs, inputs, self._row, strict=True):
            buffer[:rows] = tensor
            if rows < size:  # a row left from an earlier step would write to its sequence again
                buffer[rows:size] = padding
        if not self._graphs:
            return self._run_padded(size)[:rows]
        graph, output = self._graphs[size]
        graph.replay()
        return output[:rows].clone()

    def _run_padded(self, size: int) -> Tensor:
        return self._run(*(buffer[:size] for buffer in self._inputs))


def doubling(first: int, last: int) -> list[int]:
    return [*(first << power for power in range(last.bit_length()) if first << power < last), last]
