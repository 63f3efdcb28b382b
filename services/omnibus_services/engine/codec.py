"""Turns the frames of many streams into sound, each from where it stopped."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.engine.graphs import Replayed, doubling
from omnibus_services.engine.history import History

Frame = NDArray[np.float32]  # codes or latents

# Frames in one pass, of all rows. A CPU is fastest while they fit its caches; a GPU only needs the memory.
_CPU_FRAMES, _GPU_FRAMES = 8, 256
_LONGEST_CHUNK_SECONDS = 1.28


class Codec(Protocol):
    history: History
    sample_rate: int
    frame_samples: int
    frame_width: int

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        """[rows, time, frame_width] to [rows, samples]. `starts` counts each row's frames so far."""


@dataclass(frozen=True)
class Primed:
    """A codec's state after some frames, from which others follow without a seam."""

    tails: Sequence[Tensor] = ()
    frames: int = 0


@dataclass(eq=False)
class Stream:
    slot: int
    decoded: int
    pending: list[Frame] = field(default_factory=list)
    sound: list[Samples] = field(default_factory=list)


class Decoding:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._history = history = codec.history
        self._device = history.placement.device
        self.frame_seconds = codec.frame_samples / codec.sample_rate
        self._most = _CPU_FRAMES if self._device.type == "cpu" else _GPU_FRAMES
        longest = min(self._most, round(_LONGEST_CHUNK_SECONDS / self.frame_seconds))
        self.chunks = doubling(1, longest)  # in frames; any other length is decoded as a sum of these
        self._replayed: dict[int, Replayed] = {}
        if history.placement.graphs:
            pool = None
            for size in reversed(self.chunks):
                row = (
                    torch.tensor([history.spare_slot]),
                    torch.tensor([0]),
                    torch.zeros(1, size, codec.frame_width),
                )
                buckets = doubling(1, min(history.spare_slot, self._most // size))
                self._replayed[size] = Replayed(
                    codec.decode, [t.to(self._device) for t in row], buckets, pool
                )
                pool = self._replayed[size].pool

    def begin(self, slot: int, primed: Primed) -> Stream:
        self._history.restore(slot, primed.tails)
        return Stream(slot, primed.frames)

    def state(self, stream: Stream) -> Primed:
        return Primed(self._history.saved(stream.slot), stream.decoded)

    @torch.inference_mode()
    def flush(self, streams: Sequence[Stream]) -> None:
        """Moves all that is `pending` to `sound`."""
        for size in reversed(self.chunks):
            while group := [stream for stream in streams if len(stream.pending) >= size][
                : self._most // size
            ]:
                for stream, samples in zip(group, self._decode(group, size), strict=True):
                    stream.sound.append(samples)
                    stream.decoded += size
                    del stream.pending[:size]

    def _decode(self, streams: list[Stream], size: int) -> Samples:
        inputs = (
            torch.tensor([stream.slot for stream in streams]),
            torch.tensor([stream.decoded for stream in streams]),
            torch.from_numpy(np.array([stream.pending[:size] for stream in streams])),
        )
        if self._replayed:
            sound = self._replayed[size](*inputs)
        else:
            sound = self._codec.decode(*(tensor.to(self._device) for tensor in inputs))
        return sound.float().cpu().numpy()
