"""Streams a token-to-wav decoder that attends to its whole prefix, whose state is too large to keep.

It takes the place of `StreamingDecoder`. Each chunk recomputes the stream from its start, so chunks are
whole blocks, and are as long as the listener's buffer allows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.engine.codec.streaming import CodecState, CodecStream
from omnibus_services.engine.loading.device import Placement
from omnibus_services.runtime.jobs import Listener

# One pass decodes at most this many frames over all rows.
_CPU_FRAMES, _GPU_FRAMES = 512, 8192


@dataclass(frozen=True)
class DecodeChunk:
    """Frame indexes count from the end of the reference audio."""

    reference: CodecState
    frames: NDArray[np.float32]  # These are all the frames so far.
    settled: int  # This many frames are in blocks that no later frame changes.
    start: int  # The audio from `start` to `stop` is wanted.
    stop: int
    cached_mels: list[Tensor] = field(default_factory=list)  # The codec adds to these for the next chunk.


class BlockCodec(Protocol):
    sample_rate: int
    frame_samples: int
    block: int  # This many frames attend to each other. Blocks count from the start of the reference.
    lookahead: int  # A block needs this many frames after it.
    lag: int  # The audio of this many frames at the end of a block needs the next block.

    def decode(self, chunks: Sequence[DecodeChunk]) -> list[Samples]: ...


@dataclass(eq=False)
class _Token2WavStream(CodecStream):
    reference: CodecState = field(default_factory=CodecState)
    cached_mels: list[Tensor] = field(default_factory=list)
    ended: bool = False


class Token2Wav:
    """A stream's `pending` list keeps all its frames, the decoded ones too."""

    def __init__(self, codec: BlockCodec, placement: Placement) -> None:
        self.sample_rate, self.frame_samples = codec.sample_rate, codec.frame_samples
        self._codec = codec
        self._max_frames = _CPU_FRAMES if placement.device.type == "cpu" else _GPU_FRAMES

    def begin(self, slot: int, codec_state: CodecState) -> _Token2WavStream:
        return _Token2WavStream(slot, 0, reference=codec_state)

    def end(self, stream: _Token2WavStream) -> None:
        stream.ended = True

    def state(self, stream: _Token2WavStream) -> CodecState:
        return stream.reference

    def should_decode(self, stream: _Token2WavStream, first_chunk: int, listener: Listener) -> bool:
        new = self._settled(stream) - self._codec.lag - stream.decoded
        if not stream.decoded:  # The first chunk must play until the next block is ready.
            return new >= max(first_chunk, self._codec.block // 3)
        seconds = new * self.frame_samples / self.sample_rate / listener.speed
        return new > 0 and 2 * seconds >= listener.buffered_seconds

    @torch.inference_mode()
    def flush(self, streams: Sequence[_Token2WavStream]) -> None:
        waiting = sorted((stream for stream in streams if stream.pending), key=_length, reverse=True)
        while waiting:
            rows = max(self._max_frames // _length(waiting[0]), 1)
            group, waiting = waiting[:rows], waiting[rows:]
            chunks = list(map(self._next_chunk, group))
            for stream, chunk, audio in zip(group, chunks, self._codec.decode(chunks), strict=True):
                stream.decoded = chunk.stop
                stream.audio.append(audio)

    def _next_chunk(self, stream: _Token2WavStream) -> DecodeChunk:
        settled = self._settled(stream)
        stop = settled if stream.ended else settled - self._codec.lag
        return DecodeChunk(
            stream.reference, np.array(stream.pending), settled, stream.decoded, stop, stream.cached_mels
        )

    def _settled(self, stream: _Token2WavStream) -> int:
        if stream.ended:
            return len(stream.pending)
        return (
            _length(stream) - self._codec.lookahead
        ) // self._codec.block * self._codec.block - stream.reference.frames


def _length(stream: _Token2WavStream) -> int:
    return stream.reference.frames + len(stream.pending)
