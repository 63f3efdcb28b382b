"""Runs prefill and decode over the KV cache, either eagerly or as CUDA graphs."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omnibus_services.engine.kvcache.attention import CudaGraphAttention, EagerAttention
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.cuda_graph import CudaGraphRunner, doubling_buckets

# The other sequences wait while a chunk of this many tokens runs, so it is the shortest efficient size.
CPU_PREFILL_CHUNK, GPU_PREFILL_CHUNK = 128, 1024
_SHORTEST_CHUNK, _SHORTEST_LENGTH = 32, 256


class _ModelRunner:
    def __init__(
        self, run: Callable[..., Tensor], cache: KVCache, placement: Placement, padding: Sequence[Tensor]
    ) -> None:
        """`run(attention, *inputs)` must not sync with the host. `padding` has one row of each input."""
        self._run = run
        self._cache = cache
        self._device = placement.device
        self._graphs: dict[int, CudaGraphRunner] = {}  # The key is the padded context length.
        if placement.graphs:
            row = [
                tensor.to(self._device) for tensor in (*_index_tensors([cache.padding_slot], [0]), *padding)
            ]
            pool = None
            for length in reversed(doubling_buckets(_SHORTEST_LENGTH, cache.context)):
                self._graphs[length] = CudaGraphRunner(
                    partial(self._run_padded, length), row, self._buckets(length), pool
                )
                pool = self._graphs[length].pool

    def _replay(self, last_position: int, slots: list[int], positions: list[int], *inputs: Tensor) -> Tensor:
        length = min(length for length in self._graphs if length > last_position)
        return self._graphs[length](*_index_tensors(slots, positions), *inputs)

    def _buckets(self, length: int) -> list[int]:
        raise NotImplementedError

    def _run_padded(self, length: int, slots: Tensor, positions: Tensor, *inputs: Tensor) -> Tensor:
        raise NotImplementedError


class DecodeRunner(_ModelRunner):
    """Runs one decode step: one position for each of many sequences."""

    @torch.inference_mode()
    def __call__(self, slots: list[int], positions: list[int], *inputs: Tensor) -> Tensor:
        if self._graphs:
            return self._replay(max(positions), slots, positions, *inputs)
        order = np.argsort(slots)  # Adjacent slots can then share an attention call.
        attention = EagerAttention(self._cache, sorted(slots), [positions[row] for row in order])
        return self._run(attention, *(tensor[order].to(self._device) for tensor in inputs))[order.argsort()]

    def _buckets(self, length: int) -> list[int]:
        return doubling_buckets(1, self._cache.num_slots)

    def _run_padded(self, length: int, slots: Tensor, positions: Tensor, *inputs: Tensor) -> Tensor:
        return self._run(CudaGraphAttention(self._cache, slots, positions, length), *inputs)


class PrefillRunner(_ModelRunner):
    """Runs one prefill chunk: up to `chunk_size` positions of one sequence's prompt."""

    @property
    def chunk_size(self) -> int:
        return CPU_PREFILL_CHUNK if self._device.type == "cpu" else GPU_PREFILL_CHUNK

    @torch.inference_mode()
    def __call__(self, slot: int, start: int, *inputs: Tensor) -> None:
        tokens = len(inputs[0])
        if self._graphs:
            self._replay(start + tokens, [slot] * tokens, [start] * tokens, *inputs)
        else:
            attention = EagerAttention(self._cache, [slot], [start], tokens)
            self._run(attention, *(tensor[None].to(self._device) for tensor in inputs))

    def _buckets(self, length: int) -> list[int]:
        return doubling_buckets(_SHORTEST_CHUNK, min(self.chunk_size, length))

    def _run_padded(self, length: int, slots: Tensor, positions: Tensor, *inputs: Tensor) -> Tensor:
        # The padding goes after the prompt, where decoding overwrites each position before reading it.
        positions = (positions[:1] + torch.arange(len(slots), device=self._device)).clamp(max=length - 1)
        attention = CudaGraphAttention(self._cache, slots[:1], positions, length)
        return self._run(attention, *(tensor[None] for tensor in inputs))[0]


def _index_tensors(slots: list[int], positions: list[int]) -> tuple[Tensor, Tensor]:
    return torch.tensor(slots), torch.tensor(positions)[:, None]
