"""Captures a step as a CUDA graph and replays it, which saves launching each kernel from Python."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


class GraphPool:
    """Holds the memory and the capture stream of graphs that never run at once, and are freed together.

    torch's own capture stream stays on the first GPU that captured. And freeing a graph may free its stream's
    cuBLAS workspace, which any other model's graphs on that stream would go on using.
    """

    def __init__(self, device: torch.device) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class CudaGraphRunner:
    """Runs a function whose rows are independent, on a batch that is padded to the next of `buckets`.

    On other devices it runs the same padded buffers without a graph, so the padding can be tested anywhere.
    """

    @torch.inference_mode()
    def __init__(
        self,
        run: Callable[..., Tensor],
        padding: Sequence[Tensor],
        buckets: Sequence[int],
        pool: GraphPool | None = None,
    ) -> None:
        """`padding` has one row of each input. Graphs that never run at once can share a `pool`."""
        self._run = run
        self._padding = padding
        self.pool = pool
        self._buckets = sorted(buckets)
        self._inputs = [tensor.repeat_interleave(self._buckets[-1], dim=0) for tensor in padding]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        if padding[0].is_cuda:
            self.pool = pool or GraphPool(padding[0].device)
            self._capture(self.pool)

    def _capture(self, pool: GraphPool) -> None:
        stream = pool.stream
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream), _collection_paused():
            for size in reversed(self._buckets):  # The smaller graphs reuse the memory of the largest.
                # Libraries initialise on their first use of a stream, which cannot be captured.
                self._run_padded(size)
                graph = torch.cuda.CUDAGraph()
                # In the default mode, a call to CUDA from any other thread would void the capture.
                with torch.cuda.graph(graph, pool.handle, stream, capture_error_mode="thread_local"):
                    self._graphs[size] = graph, self._run_padded(size)
        torch.cuda.current_stream(stream.device).wait_stream(stream)

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        rows = len(inputs[0])
        size = self._buckets[bisect_left(self._buckets, rows)]
        for buffer, tensor, padding_row in zip(self._inputs, inputs, self._padding, strict=True):
            buffer[:rows].copy_(tensor, non_blocking=True)
            if rows < size:  # A row left from an earlier step would write to its sequence again.
                buffer[rows:size] = padding_row
        if not self._graphs:  # The output may be a view of the buffers, which the next call overwrites.
            return self._run_padded(size)[:rows].clone()
        graph, output = self._graphs[size]
        graph.replay()
        return output[:rows].clone()

    def _run_padded(self, size: int) -> Tensor:
        return self._run(*(buffer[:size] for buffer in self._inputs))


@contextmanager
def _collection_paused() -> Iterator[None]:
    """The collector may free an earlier model's graph, and doing so during a capture voids it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def batch_buckets(last: int) -> list[int]:
    """Return 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, so that under a third of any batch is padding."""
    powers = doubling_buckets(1, last)
    return sorted({*powers, *(size * 3 // 2 for size in powers if 8 <= size < last * 2 / 3)})


def doubling_buckets(first: int, last: int) -> list[int]:
    return [*(first << power for power in range(last.bit_length()) if first << power < last), last]
