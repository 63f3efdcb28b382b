"""Caches encoded reference audio, and encodes each reference once however many requests wait for it."""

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

# This counts references. Each is at most 30 s long, and takes a few megabytes of device memory.
CAPACITY = 64


@dataclass
class _PendingEncode:
    task: asyncio.Task[Any]
    waiters: int = 0


class ReferenceCache:
    def __init__(self, cloner: ReferenceEncoder, scheduler: Scheduler) -> None:
        self._cloner = cloner
        self._scheduler = scheduler
        self._features: LRUCache[bytes, Any] = LRUCache(CAPACITY)
        self._pending: dict[bytes, _PendingEncode] = {}
        self._encode_lock = asyncio.Lock()

    async def encode(self, request: SpeechRequest, voice: Voice) -> Voice:
        """Return the voice with the `features` of its reference audio filled in."""
        voice = await self._encode_sample(request, voice)
        if voice.second is None:
            return voice
        second = await self._encode_sample(request, voice.second)
        return replace(voice, second=second, key=(voice.key or b"") + (second.key or b""))

    async def _encode_sample(self, request: SpeechRequest, voice: Voice) -> Voice:
        if voice.sample is None:
            return voice
        mode = self._cloner.mode(request, voice)
        key = await asyncio.to_thread(_cache_key, self._cloner.model, mode, voice.sample)
        if key not in self._features:
            self._features[key] = await self._encode_once(key, voice.sample, voice.field, mode)
        return replace(voice, sample=None, key=key, features=self._features[key])

    async def _encode_once(self, key: bytes, sample: bytes, field: str, mode: str) -> Any:
        """Start or join the encoding of a reference. It is cancelled when its last waiter leaves."""
        if key not in self._pending:
            self._pending[key] = _PendingEncode(asyncio.create_task(self._encode(sample, field, mode)))
        encoding = self._pending[key]
        encoding.waiters += 1
        try:
            return await asyncio.shield(encoding.task)
        finally:
            encoding.waiters -= 1
            if not encoding.waiters:
                self._pending.pop(key).task.cancel()

    async def _encode(self, sample: bytes, field: str, mode: str) -> Any:
        samples = await asyncio.to_thread(_decode_reference, sample, field, self._cloner.sample_rate)
        inputs, results = await asyncio.to_thread(self._cloner.preprocess, samples), []

        def job() -> Job:
            results.append((yield from self._cloner.encode(inputs, mode)))

        async with self._encode_lock:
            async for _ in self._scheduler.run(job()):
                pass
        return results[0]


def _cache_key(model: str, mode: str, sample: bytes) -> bytes:
    return hashlib.sha256(repr((model, mode)).encode() + sample).digest()


def _decode_reference(sample: bytes, field: str, rate: int) -> Samples:
    check_reference_audio(sample, field)
    return decode_mono(sample, field, rate, MAX_SECONDS)
