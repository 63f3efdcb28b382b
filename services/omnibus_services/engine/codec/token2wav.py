"""Streams a token-to-wav model, such as a flow and a vocoder, whose state is too large to keep by slot.

Such a model takes far longer than a decode step. So it runs in batched calls of its own, between which the
scheduler serves other streams.
"""

from collections.abc import Generator, Sequence
from typing import Any, Protocol, cast

from omnibus.encoders import Samples
from omnibus_services.engine.codec.decoder import CodecFrame, CodecState, DecoderStream, join_chunks
from omnibus_services.runtime.jobs import Call, Listener

_LONGEST_CHUNK_SECONDS = 5


class BlockDecoding(Protocol):
    """Holds what one stream carries from chunk to chunk."""

    def decode(
        self, frames: Sequence[CodecFrame], settled: int, start: int, stop: int
    ) -> Generator[Call, Any, Samples]:
        """Return the audio of `frames[start:stop]`. No later frame changes the first `settled`."""


class BlockCodec(Protocol):
    sample_rate: int
    frame_samples: int
    block: int  # This many frames attend to each other. Blocks count from the start of the reference.
    lookahead: int  # A block needs this many frames after it.
    lag: int  # The audio of this many frames at the end of a block needs the next block.

    def begin(self, reference: CodecState) -> BlockDecoding: ...


class Token2Wav:
    def __init__(self, codec: BlockCodec) -> None:
        self.sample_rate, self.frame_samples = codec.sample_rate, codec.frame_samples
        self._codec = codec
        self.min_first_chunk = codec.block // 3  # It must play until the next block is ready.
        self._longest = _LONGEST_CHUNK_SECONDS * codec.sample_rate // codec.frame_samples

    def open(self, slot: int, codec_state: CodecState, listener: Listener, first_chunk: int) -> DecoderStream:
        return _Stream(self._codec, codec_state, listener, max(first_chunk, self.min_first_chunk))

    def decode_due(self, streams: Sequence[DecoderStream]) -> None:
        for stream in cast("Sequence[_Stream]", streams):
            frames = stream.settled - self._codec.lag - stream.decoded
            if frames >= min(stream.shortest, self._longest) and stream.fills_chunk(frames, self._longest):
                stream.ready = True


class _Stream(DecoderStream):
    def __init__(
        self, codec: BlockCodec, reference: CodecState, listener: Listener, first_chunk: int
    ) -> None:
        super().__init__(listener, first_chunk, codec.frame_samples / codec.sample_rate)
        self._codec, self._reference = codec, reference
        self._decoding = codec.begin(reference)
        self.shortest = 1  # The next chunk has at least this many frames.

    @property
    def settled(self) -> int:
        """This many frames are in blocks that no later frame changes."""
        if self.ended:
            return len(self.frames)
        visible = len(self.frames) - self._codec.lookahead
        return visible - (self._reference.frames + visible) % self._codec.block

    def take(self) -> Generator[Call, Any, Samples | None]:
        if not self.ready:
            return None
        self.ready, start, settled = False, self.decoded, self.settled
        if (stop := settled if self.ended else settled - self._codec.lag) <= start:
            return None
        self.decoded = stop
        samples = yield from self._decoding.decode(self.frames, settled, start, stop)
        # Once playback has stalled, short chunks would only put the stream further behind.
        has_stalled = not (self.is_newcomer or self.listener.buffered_seconds)
        self.shortest = 2 * (stop - start) if has_stalled else 1
        return join_chunks([samples])
