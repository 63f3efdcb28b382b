"""Splits a recording of up to two hours into windows that end in pauses."""

import numpy as np

from omnibus.encoders import Samples
from omnibus.errors import OmnibusError, invalid_field
from omnibus.transcripts import MAX_RECORDING_SECONDS
from omnibus_services.media.audio_io import decode_mono_chunks, measure_seconds
from omnibus_services.media.vad import FRAME_SAMPLES, SAMPLE_RATE, frame_powers

WINDOW_SECONDS = 30

_WINDOW_SAMPLES = WINDOW_SECONDS * SAMPLE_RATE
_EARLIEST_CUT_SECONDS = 18
_PAUSE_FRAMES = 15


class AudioChunker:
    """Holds the next window of a recording. The constructor and `advance` decode audio, so they block."""

    def __init__(self, file: bytes) -> None:
        self.seconds = measure_seconds(file, "file", MAX_RECORDING_SECONDS)
        if self.seconds > MAX_RECORDING_SECONDS:
            raise _too_long_error()
        self.position = 0  # samples
        self._chunks = decode_mono_chunks(file, "file", SAMPLE_RATE)
        self._buffer = np.empty(0, np.float32)
        self.advance(0)
        if self.ended:
            raise invalid_field("file", "The file holds no audio.")

    @property
    def ended(self) -> bool:
        return not len(self._buffer)

    @property
    def in_last_window(self) -> bool:
        return len(self._buffer) <= _WINDOW_SAMPLES

    @property
    def window(self) -> Samples:
        """Return all the remaining audio if it fits, or else cut at a late pause so that no word is split."""
        if self.in_last_window:
            return self._buffer
        earliest = _EARLIEST_CUT_SECONDS * SAMPLE_RATE
        pause_powers = np.convolve(
            frame_powers(self._buffer[earliest:_WINDOW_SAMPLES]), np.ones(_PAUSE_FRAMES), "valid"
        )
        quietest = int(np.argmin(pause_powers))
        return self._buffer[: earliest + (quietest + _PAUSE_FRAMES // 2) * FRAME_SAMPLES]

    def advance(self, samples: int) -> None:
        self.position += samples
        if (
            self.position > (MAX_RECORDING_SECONDS + 1) * SAMPLE_RATE
        ):  # The file's packets understated its duration.
            raise _too_long_error()
        chunks, length = [self._buffer[samples:]], len(self._buffer) - samples
        while length <= _WINDOW_SAMPLES and (chunk := next(self._chunks, None)) is not None:
            chunks.append(np.nan_to_num(chunk, posinf=0, neginf=0))
            length += len(chunk)
        self._buffer = np.concatenate(chunks)


def _too_long_error() -> OmnibusError:
    return OmnibusError("too_large", "file: The recording lasts over two hours. Send it in parts.", "file")
