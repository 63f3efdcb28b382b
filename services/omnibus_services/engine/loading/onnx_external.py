"""Declares the weights that `open_session` gets beside a model. Opening a finished model needs no onnx."""

from typing import Any

from numpy.typing import NDArray
from onnx import TensorProto, helper


def external_tensor(name: str, weight: NDArray[Any]) -> TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
    tensor = TensorProto(name=name, dims=weight.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="memory")
    return tensor
