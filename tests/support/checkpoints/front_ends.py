"""Small ONNX networks with the inputs and outputs of the published speaker encoder and speech tokenizer."""

import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.checkpoints.layouts import drawn


def _save(path, nodes, inputs, output, weight):
    described = [helper.make_tensor_value_info(*each) for each in (*inputs, output)]
    weights = [numpy_helper.from_array(drawn(path.name, weight).bfloat16().float().numpy(), "weight")]
    graph = helper.make_graph(nodes, path.stem, described[:-1], described[-1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def speaker_encoder(path):
    nodes = [
        helper.make_node("MatMul", ["input", "weight"], ["wide"]),
        helper.make_node("Tanh", ["wide"], ["bent"]),
        helper.make_node("ReduceMean", ["bent"], ["output"], axes=[1], keepdims=0),
    ]
    _save(
        path,
        nodes,
        [("input", TensorProto.FLOAT, [1, "time", 80])],
        ("output", TensorProto.FLOAT, [1, 192]),
        (80, 192),
    )


def speech_tokenizer(path, tokens):
    nodes = [
        helper.make_node("Conv", ["feats", "weight"], ["scores"], strides=[4]),
        helper.make_node("ArgMax", ["scores"], ["indices"], axis=1, keepdims=0),
    ]
    inputs = [("feats", TensorProto.FLOAT, [1, 128, "time"]), ("feats_length", TensorProto.INT32, [1])]
    _save(path, nodes, inputs, ("indices", TensorProto.INT64, [1, "tokens"]), (tokens, 128, 4))
