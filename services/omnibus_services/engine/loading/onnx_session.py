"""Opens onnxruntime sessions on the CPU. It imports no torch, since some families run without it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray


class RunOptions(onnxruntime.RunOptions):  # type: ignore[misc]
    """A job gives these to its runs, and `abort` to their calls, so that cancelling it frees the cores."""

    def abort(self) -> None:
        """Make the current run fail after its current operator, and every later run at once."""
        self.terminate = True


def open_session(
    model: Path | bytes,
    threads: int,
    config: Mapping[str, str] | None = None,
    weights: Mapping[str, NDArray[Any]] | None = None,
) -> onnxruntime.InferenceSession:
    """`model` is an ONNX file or its bytes, and `config` holds onnxruntime's session config entries.

    `weights` are those that the model names as external.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # With memory patterns, a session keeps a plan for every input length that it has seen.
    options.enable_mem_pattern = False
    # A failed run raises anyway, and onnxruntime would also log every cancelled run as an error.
    options.log_severity_level = 4
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    if weights:
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(weight) for weight in weights.values()]
        options.add_external_initializers(list(weights), values)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class OnnxEncoder:
    """Runs a small ONNX network beside a torch model, so its threads do not spin while they are idle."""

    def __init__(self, path: Path) -> None:
        self._session = open_session(path, threads=2, config={"session.intra_op.allow_spinning": "0"})

    def __call__(self, *inputs: NDArray[Any]) -> NDArray[Any]:
        """Return the network's first output, flattened."""
        names = [each.name for each in self._session.get_inputs()]
        return np.ravel(self._session.run(None, dict(zip(names, inputs, strict=True)))[0])
