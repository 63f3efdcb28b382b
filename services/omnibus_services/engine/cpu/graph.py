"""Builds an ONNX graph node by node, and opens it in onnxruntime."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from omnibus_services.engine.loading.onnx_external import external_tensor
from omnibus_services.engine.loading.onnx_session import open_session

_CONTRIB = "com.microsoft"


class Graph:
    """Each value is known by its name, and the name "" leaves an optional input out."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._numbers = count()
        self._inputs: dict[str, ValueInfoProto] = {}
        self._constants: dict[bytes, TensorProto] = {}
        self.weights: dict[str, NDArray[Any]] = {}

    def input(self, name: str, dtype: int = TensorProto.FLOAT) -> str:
        self._inputs[name] = helper.make_tensor_value_info(name, dtype, None)
        return name

    def constant(self, value: ArrayLike) -> str:
        """Equal constants are stored once, so that they stay in the processor's cache."""
        tensor = numpy_helper.from_array(np.asarray(value))
        tensor = self._constants.setdefault(tensor.SerializeToString(), tensor)
        tensor.name = tensor.name or f"constant_{len(self._constants)}"
        return tensor.name

    def weight(self, tensor: torch.Tensor) -> str:
        """Weights stay outside the ONNX model, which is limited to 2 GB."""
        name = f"weight_{len(self.weights)}"
        self.weights[name] = tensor.contiguous().numpy()
        return name

    def node(self, op: str, inputs: list[str], outputs: list[str | None], **attributes: Any) -> list[str]:
        """`op` is a standard operator, or starts with "com.microsoft.". An output of None gets a new name."""
        domain, _, op = op.rpartition(".")
        names = [f"{op}_{next(self._numbers)}" if name is None else name for name in outputs]
        self._nodes.append(helper.make_node(op, inputs, names, domain=domain, **attributes))
        return names

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.node(op, list(inputs), [None], **attributes)[0]

    def choose(self, condition: str, if_true: Callable[[], str], if_false: Callable[[], str]) -> str:
        """Each function adds the nodes of one branch, and a run computes only the branch that is chosen."""
        branches = {}
        for name, write in (("then_branch", if_true), ("else_branch", if_false)):
            first = len(self._nodes)
            output = helper.make_tensor_value_info(write(), TensorProto.FLOAT, None)
            branches[name] = helper.make_graph(self._nodes[first:], name, [], [output])
            del self._nodes[first:]
        return self("If", condition, **branches)

    def reshape(self, value: str, *shape: int) -> str:
        return self("Reshape", value, self.constant(shape))

    def open(self, outputs: list[str]) -> onnxruntime.InferenceSession:
        """The session has its own copy of the weights, so this graph can then be dropped."""
        return open_graph(self.serialize(outputs), self.weights)

    def serialize(self, outputs: list[str]) -> bytes:
        external = [external_tensor(name, weight) for name, weight in self.weights.items()]
        graph = helper.make_graph(
            self._nodes,
            "graph",
            list(self._inputs.values()),
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            [*self._constants.values(), *external],
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return bytes(model.SerializeToString())


def open_graph(model: bytes, weights: dict[str, NDArray[Any]]) -> onnxruntime.InferenceSession:
    # Between passes, the cores belong to torch and to other processes.
    config = {"session.force_spinning_stop": "1"}
    return open_session(model, torch.get_num_threads(), config, weights)
