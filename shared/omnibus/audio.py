"""A job's audio frames as the bytes of a file, streamed or whole."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

from omnibus.encoders import Encoder, Signal, open_encoder
from omnibus.errors import OmnibusError
from omnibus.formats import format_named
from omnibus.protocol.frames import Audio, End, Frame

_SPOOL_BYTES = 2 * 1024 * 1024
_READ_BYTES = 3 * 64 * 1024  # a multiple of three, so that pieces in base64 can be joined

Result = TypeVar("Result")


class Encoding:
    """Await `start`; then the stream is `header`, and the chunks that iterating gives."""

    encoder: Encoder  # once started
    end: End  # once the chunks have ended

    def __init__(self, frames: AsyncIterator[Frame], format_name: str) -> None:
        self.format = format_named(format_name)
        self.seconds = 0.0  # encoded so far
        self._frames = frames

    async def start(self) -> None:
        """Wait for the first audio, which tells the rate and the channels."""
        if isinstance(first := await self._next(), End):
            raise OmnibusError("internal", "The model ended without any audio.")
        self._first = [first]
        self.encoder = await self._run(open_encoder, self.format, first)

    @property
    def header(self) -> bytes:
        return self.encoder.header(finished=False)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while isinstance(frame := self._first.pop() if self._first else await self._next(), Audio):
            self.seconds += frame.seconds
            chunk = await self._run(self.encoder.encode, frame)
            del frame  # or each of a gateway's streams would hold one while it waits
            if chunk:
                yield chunk
        self.end = frame
        if chunk := await self._run(self.encoder.flush):
            yield chunk

    async def with_header(self) -> AsyncIterator[bytes]:
        """The chunks, of which the first opens with the header, so that it can be played as it is."""
        header = self.header
        async for chunk in self:
            yield header + chunk
            header = b""

    async def _next(self) -> Audio | End:
        while not isinstance(frame := await anext(self._frames), Audio | End):
            pass
        return frame

    async def _run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        # Without a codec the work is one copy, which costs the loop less than the hop to a thread.
        return await asyncio.to_thread(work, *arguments) if self.format.codec else work(*arguments)


@dataclass(frozen=True)
class Recording:
    file: IO[bytes]
    size: int
    signal: Signal
    seconds: float
    end: End

    @property
    def sample_rate(self) -> int:
        return self.signal.sample_rate

    async def chunks(self) -> AsyncIterator[bytes]:
        while chunk := await asyncio.to_thread(self.file.read, _READ_BYTES):
            yield chunk


@asynccontextmanager
async def record(frames: AsyncIterator[Frame], format_name: str) -> AsyncIterator[Recording]:
    """Collect a whole stream as a file with true sizes. A long one goes to disk, not to memory."""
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
        yield Recording(file, size, encoding.encoder.signal, encoding.seconds, encoding.end)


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


async def unpadded(chunks: AsyncIterator[bytes], channels: int = 1) -> AsyncIterator[bytes]:
    """Yield the non-empty pieces into which a `Base64Aligner` cuts `chunks`, and then its remainder."""
    aligner = Base64Aligner(channels)
    async for chunk in chunks:
        if piece := aligner.feed(chunk):
            yield piece
    if aligner.remainder:
        yield aligner.remainder
