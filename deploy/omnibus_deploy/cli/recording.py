"""Reads the recording that a command sends to a worker."""

from pathlib import Path

import numpy as np

from omnibus import Audio
from omnibus.encoders import open_encoder
from omnibus.errors import SetupError
from omnibus.formats import FORMATS
from omnibus.transcripts import MAX_FILE_BYTES
from omnibus_services.media.audio_io import decode_mono_chunks

_SAMPLE_RATE = 16_000


def read_recording(path: Path) -> bytes:
    """Read the file. If it is too large to send, as a video may be, re-encode its audio as Opus."""
    file = path.read_bytes()
    if len(file) <= MAX_FILE_BYTES:
        return file
    chunks = (
        Audio(samples=chunk, sample_rate=_SAMPLE_RATE)
        for chunk in decode_mono_chunks(file, "file", _SAMPLE_RATE)
    )
    encoder = open_encoder(FORMATS["opus"], Audio(samples=np.zeros(0, np.float32), sample_rate=_SAMPLE_RATE))
    audio = b"".join([encoder.header(finished=False), *map(encoder.encode, chunks), encoder.flush()])
    if len(audio) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is too long to send. Cut it into parts of an hour or less.")
    return audio
