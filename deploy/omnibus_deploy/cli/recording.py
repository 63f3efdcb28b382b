"""Reads the recording that a command sends to a worker."""

from pathlib import Path

import numpy as np

from omnibus import Audio
from omnibus.encoders import open_encoder
from omnibus.errors import SetupError
from omnibus.formats import FORMATS
from omnibus.g711 import add_g711_header
from omnibus.transcripts import MAX_FILE_BYTES, MAX_RECORDING_SECONDS
from omnibus_services.media.audio_io import decode_mono_chunks, measure_seconds

_SAMPLE_RATE = 16_000


def read_recording(path: Path, keep_times: bool = False) -> bytes:
    """Read the file. If it is too large to send, as a video may be, re-encode its audio as Opus.

    With `keep_times`, that audio has silence for a late start and for each hole.
    """
    file = add_g711_header(path.read_bytes(), path.name)
    if len(file) <= MAX_FILE_BYTES:
        return file
    too_long = SetupError(f"{path} is too long to send. Cut it into parts of an hour or less.")
    if measure_seconds(file, "file", MAX_RECORDING_SECONDS) > MAX_RECORDING_SECONDS:
        raise too_long
    chunks = (
        Audio(samples=chunk, sample_rate=_SAMPLE_RATE)
        for chunk in decode_mono_chunks(file, "file", _SAMPLE_RATE, keep_times)
    )
    encoder = open_encoder(FORMATS["opus"], Audio(samples=np.zeros(0, np.float32), sample_rate=_SAMPLE_RATE))
    audio = b"".join([encoder.header(finished=False), *map(encoder.encode, chunks), encoder.flush()])
    if len(audio) > MAX_FILE_BYTES:
        raise too_long
    return audio
