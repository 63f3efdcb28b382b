"""Rewrites long convolutions as products of spectra, by the overlap-save method.

The signal is cut into short overlapping tiles, so each Fourier transform is a small matrix. A kernel of 11
taps then takes 2.5 multiplications for each pair of channels, and its weights take three times the memory.
"""

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from omnibus_services.tts.graphs.graph import Graph, attribute

# With fewer taps or channels, the transforms cost more than they save.
_MIN_TAPS, _MIN_CHANNELS = 7, 128

Matrix = NDArray[np.float32]


def use_fourier_convolutions(graph: Graph) -> Graph:
    return graph.rewrite(_rule)


def _rule(graph: Graph, node: NodeProto) -> str | None:
    if node.op_type != "Conv" or len(node.input) < 3 or not graph.weights.keys() >= set(node.input[1:]):
        return None
    weight, bias = (graph.weights[name] for name in node.input[1:])
    (outputs, inputs, taps), (dilation,) = weight.shape, attribute(node, "dilations", [1])
    pad = dilation * (taps - 1) // 2
    is_plain = attribute(node, "strides", [1]) == [1] and attribute(node, "group", 1) == 1
    if not is_plain or attribute(node, "pads") != [pad, pad] or taps % 2 == 0:
        return None
    if taps < _MIN_TAPS or min(inputs, outputs) < _MIN_CHANNELS:
        return None
    size = -(-2 * taps // 8) * 8
    hop = size - taps + 1
    forward, of_kernel, inverse = _transforms(size, taps)

    length = graph.add("Shape", node.input[0], start=2)
    tiles = graph.add("Div", graph.add("Add", length, hop * dilation - 1), hop * dilation)
    spare = graph.add(
        "Sub", graph.add("Mul", graph.add("Add", tiles, 1), hop * dilation), graph.add("Add", length, pad)
    )
    signal = graph.add("Pad", node.input[0], graph.add("Concat", [0, 0, pad, 0, 0], spare, axis=0))
    if dilation > 1:  # Each phase of the dilation is a signal of its own.
        signal = graph.add("Transpose", graph.add("Reshape", signal, [inputs, -1, dilation]), perm=[0, 2, 1])
    hops = graph.add("Reshape", signal, [inputs * dilation, -1, hop])
    overlaps = graph.add("Slice", hops, [1, 0], [2**31, taps - 1], [1, 2])
    signal = graph.add("Concat", graph.add("Slice", hops, [0], [-1], [1]), overlaps, axis=2)

    spectra = graph.add("Gemm", forward, graph.add("Reshape", signal, [-1, size]), transB=1)
    kernels = (of_kernel @ weight.reshape(-1, taps).T).reshape(-1, outputs, inputs)
    spectra = graph.add("MatMul", kernels, graph.add("Reshape", spectra, [len(kernels), inputs, -1]))
    signal = graph.add("Gemm", graph.add("Reshape", spectra, [len(kernels), -1]), inverse, transA=1)

    if dilation > 1:
        signal = graph.add("Transpose", graph.add("Reshape", signal, [outputs, dilation, -1]), perm=[0, 2, 1])
    signal = graph.add("Slice", graph.add("Reshape", signal, [1, outputs, -1]), [0], length, [2])
    return graph.add("Add", signal, bias[:, None])


def _transforms(size: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    """Return the transforms of a tile, of a kernel and of their product, with a row for each real product.

    The first and last frequencies are real. The others take three real products, by Gauss's method:
    (a + bi)(c + di) = (a + b)c - b(c + d) + ((a + b)c + a(d - c))i.
    """
    basis, unit = np.fft.rfft(np.eye(size)).T, np.eye(size // 2 + 1)
    a, b, c, d = basis.real, basis.imag, basis.real[:, :taps], -basis.imag[:, :taps]
    real, imaginary = (np.fft.irfft(each)[:, : size - taps + 1] for each in (unit, 1j * unit))
    forward = np.concatenate([a + b, a[1:-1], b[1:-1]], dtype=np.float32)
    of_kernel = np.concatenate([c, (d - c)[1:-1], (c + d)[1:-1]], dtype=np.float32)
    inverse = np.concatenate([real + imaginary, imaginary[1:-1], -real[1:-1]], dtype=np.float32)
    return forward, of_kernel, inverse
