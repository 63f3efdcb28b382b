"""Checks that a recording is usable as reference audio for voice cloning."""

import av
import numpy as np

from omnibus.errors import OmnibusError, invalid_field
from omnibus.protocol.requests.voices import MAX_SAMPLE_BYTES
from omnibus_services.media.audio_io import MEDIA_TYPES, decode_frames, open_container

MIN_SECONDS, MAX_SECONDS = 1, 30
_CODEC_PADDING_SECONDS = 0.15
_SILENCE_PEAK = 10 ** (-60 / 20)  # This is -60 dBFS.


def check_reference_audio(sample: bytes, field: str = "audio_sample") -> str:
    """Check the recording, and return its media type. This blocks.

    Decoding stops at the limit, so a small file that holds hours is refused quickly.
    """
    if len(sample) > MAX_SAMPLE_BYTES:
        raise OmnibusError("too_large", f"{field}: The file is over 10 MiB.", field)
    seconds = peak = 0.0
    with open_container(sample, field, MEDIA_TYPES) as container:
        to_float = av.AudioResampler("flt")
        for frame in decode_frames(container):
            seconds += frame.samples / frame.sample_rate
            if seconds > MAX_SECONDS + _CODEC_PADDING_SECONDS:
                raise invalid_field(field, f"The recording is longer than {MAX_SECONDS} s. Trim it.")
            for converted in to_float.resample(frame):
                channels = converted.to_ndarray().reshape(converted.samples, -1)
                # Peak-to-peak ignores a DC offset.
                peak = max(peak, float(np.ptp(channels, axis=0).max()) / 2)
        demuxer = container.format.name.partition(",")[0]
    if seconds < MIN_SECONDS:
        raise invalid_field(field, f"The recording lasts {seconds:.1f} s. It needs at least {MIN_SECONDS} s.")
    if not peak > _SILENCE_PEAK:
        raise invalid_field(field, "The recording is silent. Check the microphone.")
    return MEDIA_TYPES[demuxer]
