"""Keeps a checkpoint's 8-bit graphs on disk, since quantizing takes longer than the rest of loading."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path

import onnxruntime
from safetensors import numpy as safetensors

from omnibus_services.disk_cache import cached_folder
from omnibus_services.engine.cpu.graph import Graph, open_graph
from omnibus_services.engine.loading.weights import Weights

# A smaller checkpoint is quantized at once, and a larger one would take gigabytes of the user's disk.
CACHED_BYTES = range(100 * 10**6, 2 * 10**9)


def open_cached(
    weights: Weights, key: object, write: Callable[[], tuple[Graph, list[str]]]
) -> onnxruntime.InferenceSession:
    """`write` returns a graph and its outputs. The repr of `key` has all that it reads besides `weights`."""
    origins = weights.origins()
    files = sorted({file for file, _ in origins.values()})
    if sum(file.stat().st_size for file in files) not in CACHED_BYTES:
        graph, outputs = write()
        return graph.open(outputs)

    def make(folder: Path) -> None:
        unused = weights.unused
        graph, outputs = write()
        (folder / "model.onnx").write_bytes(graph.serialize(outputs))
        (folder / "weights.safetensors").write_bytes(safetensors.save(graph.weights))
        (folder / "taken.json").write_text(json.dumps(sorted(unused - weights.unused)))

    recipe = sorted(Path(__file__).parent.glob("*.py"))
    recipe += [Path(inspect.getfile(Weights)), Path(inspect.getfile(write))]
    with cached_folder("graphs", files, recipe, make, repr((key, origins))) as folder:
        weights.mark_taken(json.loads((folder / "taken.json").read_bytes()))
        arrays = safetensors.load_file(folder / "weights.safetensors")
        return open_graph((folder / "model.onnx").read_bytes(), arrays)
