"""Makes test audio, in the containers that recording tools write."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import av
import numpy as np
import soundfile

from omnibus import Audio, Client
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec


def hum(seconds=2.0, rate=16_000, channels=1, hertz=220):
    wave = 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)
    return np.tile(wave[:, None], channels).astype(np.float32)


def saved(samples, rate=16_000, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def muxed(container_name, codec, samples=None, rate=48_000):
    samples = hum(rate=rate) if samples is None else samples[:, None]
    file = io.BytesIO()
    with av.open(file, "w", container_name) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), format="flt", layout="mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@cache
def load_piper():
    return family_of("piper").load(ModelSpec("piper", "piper"), Client())


@cache
def said(text, rate=16_000):
    """Return the text in Piper's voice, with the same samples each time."""

    async def speak():
        frames = await load_piper().accept({"input": text, "seed": 1, "sample_rate": rate}, None)
        return np.concatenate([frame.samples async for frame in frames if isinstance(frame, Audio)])

    with ThreadPoolExecutor(1) as thread:  # The test may have an event loop of its own.
        return thread.submit(asyncio.run, speak()).result()
