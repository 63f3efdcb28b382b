"""The rewritten convolutions, against the same graph as it is written."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from omnibus_services.tts.graphs.convolutions import use_direct_kernels
from omnibus_services.tts.graphs.fourier import use_fourier_convolutions
from omnibus_services.tts.graphs.graph import Graph


def vocoder():
    """It has each kind of convolution that is rewritten, and one that is left."""
    random = np.random.default_rng(0)
    graph = Graph([], {}, [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 16, None])], [], 17)

    def conv(operator, signal, shape, **attributes):
        weight, bias = random.normal(0, 0.2, shape), random.normal(0, 0.2, 16)
        return graph.add(operator, signal, weight.astype("f"), bias.astype("f"), **attributes)

    x = conv("ConvTranspose", "x", (16, 16, 8), strides=[4], pads=[2, 2])
    y = conv("Conv", graph.add("LeakyRelu", x, alpha=0.1), (16, 16, 7), dilations=[3], pads=[9, 9])
    y = conv("Conv", graph.add("LeakyRelu", y, alpha=0.2), (16, 16, 1))
    x = graph.add("Relu", graph.add("Div", graph.add("Add", x, y), np.float32(3)))
    x = conv("ConvTranspose", x, (16, 1, 3), strides=[2], pads=[1, 1], output_padding=[1], group=16)
    x = conv("Conv", x, (16, 1, 3), pads=[1, 1], group=16)
    graph.outputs = [conv("Conv", x, (16, 16, 4), strides=[2], pads=[1, 1])]
    return graph


def assert_same_at_any_length(graph, rewritten, channels):
    written, rewritten = graph.open(1, {}), rewritten.open(1, {})
    for length in (1, 2, 37, 70, 96):
        inputs = {"x": np.random.default_rng(length).standard_normal((1, channels, length), np.float32)}
        (expected,), (found,) = written.run(None, inputs), rewritten.run(None, inputs)
        assert np.abs(expected).max() > 0.3
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5, strict=True)


def test_direct_kernels_give_the_same_output():
    assert_same_at_any_length(graph := vocoder(), use_direct_kernels(graph), 16)


@pytest.mark.parametrize(("taps", "dilation"), [(7, 1), (7, 3), (11, 1), (11, 5), (13, 2)])
def test_products_of_spectra_give_the_same_output(taps, dilation):
    random, pad = np.random.default_rng(0), dilation * (taps // 2)
    graph = Graph([], {}, [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 128, None])], [], 17)
    weight, bias = (random.normal(0, 0.02, shape).astype("f") for shape in ((136, 128, taps), 136))
    graph.outputs = [graph.add("Conv", "x", weight, bias, dilations=[dilation], pads=[pad, pad])]
    rewritten = use_fourier_convolutions(graph)
    assert "Conv" not in {node.op_type for node in rewritten.nodes}
    assert_same_at_any_length(graph, rewritten, 128)
