"""Decodes an audio file by its content, whatever its name or declared type."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, chain, groupby

import av
import numpy as np
from av.container import InputContainer

from omnibus.encoders import Samples
from omnibus.errors import invalid_field

# Only these FFmpeg demuxers are allowed. Others, such as playlists, would open the paths and URLs that a file
# names.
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
# These formats may hold speech to transcribe, but are not accepted as reference audio.
_EXTRA_DEMUXERS = ("mpeg", "mpegts", "avi", "asf", "amr", "au", "w64")


@contextmanager
def open_container(file: bytes, field: str, demuxers: Iterable[str]) -> Iterator[InputContainer]:
    if not file:
        raise invalid_field(field, "The file is empty.")
    options = {"format_whitelist": ",".join(demuxers)}
    try:
        with av.open(io.BytesIO(file), "r", options=options, metadata_errors="replace") as container:
            yield container
    except (av.FFmpegError, IndexError, ValueError, OSError):
        problem = "The file is not audio, or is damaged. Send wav, mp3, flac, ogg, m4a, aac or webm."
        raise invalid_field(field, problem) from None


def decode_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    """Decode the first audio stream. Like a player, skip an invalid packet such as a tag or padding."""
    for packet in container.demux(audio=0):
        with suppress(av.InvalidDataError):
            yield from (frame for frame in packet.decode() if isinstance(frame, av.AudioFrame))


def decode_mono_chunks(file: bytes, field: str, rate: int) -> Iterator[Samples]:
    """Decode lazily, since a small file can hold hours of audio. Iterating blocks."""
    with open_container(file, field, [*MEDIA_TYPES, *_EXTRA_DEMUXERS]) as container:
        # Concatenated files may change their sample rate or channels midway.
        for _, frames in groupby(
            decode_frames(container), lambda f: (f.sample_rate, f.layout.name, f.format.name)
        ):
            resampler = av.AudioResampler("flt", "mono", rate)
            for frame in chain(frames, [None]):
                yield from (
                    chunk.to_ndarray()[0].astype("float32", copy=False) for chunk in resampler.resample(frame)
                )


def measure_seconds(file: bytes, field: str, limit: float) -> float:
    """Add up the packets' durations, since a header can be wrong, and stop past `limit`. This blocks."""
    with open_container(file, field, [*MEDIA_TYPES, *_EXTRA_DEMUXERS]) as container:
        time_base_seconds = float(container.streams.audio[0].time_base or 0)
        seconds = 0.0
        for ticks in accumulate(packet.duration or 0 for packet in container.demux(audio=0)):
            if (seconds := ticks * time_base_seconds) > limit:
                break
        return seconds


def decode_mono(file: bytes, field: str, rate: int, seconds: float) -> Samples:
    """Decode at most the first `seconds` of the file. This blocks."""
    chunks, remaining = [np.zeros(0, np.float32)], round(seconds * rate)
    for chunk in decode_mono_chunks(file, field, rate):
        chunks.append(chunk[:remaining])
        if (remaining := remaining - len(chunk)) <= 0:
            break
    samples: Samples = np.nan_to_num(np.concatenate(chunks))
    return samples.clip(-1, 1)  # A float file can hold values of any size.
