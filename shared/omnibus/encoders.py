"""Implements incremental encoders from samples to the bytes of an audio format. Each encodes one stream."""

import io
import struct
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

import av
import numpy as np
from numpy.typing import NDArray

from omnibus.formats import AudioFormat
from omnibus.protocol.frames import Audio

Samples = NDArray[np.float32]

_UNKNOWN_SIZE = 0xFFFFFFFF
_FLAC_LENGTH = slice(18, 26)  # These eight bytes of STREAMINFO end with the sample count.


def to_int16(samples: NDArray[Any]) -> NDArray[np.int16]:
    if samples.dtype != np.int16:
        samples = np.rint(np.clip(samples, -1, 1) * 32767)
    return samples.astype(np.int16, copy=False)


def channel_layout(channels: int) -> str:
    """Return the name of FFmpeg's default layout for a channel count."""
    return av.AudioLayout(f"{channels}c").name


@dataclass(frozen=True)
class SignalSpec:
    """Holds the sample rate and the channel count of a stream."""

    sample_rate: int
    channels: int

    def encoded_as(self, audio_format: AudioFormat) -> "SignalSpec":
        """Return what a format makes of this signal.

        A codec that lacks the sample rate uses the next higher one, so that no bandwidth is lost.
        """
        rates = audio_format.codec and av.Codec(audio_format.codec, "w").audio_rates
        rates = rates or [audio_format.fixed_rate or self.sample_rate]
        rate = min((rate for rate in rates if rate >= self.sample_rate), default=max(rates))
        return SignalSpec(rate, audio_format.fixed_channels or self.channels)


class Encoder(Protocol):
    signal: SignalSpec

    def header(self, finished: bool) -> bytes:
        """Return the bytes that precede the chunks. Once `finished`, they can state the true length."""

    def encode(self, audio: Audio) -> bytes: ...

    def flush(self) -> bytes: ...


def open_encoder(audio_format: AudioFormat, first: Audio) -> Encoder:
    signal = SignalSpec(first.sample_rate, len(np.atleast_2d(first.samples))).encoded_as(audio_format)
    encoder_class = _FFmpegEncoder if audio_format.codec else _PcmEncoder
    return encoder_class(audio_format, signal)


class _PcmEncoder:
    """Writes 16-bit PCM, with a header if the format is WAV."""

    def __init__(self, audio_format: AudioFormat, signal: SignalSpec) -> None:
        self.signal = signal
        self._wav = audio_format.name == "wav"
        self._size = 0

    def header(self, finished: bool) -> bytes:
        if not self._wav:
            return b""
        rate, channels = self.signal.sample_rate, self.signal.channels
        size, block = self._size if finished else _UNKNOWN_SIZE, 2 * channels
        return (
            struct.pack("<4sI4s", b"RIFF", min(size + 36, _UNKNOWN_SIZE), b"WAVE")
            + struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, channels, rate, rate * block, block, 16)
            + struct.pack("<4sI", b"data", min(size, _UNKNOWN_SIZE))
        )

    def encode(self, audio: Audio) -> bytes:
        data = to_int16(audio.samples).T.astype("<i2", copy=False).tobytes()
        self._size += len(data)
        return data

    def flush(self) -> bytes:
        return b""


class _Pipe(io.BytesIO):
    """An unseekable file makes FFmpeg write the streamable form of a container."""

    def seekable(self) -> bool:
        return False

    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


class _FFmpegEncoder:
    def __init__(self, audio_format: AudioFormat, signal: SignalSpec) -> None:
        assert audio_format.codec
        self.signal = signal
        self._flac = audio_format.name == "flac"
        self._num_samples = 0
        self._pipe = _Pipe()
        # `bitexact` omits random serial numbers and version strings, so that a seed fixes the bytes.
        options = audio_format.container_options | {"flush_packets": "1", "fflags": "bitexact"}
        self._container = av.open(self._pipe, "w", audio_format.container, container_options=options)
        # An open container is a reference cycle. After a disconnect, its megabytes would otherwise wait for
        # the garbage collector.
        weakref.finalize(self, self._container.close)
        stream = self._container.add_stream(
            audio_format.codec, signal.sample_rate, layout=channel_layout(signal.channels)
        )
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        if audio_format.bit_rate:
            stream.bit_rate = signal.channels * min(audio_format.bit_rate, 4 * signal.sample_rate)
        self._container.start_encoding()
        self._header = self._pipe.take()

    def header(self, finished: bool) -> bytes:
        header = bytearray(self._header)
        if self._flac and finished:
            header[_FLAC_LENGTH] = (int.from_bytes(header[_FLAC_LENGTH]) | self._num_samples).to_bytes(8)
        return bytes(header)

    def encode(self, audio: Audio) -> bytes:
        planes = np.ascontiguousarray(np.atleast_2d(to_int16(audio.samples)))
        frame = av.AudioFrame.from_ndarray(planes, format="s16p", layout=channel_layout(len(planes)))
        frame.sample_rate = audio.sample_rate
        self._num_samples += frame.samples
        self._container.mux(self._stream.encode(frame))
        return self._pipe.take()

    def flush(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._pipe.take()
