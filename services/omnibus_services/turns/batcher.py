"""Gathers the audio that all streams have waiting, and runs the VAD over it in one call."""

import asyncio

from omnibus.encoders import Samples
from omnibus_services.engine.vad import VadStream


class VadBatcher:
    async def score(self, stream: VadStream, frames: Samples) -> list[float]:
        return list(map(float, await asyncio.to_thread(stream.feed, frames.ravel())))
