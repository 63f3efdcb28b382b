"""Decodes an audio file by its content, whatever its name or declared type."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby

import av
import numpy as np
from av.container import InputContainer

from omnibus.encoders import Samples
from omnibus.errors import invalid_field
from omnibus_services.media.downmix import BLOCK_SECONDS, Downmixer
from omnibus_services.media.timeline import Piece, add_up_holes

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
    if file[8:12] == b"WAVE":  # FFmpeg would search 32 packets of plain PCM for a hidden codec, for 10 ms.
        options["max_probe_packets"] = "1"
    try:
        with av.open(io.BytesIO(file), "r", options=options, metadata_errors="replace") as container:
            if not container.streams.audio[0].codec_context:  # PyAV would crash the process in decoding it.
                raise invalid_field(field, "The file's audio codec is unknown. Send wav, mp3, flac or opus.")
            yield container
    except (av.FFmpegError, IndexError, ValueError, OSError):
        problem = "The file is not audio, or is damaged. Send wav, mp3, flac, ogg, m4a, aac or webm."
        raise invalid_field(field, problem) from None


def decode_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    """Decode the first audio stream. Like a player, skip an invalid packet such as a tag or padding."""
    for packet in container.demux(audio=0):
        with suppress(av.InvalidDataError):
            yield from (frame for frame in packet.decode() if isinstance(frame, av.AudioFrame))


def decode_mono_chunks(file: bytes, field: str, rate: int, keep_times: bool = True) -> Iterator[Samples]:
    """Decode lazily, since a small file can hold hours of audio. Iterating blocks.

    With `keep_times`, silence fills a late start and each hole, so that the times are those of a player.
    """
    with open_container(file, field, [*MEDIA_TYPES, *_EXTRA_DEMUXERS]) as container:
        frames = (
            Piece(frame, frame.time if keep_times else None, frame.samples / frame.sample_rate)
            for frame in decode_frames(container)
        )
        filled = 0
        # Concatenated files may change their sample rate or channels midway.
        for (silence, *_), run in groupby(add_up_holes(container, frames), _run_key):
            while missing := min(round(silence * rate) - filled, rate):
                yield np.zeros(missing, np.float32)
                filled += missing
            yield from _resample_to_mono((piece.content for piece, _ in run), rate)


def _run_key(placed: tuple[Piece[av.AudioFrame], float]) -> tuple[float, int, str, str]:
    (frame, _, _), silence = placed
    return silence, frame.sample_rate, frame.layout.name, frame.format.name


def _resample_to_mono(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[Samples]:
    first = next(frames)
    resampler = av.AudioResampler("flt", rate=rate, frame_size=round(BLOCK_SECONDS * rate))
    downmixer = Downmixer([channel.name for channel in first.layout.channels])
    for frame in chain([first], frames, [None]):
        for block in resampler.resample(frame):
            yield downmixer.mix(block.to_ndarray().astype("float32", copy=False).reshape(block.samples, -1))


def measure_seconds(file: bytes, field: str, limit: float) -> float:
    """Add up the packets and the holes, since a header can be wrong, and stop past `limit`. This blocks."""
    with open_container(file, field, [*MEDIA_TYPES, *_EXTRA_DEMUXERS]) as container:
        tick = float(container.streams.audio[0].time_base or 0)
        packets = (
            Piece(None, None if packet.pts is None else packet.pts * tick, (packet.duration or 0) * tick)
            for packet in container.demux(audio=0)
            if packet.size
        )
        sound = seconds = 0.0
        for piece, silence in add_up_holes(container, packets):
            sound += piece.seconds
            if (seconds := sound + silence) > limit:
                break
        return round(seconds, 6)


def decode_mono(file: bytes, field: str, rate: int, seconds: float) -> Samples:
    """Decode at most the first `seconds` of the sound, with its holes closed up. This blocks."""
    chunks, remaining = [np.zeros(0, np.float32)], round(seconds * rate)
    for chunk in decode_mono_chunks(file, field, rate, keep_times=False):
        chunks.append(chunk[:remaining])
        if (remaining := remaining - len(chunk)) <= 0:
            break
    samples: Samples = np.nan_to_num(np.concatenate(chunks))
    return samples.clip(-1, 1)  # A float file can hold values of any size.
