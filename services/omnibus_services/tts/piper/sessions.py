"""Implements Piper's onnxruntime sessions, and the arena of scratch memory that all voices share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from omnibus_services.engine.loading.onnx_session import open_session

Tensors = dict[str, NDArray[Any]]

# This fits a medium voice's largest chunk, and is large enough that malloc returns it to the system.
_BLOCK_BYTES = 64 << 20
_ZEROS = """
<ir_version: 8, opset_import: ["": 15]>
zeros (int64[1] count) => (float[N] filled) { filled = ConstantOfShape(count) }
"""


class PiperSession:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._arena = _shared_arena()
        self._session = _open(model)
        self._inputs = [value.name for value in model.graph.input]
        self._outputs = [value.name for value in model.graph.output]

    def run(self, tensors: Tensors) -> Tensors:
        inputs = {name: tensors[name] for name in self._inputs}
        with self._arena.in_use():
            # A result left in the arena would hold its whole block.
            results = [result.copy() for result in self._session.run(None, inputs)]
        return dict(zip(self._outputs, results, strict=True))


class _Arena:
    """The arena shrinks to its first block when it is idle. By default it would keep its peak size."""

    def __init__(self) -> None:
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
        self._zeros = _open(onnx.parser.parse_model(_ZEROS))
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


_shared_arena = cache(_Arena)


def _open(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    # One thread for each job gives more throughput than all the cores for one job.
    return open_session(model.SerializeToString(), threads=1, config={"session.use_env_allocators": "1"})
