"""Makes videos whose sound starts late or has holes."""

import io
from fractions import Fraction

import av
import numpy as np

RATE = 48_000


def video(container_name, codec, sounds, clock=0, pictures=True):
    """Mux `sounds`, which maps start times to samples at 48 kHz. The file's own clock starts at `clock`."""
    file, packets = io.BytesIO(), []
    with av.open(file, "w", container_name) as container:
        if pictures:
            track = container.add_stream("mpeg2video" if "mpeg" in container_name else "mpeg4", 25)
            track.width = track.height = 16
            for n in range(round(25 * (max(sounds) + len(sounds[max(sounds)]) / RATE))):
                picture = av.VideoFrame.from_ndarray(np.zeros((24, 16), np.uint8), format="yuv420p")
                picture.pts = round(25 * clock) + n
                packets += track.encode(picture)
            packets += track.encode(None)
        stream = container.add_stream(codec, RATE, layout="mono")
        stream.bit_rate = 64_000
        container.start_encoding()
        size = stream.codec_context.frame_size or 1024
        for start, samples in sounds.items():
            padded = np.pad(samples, (0, -len(samples) % size))
            for first in range(0, len(padded), size):
                frame = av.AudioFrame.from_ndarray(padded[None, first : first + size], "flt", "mono")
                frame.sample_rate, frame.time_base = RATE, Fraction(1, RATE)
                frame.pts = round((round(25 * clock) / 25 + start) * RATE) + first
                packets += stream.encode(frame)
        packets += stream.encode(None)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()
