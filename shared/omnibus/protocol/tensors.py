"""Tensors on the wire: a plain map of dtype, shape and little-endian bytes."""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, PlainSerializer, PlainValidator


class PackedTensor(BaseModel):
    """An array in row-major order, little-endian."""

    dtype: Literal["float32", "float16", "float64", "int16", "int32", "int64", "int8", "uint8", "bool"]
    shape: list[NonNegativeInt] = Field(max_length=32)
    data: bytes


def _to_array(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value
    packed = PackedTensor.model_validate(value)
    return np.frombuffer(packed.data, np.dtype(packed.dtype).newbyteorder("<")).reshape(packed.shape)


def _to_map(array: NDArray[Any]) -> dict[str, Any]:
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": data}


Tensor = Annotated[
    NDArray[Any], PlainValidator(_to_array, json_schema_input_type=PackedTensor), PlainSerializer(_to_map)
]
