"""Encodes a reference once, however many requests wait for it, for any family that clones."""

import asyncio
import hashlib
from dataclasses import dataclass, replace
from typing import Any

from cachetools import LRUCache

from omnibus.encoders import Samples
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.media.audio_io import decode_mono
from omnibus_services.media.reference_audio import MAX_SECONDS, check_reference_audio
from omnibus_services.runtime.jobs import Job
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.voices.voice import ReferenceEncoder, Voice

CAPACITY = 64  # references. Each is of at most 30 s, and takes a few megabytes of the device.


@dataclass
class _Encoding:
    task: asyncio.Task[Any]
    waiters: int = 0


class ReferenceCache:
    def __init__(self, cloner: ReferenceEncoder, scheduler: Scheduler) -> None:
        self._cloner = cloner
        self._scheduler = scheduler
        self._features: LRUCache[bytes, Any] = LRUCache(CAPACITY)
        self._under_way: dict[bytes, _Encoding] = {}
        self._encoder = asyncio.Lock()

    async def encode(self, request: SpeechRequest, voice: Voice) -> Voice:
        """The voice, with the `features` of its sample."""
        if voice.sample is None:
            return voice
        mode = self._cloner.mode(request, voice)
        key = await asyncio.to_thread(_key, self._cloner.model, mode, voice.sample)
        if key not in self._features:
            self._features[key] = await self._shared(key, voice.sample, mode)
        return replace(voice, sample=None, key=key, features=self._features[key])

    async def _shared(self, key: bytes, sample: bytes, mode: str) -> Any:
        """An encoding goes on for as long as anyone waits for it, and no longer."""
        if key not in self._under_way:
            self._under_way[key] = _Encoding(asyncio.create_task(self._encode(sample, mode)))
        encoding = self._under_way[key]
        encoding.waiters += 1
        try:
            return await asyncio.shield(encoding.task)
        finally:
            encoding.waiters -= 1
            if not encoding.waiters:
                self._under_way.pop(key).task.cancel()

    async def _encode(self, sample: bytes, mode: str) -> Any:
        samples = await asyncio.to_thread(_decoded, sample, self._cloner.sample_rate)
        heard, made = await asyncio.to_thread(self._cloner.heard, samples), []

        def job() -> Job:
            made.append((yield from self._cloner.encode(heard, mode)))

        async with self._encoder:
            async for _ in self._scheduler.run(job()):
                pass
        return made[0]


def _key(model: str, mode: str, sample: bytes) -> bytes:
    return hashlib.sha256(repr((model, mode)).encode() + sample).digest()


def _decoded(sample: bytes, rate: int) -> Samples:
    check_reference_audio(sample, "ref_audio")
    return decode_mono(sample, "ref_audio", rate, MAX_SECONDS)
