"""Checks that a recording will do as a voice's sample."""

import av
import numpy as np

from omnibus.errors import OmnibusError, invalid_field
from omnibus.voices import MAX_SAMPLE_BYTES
from omnibus_services.recordings import MEDIA_TYPES, frames_of, opened

MIN_SECONDS, MAX_SECONDS = 1, 30
_CODEC_PADDING_SECONDS = 0.15
_SILENCE = 10 ** (-60 / 20)  # of full scale


def checked_media_type(sample: bytes) -> str:
    """Blocks. Decoding stops at the limit, so a small file that holds hours is refused quickly."""
    if len(sample) > MAX_SAMPLE_BYTES:
        raise OmnibusError("too_large", "audio_sample: The file is over 10 MiB.", "audio_sample")
    seconds = peak = 0.0
    with opened(sample, "audio_sample", MEDIA_TYPES) as container:
        to_float = av.AudioResampler("flt")
        for frame in frames_of(container):
            seconds += frame.samples / frame.sample_rate
            if seconds > MAX_SECONDS + _CODEC_PADDING_SECONDS:
                raise _refusal(f"The recording is longer than {MAX_SECONDS} s. Trim it.")
            for converted in to_float.resample(frame):
                channels = converted.to_ndarray().reshape(converted.samples, -1)
                peak = max(peak, float(np.ptp(channels, axis=0).max()) / 2)  # an offset is no sound
        reader = container.format.name.partition(",")[0]
    if seconds < MIN_SECONDS:
        raise _refusal(f"The recording lasts {seconds:.1f} s. It needs at least {MIN_SECONDS} s.")
    if not peak > _SILENCE:
        raise _refusal("The recording is silent. Check the microphone.")
    return MEDIA_TYPES[reader]


def _refusal(problem: str) -> OmnibusError:
    return invalid_field("audio_sample", problem)
