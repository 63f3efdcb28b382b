"""Gives the probability of speech in each frame of one stream of PCM."""

import asyncio
from collections.abc import AsyncIterator
from itertools import groupby

from omnibus.encoders import Samples
from omnibus.noise_gate import NoiseGate, measure
from omnibus_services.engine.vad import SAMPLE_RATE, VAD_FRAME_SAMPLES, VadStream
from omnibus_services.turns.batcher import VadBatcher
from omnibus_services.turns.resampler import Resampler

_HANGOVER_SECONDS = 0.3
_FRAME_SECONDS = VAD_FRAME_SAMPLES / SAMPLE_RATE


class StreamScorer:
    """The VAD is not run on steady noise, which is most of a call."""

    def __init__(self, batcher: VadBatcher, sample_rate: int) -> None:
        self._batcher = batcher
        self._sample_rate = sample_rate
        self._resampler = Resampler(sample_rate)
        self._gate = NoiseGate(_HANGOVER_SECONDS)
        self._vad = VadStream()

    @property
    def seconds(self) -> float:
        return self._resampler.samples_in / self._sample_rate

    async def score(self, pcm: bytes) -> AsyncIterator[tuple[Samples, float]]:
        """Yield each frame that `pcm` completes, with its probability."""
        step = 2 * self._sample_rate  # A stream that is catching up must hold up no batch for long.
        for start in range(0, len(pcm), step):
            if start:
                await asyncio.sleep(0)
            frames = self._vad.take_frames(self._resampler.feed(pcm[start : start + step]))
            powers = zip(*(band.tolist() for band in measure(frames)), strict=True)
            for is_open, group in groupby(self._gate.step(each, _FRAME_SECONDS) for each in powers):
                count = len(list(group))
                run, frames = frames[:count], frames[count:]
                if is_open:
                    probabilities = await self._batcher.score(self._vad, run)
                else:
                    probabilities = [0.0] * count
                    self._vad.skip(count)
                for pair in zip(run, probabilities, strict=True):
                    yield pair
