"""Reads a recording by decoding it, whatever its name or declared type."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, chain, groupby

import av
import numpy as np
from av.container import InputContainer

from omnibus.encoders import Samples
from omnibus.errors import invalid_field

# FFmpeg's readers. Others, such as playlists, would open paths and URLs that the file names.
MEDIA_TYPES = {
    "wav": "audio/wav",
    "aiff": "audio/aiff",
    "caf": "audio/x-caf",
    "mp3": "audio/mpeg",
    "flac": "audio/flac",
    "ogg": "audio/ogg",
    "aac": "audio/aac",
    "mov": "audio/mp4",
    "matroska": "audio/webm",
}
# Nobody records a voice's sample in these, but there is speech in them.
_MORE_READERS = ("mpeg", "mpegts", "avi", "asf", "amr", "au", "w64")


@contextmanager
def open_container(file: bytes, field: str, readers: Iterable[str]) -> Iterator[InputContainer]:
    if not file:
        raise invalid_field(field, "The file is empty.")
    options = {"format_whitelist": ",".join(readers)}
    try:
        with av.open(io.BytesIO(file), "r", options=options, metadata_errors="replace") as container:
            yield container
    except (av.FFmpegError, IndexError, ValueError, OSError):
        problem = "The file is not audio, or is damaged. Send wav, mp3, flac, ogg, m4a, aac or webm."
        raise invalid_field(field, problem) from None


def decode_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    """Players skip a packet that is no audio, such as a tag or padding at the end, and so do we."""
    for packet in container.demux(audio=0):
        with suppress(av.InvalidDataError):
            yield from (frame for frame in packet.decode() if isinstance(frame, av.AudioFrame))


def decode_mono_chunks(file: bytes, field: str, rate: int) -> Iterator[Samples]:
    """Decoded only as they are taken, since a small file can hold hours. Blocks."""
    with open_container(file, field, [*MEDIA_TYPES, *_MORE_READERS]) as container:
        # Files that were joined end to end may change their rate or channels on the way.
        for _, alike in groupby(
            decode_frames(container), lambda f: (f.sample_rate, f.layout.name, f.format.name)
        ):
            resampler = av.AudioResampler("flt", "mono", rate)
            for frame in chain(alike, [None]):
                yield from (
                    piece.to_ndarray()[0].astype("float32", copy=False) for piece in resampler.resample(frame)
                )


def is_longer_than(file: bytes, field: str, seconds: float) -> bool:
    """Quickly, from its packets without decoding them. A header's word is no proof. Blocks."""
    with open_container(file, field, [*MEDIA_TYPES, *_MORE_READERS]) as container:
        tick = float(container.streams.audio[0].time_base or 0)
        return any(
            ticks * tick > seconds for ticks in accumulate(p.duration or 0 for p in container.demux(audio=0))
        )


def decode_mono(file: bytes, field: str, rate: int, seconds: float) -> Samples:
    """All of it, or its first `seconds`. Blocks."""
    pieces, left = [np.zeros(0, np.float32)], round(seconds * rate)
    for piece in decode_mono_chunks(file, field, rate):
        pieces.append(piece[:left])
        if (left := left - len(piece)) <= 0:
            break
    samples: Samples = np.nan_to_num(np.concatenate(pieces))
    return samples.clip(-1, 1)  # a file of floats can hold anything
