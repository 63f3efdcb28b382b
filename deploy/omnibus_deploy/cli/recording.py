"""Reads the recording that a command sends to a worker."""

from pathlib import Path

import numpy as np

from omnibus import Audio
from omnibus.encoders import open_encoder
from omnibus.errors import SetupError
from omnibus.formats import FORMATS
from omnibus.transcripts import MAX_FILE_BYTES
from omnibus_services.media.audio_io import decode_mono_chunks

_RATE = 16_000


def read_recording(path: Path) -> bytes:
    """Of a file that is too large to send, such as a video, the sound alone."""
    file = path.read_bytes()
    if len(file) <= MAX_FILE_BYTES:
        return file
    pieces = (Audio(samples=piece, sample_rate=_RATE) for piece in decode_mono_chunks(file, "file", _RATE))
    encoder = open_encoder(FORMATS["opus"], Audio(samples=np.zeros(0, np.float32), sample_rate=_RATE))
    sound = b"".join([encoder.header(finished=False), *map(encoder.encode, pieces), encoder.flush()])
    if len(sound) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is too long to send. Cut it into parts of an hour or less.")
    return sound
