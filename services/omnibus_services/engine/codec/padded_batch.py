"""Runs a network that keeps no state, such as a flow's solver step, on several streams in one batch."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.pass_timer import timed
from omnibus_services.runtime.jobs import Batched, Call

# A call has at most this many positions over all rows, unless one row has more.
_CPU_POSITIONS, _GPU_POSITIONS = 1024, 8192


class BatchedByLength:
    """Batches calls whose lengths are within a factor of two, so that little of a batch is padding."""

    def __init__(self, run: Callable[[list[Any]], Sequence[Any]], placement: Placement) -> None:
        """`run` must keep no state, so that a batch that runs out of memory can be retried call by call."""
        most = _CPU_POSITIONS if placement.device.type == "cpu" else _GPU_POSITIONS
        self._operations = [Batched(run, most >> bits, stateless=True) for bits in range(most.bit_length())]

    def call(self, argument: Any, length: int, key: Any = None) -> Call:
        return Call(self._operations[min(length.bit_length(), len(self._operations) - 1)], argument, key)


class PaddedBatch:
    """Pads each input with zeros along its first axis, and stacks the streams. Tensors stay on the host.

    `run` takes the inputs by name, on the device, and `lengths`. It returns [rows, time, ...], and must mask
    the padding so that a row equals itself alone.
    """

    def __init__(self, run: Callable[..., Tensor], placement: Placement, name: str) -> None:
        """`name` is that of the pass in `omnibus check`."""
        self._run, self._device = run, placement.device
        self._batches = BatchedByLength(lambda rows: self._run_rows(rows, name), placement)

    def __call__(self, length: int, **inputs: Tensor) -> Generator[Call, Any, Tensor]:
        """Return the first `length` positions of this stream's output. Use it with `yield from` in a job."""
        output: Tensor = yield self._batches.call(inputs | {"lengths": torch.tensor(length)}, length)
        return output[:length]

    @timed("{1}")
    @torch.inference_mode()
    def _run_rows(self, rows: list[dict[str, Tensor]], name: str) -> Sequence[Tensor]:
        inputs = {name: _stack([row[name] for row in rows]).to(self._device) for name in rows[0]}
        return self._run(**inputs).cpu().unbind()


def _stack(rows: list[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) if rows[0].ndim else torch.stack(rows)
