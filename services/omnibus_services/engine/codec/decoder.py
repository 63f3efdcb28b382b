"""Defines how the speech engine turns frames into audio, whichever way a codec streams."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus_services.engine.loading.device import check_finite
from omnibus_services.runtime.jobs import Call, Listener

CodecFrame = NDArray[np.float32]  # A frame holds one code for each codebook, or a latent vector.


@dataclass(frozen=True)
class CodecState:
    """A stream starts from silence with this. Each codec's subclass adds what continues earlier audio."""

    frames: int = 0  # This many frames precede the stream.
    seed: int | None = field(default=None, kw_only=True)  # The engine sets this to the utterance's.


class DecoderStream(ABC):
    """Holds the frames of one utterance on their way to audio."""

    def __init__(self, listener: Listener, first_chunk: int, frame_seconds: float) -> None:
        self.ready = False  # If true, the job should run `take`.
        self.ended = False
        self.frames: list[CodecFrame] = []
        self.decoded = 0  # This many of `frames` have been through the codec.
        self.listener = listener
        self._first_chunk = first_chunk
        self._frame_seconds = frame_seconds

    def add(self, frames: Sequence[CodecFrame]) -> None:
        self.frames += frames

    def end(self) -> None:
        """Mark that no more frames will come, before that step's `decode_due`."""
        self.ended = self.ready = True

    @abstractmethod
    def take(self) -> Generator[Call, Any, Samples | None]:
        """Return the audio that is ready, and leave `ready` set if more is. Raises if decoding failed."""

    @property
    def is_newcomer(self) -> bool:
        """Leading silence is trimmed, so a listener may still wait after the first chunk."""
        return self.listener.underrun_at is None

    def seconds(self, frames: int) -> float:
        """Return how long the listener takes to play some frames."""
        return frames * self._frame_seconds / self.listener.speed

    def fills_chunk(self, frames: int, longest: int) -> bool:
        """Long chunks are cheaper, so a chunk grows until it is half of the listener's buffer."""
        if not self.decoded or self.is_newcomer:
            return frames >= self._first_chunk
        return frames >= longest or 2 * self.seconds(frames) >= self.listener.buffered_seconds


class Decoder(Protocol):
    sample_rate: int
    min_first_chunk: int  # Fewer audible frames than this would leave a gap before the second chunk.

    @property
    def frame_samples(self) -> float: ...

    def open(self, slot: int, codec_state: CodecState, listener: Listener, first_chunk: int) -> DecoderStream:
        """Start a stream, whose first chunk has at least `first_chunk` frames."""

    def decode_due(self, streams: Sequence[DecoderStream]) -> None:
        """Run once in each decode step, after its frames are added. A failure is kept for `take` to raise."""


def join_chunks(chunks: Sequence[Samples]) -> Samples | None:
    return check_finite(np.concatenate(chunks), "Serve it in a wider --dtype.") if chunks else None
