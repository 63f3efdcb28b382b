"""Applies a request's `speed`, `sample_rate`, `volume_multiplier` and `dtype` to any model's stream."""

import asyncio
from contextlib import aclosing, suppress

import av
import numpy as np
from av.filter import Graph

from omnibus.encoders import Samples, channel_layout, to_int16
from omnibus.protocol.frames import Audio, End, Text
from omnibus.protocol.requests.decoders import AudioDecoderRequest
from omnibus.protocol.requests.sound import SoundRequest
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.word_times import shift_words
from omnibus_services.media.limiter import Limiter
from omnibus_services.runtime.service import Frames

# Text splitters can produce punctuation alone, and players fail on an empty file, so it gets this silence.
SILENCE_SECONDS = 0.1
# Limiting this many samples takes about as long as a hop to a thread, so it is done on the event loop.
SHORT_CHUNK = 16_384


class Postprocessor:
    """Resamples and time-stretches float32 audio of shape `[n]` or `[channels, n]`.

    The output does not depend on how the input is chunked.
    """

    def __init__(self, model_rate: int, rate: int, speed: float, channels: int = 1) -> None:
        self._model_rate = model_rate
        self._channels = channels
        self._layout = channel_layout(channels)
        self._samples_in = 0
        # atempo keeps the pitch. It goes no slower than half, and skips audio beyond double.
        tempos = [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        self._graph = graph = Graph()
        graph.threads = 1
        graph.link_nodes(
            graph.add_abuffer(format="fltp", layout=self._layout, sample_rate=model_rate),
            # A fixed frame size keeps the input's chunk boundaries from affecting the output.
            graph.add("asetnsamples", "n=512:pad=0"),
            *(graph.add("atempo", str(tempo)) for tempo in tempos),
            graph.add("aresample", str(rate)),
            graph.add("aformat", "sample_fmts=fltp"),
            graph.add("abuffersink"),
        ).configure()

    def process(self, samples: Samples) -> Samples:
        planes = np.ascontiguousarray(np.atleast_2d(samples))
        frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=self._layout)
        frame.sample_rate = self._model_rate
        frame.pts = self._samples_in
        self._samples_in += frame.samples
        self._graph.push(frame)
        return self._drain()

    def finish(self) -> Samples:
        self._graph.push(None)
        return self._drain()

    def _drain(self) -> Samples:
        chunks = [_silence(self._channels, 0)]
        with suppress(BlockingIOError, EOFError):
            while True:
                planes = self._graph.pull().to_ndarray().astype(np.float32, copy=False)
                chunks.append(planes if self._channels > 1 else planes[0])
        return np.concatenate(chunks, axis=-1)


async def postprocess(
    frames: Frames,
    request: SpeechRequest | SoundRequest | AudioDecoderRequest,
    model_rate: int,
    channels: int = 1,
    seconds: float | None = None,
    levelled: bool = False,
) -> Frames:
    """Convert a model's frames as the request asks. `seconds` fixes their duration before `speed` applies.

    Speech has its peaks limited if anything may have raised them: the request, or a model that has
    `levelled` it. Other audio keeps its samples.
    """
    rate = request.sample_rate or model_rate
    postprocessor = None
    if (rate, request.speed) != (model_rate, 1):
        postprocessor = await asyncio.to_thread(Postprocessor, model_rate, rate, request.speed, channels)
    volume, limiter = 1.0, None
    if not isinstance(request, SoundRequest) and (
        levelled or postprocessor or request.volume_multiplier != 1
    ):
        volume, limiter = request.volume_multiplier, Limiter(rate)
    length = None if seconds is None else max(round(seconds / request.speed * rate), 1)
    sent, model_seconds = 0, 0.0

    def convert(samples: Samples) -> Samples:
        samples = postprocessor.process(samples) if postprocessor else samples
        return limiter.process(samples * volume) if limiter else samples

    def finish() -> Samples:
        samples = postprocessor.finish() if postprocessor else _silence(channels, 0)
        return np.concatenate([limiter.process(samples * volume), limiter.finish()]) if limiter else samples

    def audio_frame(samples: Samples) -> Audio:
        nonlocal sent
        if length:  # The filters' output length is a few milliseconds off.
            samples = samples[..., : length - sent]
        sent += samples.shape[-1]
        return Audio(samples=to_int16(samples) if request.dtype == "int16" else samples, sample_rate=rate)

    async with aclosing(frames):
        async for frame in frames:
            if isinstance(frame, Audio):
                model_seconds += frame.seconds
                is_slow = postprocessor or (limiter and len(frame.samples) > SHORT_CHUNK)
                yield audio_frame(
                    await asyncio.to_thread(convert, frame.samples) if is_slow else convert(frame.samples)
                )
                continue
            if isinstance(frame, Text):
                frame = shift_words(frame, model_seconds, request.speed)
            if isinstance(frame, End):
                if postprocessor or limiter:
                    yield audio_frame(await asyncio.to_thread(finish))
                if missing := (length or sent or round(rate * SILENCE_SECONDS)) - sent:
                    yield audio_frame(_silence(channels, missing))
                frame.usage.audio_seconds = sent / rate
            yield frame


def _silence(channels: int, length: int) -> Samples:
    return np.zeros((channels, length) if channels > 1 else length, np.float32)
