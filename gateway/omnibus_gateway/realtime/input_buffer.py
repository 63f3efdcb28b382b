"""Holds the audio that a client has sent and that is still needed, as 16-bit PCM."""

import asyncio
import binascii
import io
import wave
from collections.abc import AsyncIterator
from functools import cache
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from omnibus.errors import invalid_field
from omnibus_gateway.realtime.settings import Format

_G711_SUBTYPES = {"audio/pcmu": "ULAW", "audio/pcma": "ALAW"}
_PIECE_BYTES = 64 * 1024
_INLINE_CHARACTERS = 128 * 1024  # Less than this decodes sooner than a thread would start.


async def decode_audio(text: Any, audio_format: Format) -> bytes:
    """Turn base64 of the session's input format into 16-bit PCM."""
    try:
        if not isinstance(text, str):
            raise ValueError
        if len(text) <= _INLINE_CHARACTERS:
            return _decode(text, audio_format.type)
        return await asyncio.to_thread(_decode, text, audio_format.type)
    except ValueError:
        raise invalid_field("audio", f"This must be {audio_format.type} in base64.") from None


def _decode(text: str, format_type: str) -> bytes:
    data = binascii.a2b_base64(text, strict_mode=True)
    if subtype := _G711_SUBTYPES.get(format_type):
        return _g711_samples(subtype)[np.frombuffer(data, np.uint8)].tobytes()
    return data


@cache
def _g711_samples(subtype: str) -> NDArray[np.int16]:
    codes = io.BytesIO(bytes(range(256)))
    samples, _ = soundfile.read(
        codes, dtype="int16", format="RAW", subtype=subtype, samplerate=8000, channels=1
    )
    return np.asarray(samples, "<i2")


def to_wav(pcm: bytes | bytearray, sample_rate: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(pcm)
    return file.getvalue()


class InputBuffer:
    """Positions are in milliseconds of all the audio that the session has received."""

    def __init__(self, sample_rate: int, start_ms: int = 0) -> None:
        self.sample_rate = sample_rate
        self.start_ms = self._origin_ms = start_ms
        self._pcm = bytearray()
        self._grown = asyncio.Event()

    def __len__(self) -> int:
        return len(self._pcm)

    @property
    def end_ms(self) -> int:
        num_samples = (self._offset(self.start_ms) + len(self._pcm)) // 2
        return max(self._origin_ms + num_samples * 1000 // self.sample_rate, self.start_ms)

    def append(self, pcm: bytes) -> None:
        self._pcm += pcm
        self._grown.set()

    def drop_before(self, position_ms: int) -> None:
        position_ms = max(min(position_ms, self.end_ms), self.start_ms)
        del self._pcm[: self._index(position_ms)]
        self.start_ms = position_ms

    def wav(self, start_ms: int, end_ms: int) -> bytes:
        pcm = self._pcm[self._index(start_ms) : self._index(min(end_ms, self.end_ms))]
        return to_wav(pcm, self.sample_rate)

    async def wait_for_audio(self) -> None:
        self._grown.clear()
        await self._grown.wait()

    async def follow(self, start_ms: int) -> AsyncIterator[bytes]:
        """Yield the audio from a position on, as it arrives, for ever."""
        offset = self._offset(start_ms)
        while True:
            index = offset - self._offset(self.start_ms)
            if piece := bytes(self._pcm[index : index + _PIECE_BYTES]):
                offset += len(piece)
                yield piece
            else:
                await self.wait_for_audio()

    def _offset(self, position_ms: int) -> int:
        return 2 * ((position_ms - self._origin_ms) * self.sample_rate // 1000)

    def _index(self, position_ms: int) -> int:
        return max(self._offset(position_ms) - self._offset(self.start_ms), 0)
