"""Audio frames as the bytes of a file, streamed or whole."""

import asyncio
import struct
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from omnibus.errors import OmnibusError
from omnibus.frames import Audio, End, Frame

Samples = NDArray[np.float32]
AudioFormat = Literal["wav", "pcm"]
MEDIA_TYPES: dict[AudioFormat, str] = {"wav": "audio/wav", "pcm": "audio/pcm"}

_UNKNOWN_SIZE = 0xFFFFFFFF
_SPOOL_BYTES = 2 * 1024 * 1024


def to_int16(samples: NDArray[Any]) -> NDArray[np.int16]:
    if samples.dtype != np.int16:
        samples = np.rint(np.clip(samples, -1, 1) * 32767)
    return samples.astype(np.int16, copy=False)


def pcm_bytes(audio: Audio) -> bytes:
    """Interleaved s16le."""
    return to_int16(audio.samples).T.astype("<i2", copy=False).tobytes()


def file_header(audio_format: AudioFormat, first: Audio, pcm_size: int = _UNKNOWN_SIZE) -> bytes:
    """What comes before the samples. A stream does not know its size, and says so."""
    if audio_format == "pcm":
        return b""
    channels, rate = len(np.atleast_2d(first.samples)), first.sample_rate
    return (
        struct.pack("<4sI4s", b"RIFF", min(pcm_size + 36, _UNKNOWN_SIZE), b"WAVE")
        + struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, channels, rate, rate * channels * 2, channels * 2, 16)
        + struct.pack("<4sI", b"data", min(pcm_size, _UNKNOWN_SIZE))
    )


async def first_audio(frames: AsyncIterable[Frame]) -> Audio:
    async for frame in frames:
        if isinstance(frame, Audio):
            return frame
    raise OmnibusError("internal", "The model ended without any audio.")


@dataclass(frozen=True)
class Recording:
    file: IO[bytes]
    size: int
    sample_rate: int
    end: End


@asynccontextmanager
async def record(frames: AsyncIterator[Frame], audio_format: AudioFormat) -> AsyncIterator[Recording]:
    """Collect a whole stream as a file with true sizes. A long one goes to disk, not to memory."""
    first = await first_audio(frames)
    header_size = len(file_header(audio_format, first))
    with SpooledTemporaryFile(_SPOOL_BYTES) as file:
        file.write(bytes(header_size) + pcm_bytes(first))
        while not isinstance(frame := await anext(frames), End):
            if isinstance(frame, Audio):
                await asyncio.to_thread(file.write, pcm_bytes(frame))
        size = file.tell()
        file.seek(0)
        file.write(file_header(audio_format, first, size - header_size))
        file.seek(0)
        yield Recording(file, size, first.sample_rate, frame)
