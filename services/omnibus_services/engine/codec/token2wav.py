"""In place of `Decoding`, for a decoder that attends to all before it, which is too much to keep.

It goes over a stream from its start for each chunk, so chunks are whole blocks, and grow when they can.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.engine.codec.streaming import Primed, Stream
from omnibus_services.engine.loading.device import Placement
from omnibus_services.runtime.jobs import Listener

_CPU_FRAMES, _GPU_FRAMES = 512, 8192  # in one pass, of all rows


@dataclass(frozen=True)
class Stretch:
    """Frames count from the end of the reference."""

    reference: Primed
    frames: NDArray[np.float32]  # all so far
    settled: int  # how many lie in blocks that no later frame changes
    start: int  # of the sound that is wanted
    stop: int
    kept: list[Tensor] = field(default_factory=list)  # the codec's to fill, for the stream's next stretch


class BlockCodec(Protocol):
    sample_rate: int
    frame_samples: int
    block: int  # frames that attend to each other, counted from the reference's start
    ahead: int  # frames after a block that it needs
    lag: int  # frames at a block's end whose sound needs the next block

    def decode(self, stretches: Sequence[Stretch]) -> list[Samples]: ...


@dataclass(eq=False)
class _Stream(Stream):
    reference: Primed = field(default_factory=Primed)
    kept: list[Tensor] = field(default_factory=list)
    ended: bool = False


class Redecoding:
    """A stream's `pending` keeps all its frames."""

    def __init__(self, codec: BlockCodec, placement: Placement) -> None:
        self.sample_rate, self.frame_samples = codec.sample_rate, codec.frame_samples
        self._codec = codec
        self._most = _CPU_FRAMES if placement.device.type == "cpu" else _GPU_FRAMES

    def begin(self, slot: int, primed: Primed) -> _Stream:
        return _Stream(slot, 0, reference=primed)

    def end(self, stream: _Stream) -> None:
        stream.ended = True

    def state(self, stream: _Stream) -> Primed:
        return stream.reference

    def is_due(self, stream: _Stream, first_chunk: int, listener: Listener) -> bool:
        new = self._settled(stream) - self._codec.lag - stream.decoded
        if not stream.decoded:  # long enough to last until the next block
            return new >= max(first_chunk, self._codec.block // 3)
        seconds = new * self.frame_samples / self.sample_rate / listener.speed
        return new > 0 and 2 * seconds >= listener.buffered_seconds

    @torch.inference_mode()
    def flush(self, streams: Sequence[_Stream]) -> None:
        waiting = sorted((stream for stream in streams if stream.pending), key=_length, reverse=True)
        while waiting:
            rows = max(self._most // _length(waiting[0]), 1)
            group, waiting = waiting[:rows], waiting[rows:]
            stretches = list(map(self._stretch, group))
            for stream, stretch, sound in zip(group, stretches, self._codec.decode(stretches), strict=True):
                stream.decoded = stretch.stop
                stream.sound.append(sound)

    def _stretch(self, stream: _Stream) -> Stretch:
        settled = self._settled(stream)
        stop = settled if stream.ended else settled - self._codec.lag
        return Stretch(stream.reference, np.array(stream.pending), settled, stream.decoded, stop, stream.kept)

    def _settled(self, stream: _Stream) -> int:
        if stream.ended:
            return len(stream.pending)
        return (
            _length(stream) - self._codec.ahead
        ) // self._codec.block * self._codec.block - stream.reference.frames


def _length(stream: _Stream) -> int:
    return stream.reference.frames + len(stream.pending)
