"""Recordings as people's tools save them."""

import io

import av
import numpy as np
import soundfile


def hum(seconds=2.0, rate=16_000, channels=1, hertz=220):
    wave = 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)
    return np.tile(wave[:, None], channels).astype(np.float32)


def saved(samples, rate=16_000, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def muxed(container_name, codec):
    file = io.BytesIO()
    with av.open(file, "w", container_name) as container:
        stream = container.add_stream(codec, 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(hum(rate=48_000).T.copy(), format="flt", layout="mono")
        frame.sample_rate = 48_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
