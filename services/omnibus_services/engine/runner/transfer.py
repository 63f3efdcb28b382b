"""Moves a pass's inputs to the device and its outputs back, without making the host wait for the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class InputLayout:
    """Packs named inputs into one record for each row, so that a pass needs only one copy to the device."""

    def __init__(self, padding: Mapping[str, Any]) -> None:
        """`padding` has each input's value in a padding row, which also gives its shape and dtype."""
        values = {name: np.asarray(value) for name, value in padding.items()}
        fields = np.dtype([(name, value.dtype, value.shape) for name, value in values.items()], align=True)
        self.padding: NDArray[np.void] = np.array([tuple(values.values())], fields)
        self._views = {
            name: (fields[name].itemsize, fields.fields[name][1], torch.tensor(value).dtype, value.shape)  # type: ignore[index]
            for name, value in values.items()
        }

    def records(self, count: int) -> NDArray[np.void]:
        """Return padding rows, to be filled in by name."""
        return self.padding.repeat(count)

    def pack(self, records: NDArray[np.void], device: torch.device) -> Tensor:
        """Return the records as [rows, bytes] on the host, ready for a copy to `device`."""
        return pinned(records.view(np.uint8).reshape(len(records), -1), device)

    def unpack(self, packed: Tensor) -> dict[str, Tensor]:
        """Return each input as a view of `packed`."""
        return {
            name: packed[:, offset : offset + size].view(dtype).view(len(packed), *shape)
            for name, (size, offset, dtype, shape) in self._views.items()
        }


def pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """Only a copy from pinned memory is asynchronous. torch reuses that memory once the copy is done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return pinned(array, device).to(device, non_blocking=True)


class Download:
    """Starts copying a tensor to the host. Work that is launched after this does not delay `result`."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._copied = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def result(self) -> NDArray[Any]:
        if self._copied:
            self._copied.synchronize()
        return self._tensor.numpy()
