"""Samples to the bytes of a format, a chunk at a time. One encoder serves one whole stream."""

import io
import struct
from typing import Any, Protocol

import av
import numpy as np
from numpy.typing import NDArray

from omnibus.formats import AudioFormat
from omnibus.frames import Audio

Samples = NDArray[np.float32]

_UNKNOWN_SIZE = 0xFFFFFFFF
_FLAC_LENGTH = slice(18, 26)  # STREAMINFO's eight bytes that end in the count of samples


def to_int16(samples: NDArray[Any]) -> NDArray[np.int16]:
    if samples.dtype != np.int16:
        samples = np.rint(np.clip(samples, -1, 1) * 32767)
    return samples.astype(np.int16, copy=False)


class Encoder(Protocol):
    sample_rate: int

    def header(self, finished: bool) -> bytes:
        """What goes before the chunks. Once they are all known, it can state the true length."""

    def encode(self, audio: Audio) -> bytes: ...

    def flush(self) -> bytes: ...


def open_encoder(audio_format: AudioFormat, first: Audio) -> Encoder:
    channels = len(np.atleast_2d(first.samples))
    kind = _FFmpegEncoder if audio_format.codec else _PlainEncoder
    return kind(audio_format, first.sample_rate, channels)


class _PlainEncoder:
    def __init__(self, audio_format: AudioFormat, sample_rate: int, channels: int) -> None:
        self.sample_rate = sample_rate
        self._wav = audio_format.name == "wav"
        self._channels = channels
        self._size = 0

    def header(self, finished: bool) -> bytes:
        if not self._wav:
            return b""
        size, rate, block = self._size if finished else _UNKNOWN_SIZE, self.sample_rate, 2 * self._channels
        return (
            struct.pack("<4sI4s", b"RIFF", min(size + 36, _UNKNOWN_SIZE), b"WAVE")
            + struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, self._channels, rate, rate * block, block, 16)
            + struct.pack("<4sI", b"data", min(size, _UNKNOWN_SIZE))
        )

    def encode(self, audio: Audio) -> bytes:
        data = to_int16(audio.samples).T.astype("<i2", copy=False).tobytes()
        self._size += len(data)
        return data

    def flush(self) -> bytes:
        return b""


class _Pipe(io.BytesIO):
    """A file that cannot go back, so that FFmpeg writes what a stream needs."""

    def seekable(self) -> bool:
        return False

    def close(self) -> None:
        """An abandoned container still writes its trailer, whichever of the two is collected first."""

    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


class _FFmpegEncoder:
    def __init__(self, audio_format: AudioFormat, sample_rate: int, channels: int) -> None:
        assert audio_format.codec
        # A codec that lacks the rate gets the next one up, so that nothing of the sound is lost.
        rates = av.Codec(audio_format.codec, "w").audio_rates or [audio_format.only_rate or sample_rate]
        self.sample_rate = min((rate for rate in rates if rate >= sample_rate), default=max(rates))
        self._layout = av.AudioLayout(f"{channels}c").name
        self._flac = audio_format.name == "flac"
        self._length = 0
        self._pipe = _Pipe()
        # bitexact leaves out random serial numbers and version strings: a seed fixes the bytes.
        options = audio_format.container_options | {"flush_packets": "1", "fflags": "bitexact"}
        self._container = av.open(self._pipe, "w", audio_format.container, container_options=options)
        stream = self._container.add_stream(audio_format.codec, self.sample_rate, layout=self._layout)
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        if audio_format.bit_rate:
            stream.bit_rate = channels * min(audio_format.bit_rate, 4 * self.sample_rate)
        self._container.start_encoding()
        self._header = self._pipe.take()

    def header(self, finished: bool) -> bytes:
        header = bytearray(self._header)
        if self._flac and finished:
            header[_FLAC_LENGTH] = (int.from_bytes(header[_FLAC_LENGTH]) | self._length).to_bytes(8)
        return bytes(header)

    def encode(self, audio: Audio) -> bytes:
        planes = np.ascontiguousarray(np.atleast_2d(to_int16(audio.samples)))
        frame = av.AudioFrame.from_ndarray(planes, format="s16p", layout=self._layout)
        frame.sample_rate = audio.sample_rate
        self._length += frame.samples
        self._container.mux(self._stream.encode(frame))
        return self._pipe.take()

    def flush(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._pipe.take()
