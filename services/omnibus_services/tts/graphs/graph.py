"""Holds an ONNX graph in a form that is cheap to cut and to rewrite. Its parts share their weights."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnxruntime import InferenceSession

from omnibus_services.engine.loading.onnx_external import external_tensor
from omnibus_services.engine.loading.onnx_session import open_session

_MIN_OPSET = 17  # The rewrites need it, and it changes no operator of the opsets from 13 on.
_LARGE_TENSOR = 1024  # Those with fewer values stay in the graph, since some are needed to infer its shapes.
_numbers = count()


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return attributes(node).get(name, default)


@dataclass
class Graph:
    nodes: list[NodeProto]  # ONNX requires these to be in topological order.
    weights: dict[str, NDArray[Any]]  # These are all the constants.
    inputs: list[ValueInfoProto]
    outputs: list[str]
    opset: int

    def __post_init__(self) -> None:
        self._producers = {name: node for node in self.nodes for name in node.output}

    @classmethod
    def of(cls, model: ModelProto) -> "Graph":
        """Copy a model. Any of its own messages would keep the whole file in memory."""
        weights, nodes = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}, []
        for node in model.graph.node:
            if node.op_type == "Constant" and (value := attribute(node, "value")):
                weights[node.output[0]] = numpy_helper.to_array(value)
            elif node.op_type == "Identity" and node.input[0] in weights:
                weights[node.output[0]] = weights[node.input[0]]
            else:
                nodes.append(NodeProto.FromString(node.SerializeToString()))
        inputs = [ValueInfoProto.FromString(value.SerializeToString()) for value in model.graph.input]
        opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        return cls(nodes, weights, inputs, [value.name for value in model.graph.output], opset)

    def producer(
        self, name: str, operator: str | None = None, through: Collection[str] = ()
    ) -> NodeProto | None:
        """Return the node that makes a tensor, if it is an `operator`. This passes `through` the others."""
        node = self._producers.get(self.origin(name, through))
        return node if node and operator in (None, node.op_type) else None

    def origin(self, name: str, through: Collection[str]) -> str:
        """Follow the first inputs of these operators back from a tensor, and return the last one."""
        while (node := self._producers.get(name)) and node.op_type in through:
            name = node.input[0]
        return name

    def downstream(self, sources: Iterable[str]) -> set[str]:
        reached = set(sources)
        for node in self.nodes:
            if reached.intersection(node.input):
                reached.update(node.output)
        return reached

    def part(self, boundary: Sequence[str], outputs: Sequence[str]) -> "Graph":
        """Return what computes `outputs` from the graph's inputs and from `boundary`, of float tensors."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output).difference(boundary):
                needed.update(node.input)
                nodes.append(node)
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, None]) for name in boundary
        ]
        return Graph(
            nodes[::-1],
            {name: weight for name, weight in self.weights.items() if name in needed},
            [value for value in (*inputs, *self.inputs) if value.name in needed],
            list(outputs),
            self.opset,
        )

    def rewrite(self, rule: Callable[["Graph", NodeProto], str | None]) -> "Graph":
        """Return a copy in which `rule` has seen each node, and without what is then unused.

        The rule may add nodes to the copy, and return the tensor that replaces the node's output.
        """
        copy = replace(self, nodes=[], weights=dict(self.weights))
        for node in self.nodes:
            result = rule(copy, node)
            copy._append(helper.make_node("Identity", [result], node.output) if result else node)
        return copy.part([], self.outputs)

    def add(self, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Append a node, and return its output. An input that is not a name becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"omnibus/{operator}{next(_numbers)}"
        self._append(helper.make_node(operator, names, [output], **attributes))
        return output

    def open(self, threads: int, config: Mapping[str, str]) -> InferenceSession:
        """The large weights are passed beside the model, since a session keeps the bytes that it is given."""
        large = {name: each for name, each in self.weights.items() if each.size >= _LARGE_TENSOR}
        return open_session(self.serialize(external=large), threads, config, large)

    def serialize(self, external: Collection[str] = ()) -> bytes:
        tensors = [
            external_tensor(name, weight) if name in external else numpy_helper.from_array(weight, name)
            for name, weight in self.weights.items()
        ]
        outputs = [ValueInfoProto(name=name) for name in self.outputs]
        model = helper.make_model_gen_version(
            helper.make_graph(self.nodes, "part", self.inputs, outputs, tensors),
            opset_imports=[helper.make_opsetid("", max(self.opset, _MIN_OPSET))],
        )
        return bytes(model.SerializeToString())

    def _append(self, node: NodeProto) -> None:
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.output, node))

    def _constant(self, value: ArrayLike) -> str:
        name = f"omnibus/constant{next(_numbers)}"
        self.weights[name] = np.asarray(value, order="C")
        return name
