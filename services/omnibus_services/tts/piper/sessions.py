"""Implements Piper's onnxruntime sessions, and the arena of scratch memory that all voices share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from omnibus_services.engine.loading.onnx_session import RunOptions, open_session

Tensors = dict[str, NDArray[Any]]

# This fits a medium voice's lone request, and is large enough that malloc returns it to the system.
_BLOCK_BYTES = 48 << 20


class PiperSession:
    def __init__(self, model: Path, arena: "Arena", threads: int = 1) -> None:
        self._arena = arena
        self._session = _open(model, threads)
        self._inputs = [value.name for value in self._session.get_inputs()]
        self.outputs: list[str] = [value.name for value in self._session.get_outputs()]

    def run(self, tensors: Tensors, options: RunOptions | None = None) -> Tensors:
        inputs = {name: tensors[name] for name in self._inputs}
        with self._arena.in_use():
            # A result left in the arena would hold its whole block.
            results = [result.copy() for result in self._session.run(None, inputs, options)]
        return dict(zip(self.outputs, results, strict=True))


class Arena:
    """The arena shrinks to its first block when it is idle. By default it would keep its peak size."""

    _shared: "Arena | None" = None

    @classmethod
    def shared(cls, zeros: Path) -> "Arena":
        """`zeros` is a model that returns `count` zeros."""
        cls._shared = cls._shared or cls(zeros)
        return cls._shared

    def __init__(self, zeros: Path) -> None:
        kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
        sizes = {"initial_chunk_size_bytes": _BLOCK_BYTES, "initial_growth_chunk_size_bytes": _BLOCK_BYTES}
        onnxruntime.create_and_register_allocator(
            onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory), onnxruntime.OrtArenaCfg(sizes)
        )
        self._runs = 0
        self._lock = threading.Lock()
        self._shrink = onnxruntime.RunOptions()
        self._shrink.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        # Only a run can reach the arena. This one fills the block, so no request waits for page faults.
        self._zeros = _open(zeros)
        self._zeros.run(None, {"count": np.array([_BLOCK_BYTES // 4])})

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            self._runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._runs -= 1
                if not self._runs:  # The result is empty, since even one number could hold a block.
                    self._zeros.run(None, {"count": np.array([0])}, self._shrink)


def _open(model: Path, threads: int = 1) -> onnxruntime.InferenceSession:
    # Threads that spun would take the cores from other jobs.
    return open_session(
        model, threads, {"session.use_env_allocators": "1", "session.intra_op.allow_spinning": "0"}
    )
