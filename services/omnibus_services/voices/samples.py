"""Checks a recording by decoding it, whatever its name or declared type."""

import io
from collections.abc import Iterator
from contextlib import suppress

import av
import numpy as np
from av.container import InputContainer

from omnibus.errors import OmnibusError, invalid_field
from omnibus.voices import MAX_SAMPLE_BYTES

MIN_SECONDS, MAX_SECONDS = 1, 30
_CODEC_PADDING_SECONDS = 0.15
_SILENCE = 10 ** (-60 / 20)  # of full scale

# FFmpeg's readers. Others, such as playlists, would open paths and URLs that the file names.
_MEDIA_TYPES = {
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


def checked_media_type(sample: bytes) -> str:
    """Blocks. Decoding stops at the limit, so a small file that holds hours is refused quickly."""
    if not sample:
        raise _refusal("The file is empty.")
    if len(sample) > MAX_SAMPLE_BYTES:
        raise OmnibusError("too_large", "audio_sample: The file is over 10 MiB.", "audio_sample")
    seconds = peak = 0.0
    options = {"format_whitelist": ",".join(_MEDIA_TYPES)}
    try:
        with av.open(io.BytesIO(sample), "r", options=options, metadata_errors="replace") as container:
            to_float = av.AudioResampler("flt")
            for frame in _frames(container):
                seconds += frame.samples / frame.sample_rate
                if seconds > MAX_SECONDS + _CODEC_PADDING_SECONDS:
                    raise _refusal(f"The recording is longer than {MAX_SECONDS} s. Trim it.")
                for converted in to_float.resample(frame):
                    channels = converted.to_ndarray().reshape(converted.samples, -1)
                    peak = max(peak, float(np.ptp(channels, axis=0).max()) / 2)  # an offset is no sound
            reader = container.format.name.partition(",")[0]
    except (av.FFmpegError, IndexError, ValueError, OSError):
        raise _refusal(
            "The file is not audio, or is damaged. Send wav, mp3, flac, ogg, m4a, aac or webm."
        ) from None
    if seconds < MIN_SECONDS:
        raise _refusal(f"The recording lasts {seconds:.1f} s. It needs at least {MIN_SECONDS} s.")
    if not peak > _SILENCE:
        raise _refusal("The recording is silent. Check the microphone.")
    return _MEDIA_TYPES[reader]


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    """Players skip a packet that is no audio, such as a tag or padding at the end, and so do we."""
    for packet in container.demux(audio=0):
        with suppress(av.InvalidDataError):
            yield from (frame for frame in packet.decode() if isinstance(frame, av.AudioFrame))


def _refusal(problem: str) -> OmnibusError:
    return invalid_field("audio_sample", problem)
