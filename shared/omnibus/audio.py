"""Encodes a job's audio frames as a file, either streamed or complete."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

from omnibus.encoders import Encoder, SignalSpec, open_encoder
from omnibus.errors import OmnibusError
from omnibus.formats import get_audio_format
from omnibus.protocol.frames import Audio, End, Frame, Text

_SPOOL_BYTES = 2 * 1024 * 1024
_READ_BYTES = 3 * 64 * 1024  # A multiple of three lets the chunks be concatenated in base64.

ResultT = TypeVar("ResultT")


class Encoding:
    """Encodes audio frames as they arrive. Await `start`, send `header`, and then iterate for the chunks."""

    encoder: Encoder  # `start` sets this.
    end: End  # This is set when the iteration ends.

    def __init__(self, frames: AsyncIterator[Frame], format_name: str) -> None:
        self.format = get_audio_format(format_name)
        self.seconds = 0.0  # This counts the audio encoded so far.
        self.words: list[dict[str, Any]] = []  # These are the word times that have come and not been taken.
        self._frames = frames

    async def start(self) -> None:
        """Wait for the first audio frame, which gives the sample rate and the channel count."""
        if isinstance(first := await self._next_audio_or_end(), End):
            raise OmnibusError("internal", "The model ended without any audio.")
        self._first = [first]
        self.encoder = await self._run(open_encoder, self.format, first)

    @property
    def header(self) -> bytes:
        return self.encoder.header(finished=False)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while isinstance(
            frame := self._first.pop() if self._first else await self._next_audio_or_end(), Audio
        ):
            self.seconds += frame.seconds
            chunk = await self._run(self.encoder.encode, frame)
            del frame  # Otherwise each of a gateway's streams would hold a frame while it waits.
            if chunk:
                yield chunk
        self.end = frame
        if chunk := await self._run(self.encoder.flush):
            yield chunk

    async def with_header(self) -> AsyncIterator[bytes]:
        """Yield the chunks with the header prepended to the first, so that it is playable by itself."""
        header = self.header
        async for chunk in self:
            yield header + chunk
            header = b""

    def take_words(self) -> list[dict[str, Any]]:
        words, self.words = self.words, []
        return words

    async def _next_audio_or_end(self) -> Audio | End:
        while not isinstance(frame := await anext(self._frames), Audio | End):
            if isinstance(frame, Text):
                self.words += frame.words or ()
        return frame

    async def _run(self, function: Callable[..., ResultT], *arguments: Any) -> ResultT:
        # Without a codec the work is one copy, which is cheaper than switching to a thread.
        return await asyncio.to_thread(function, *arguments) if self.format.codec else function(*arguments)


@dataclass(frozen=True)
class EncodedAudio:
    """Holds a complete audio file, as `record` collects it."""

    file: IO[bytes]
    size: int
    signal: SignalSpec
    seconds: float
    end: End
    words: list[dict[str, Any]]

    @property
    def sample_rate(self) -> int:
        return self.signal.sample_rate

    async def chunks(self) -> AsyncIterator[bytes]:
        while chunk := await asyncio.to_thread(self.file.read, _READ_BYTES):
            yield chunk


@asynccontextmanager
async def record(frames: AsyncIterator[Frame], format_name: str) -> AsyncIterator[EncodedAudio]:
    """Collect a whole stream as a file whose header states its true size. A long file spills to disk."""
    encoding = Encoding(frames, format_name)
    await encoding.start()
    with SpooledTemporaryFile(_SPOOL_BYTES) as file:
        file.write(encoding.header)
        async for chunk in encoding:
            await asyncio.to_thread(file.write, chunk)
        size = file.tell()
        file.seek(0)
        file.write(encoding.encoder.header(finished=True))
        file.seek(0)
        yield EncodedAudio(
            file, size, encoding.encoder.signal, encoding.seconds, encoding.end, encoding.words
        )


class Base64Aligner:
    """Cuts a byte stream into pieces of whole 16-bit samples that base64 encodes without padding.

    Clients concatenate the encoded pieces as text, so only the last one, `remainder`, may be padded.
    """

    def __init__(self, channels: int = 1) -> None:
        self.remainder = b""
        self._block_bytes = 3 * 2 * channels

    def feed(self, chunk: bytes) -> bytes:
        """Return the next aligned piece, which may be empty, and keep the bytes that are left over."""
        data = self.remainder + chunk
        end = len(data) - len(data) % self._block_bytes
        self.remainder = data[end:]
        return data[:end]


async def align_for_base64(chunks: AsyncIterator[bytes], channels: int = 1) -> AsyncIterator[bytes]:
    """Yield the non-empty pieces into which a `Base64Aligner` cuts `chunks`, and then its remainder."""
    aligner = Base64Aligner(channels)
    async for chunk in chunks:
        if piece := aligner.feed(chunk):
            yield piece
    if aligner.remainder:
        yield aligner.remainder
