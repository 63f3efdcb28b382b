"""Encodes a reference once, however many requests wait for it, for any family that clones."""

import asyncio
import hashlib
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from typing import Any

from omnibus.encoders import Samples
from omnibus.requests import SpeechRequest
from omnibus_services.recordings import mono_start
from omnibus_services.runtime.jobs import Job
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.samples import MAX_SECONDS, checked_media_type
from omnibus_services.tts.adapter import Cloner, Voice

CAPACITY = 64  # references. Each is of at most 30 s, and takes a few megabytes of the device.


class Conditioning:
    def __init__(self, cloner: Cloner, scheduler: Scheduler) -> None:
        self._cloner = cloner
        self._scheduler = scheduler
        self._encodings: OrderedDict[bytes, asyncio.Task[Any]] = OrderedDict()  # the longest unused first
        self._encoder = asyncio.Lock()

    async def encoded(self, request: SpeechRequest, voice: Voice) -> Voice:
        """The voice, with the `features` of its sample."""
        if voice.sample is None:
            return voice
        mode = self._cloner.mode(request, voice)
        key = await asyncio.to_thread(_key, self._cloner.model, mode, voice.sample)
        if (encoding := self._encodings.get(key)) is None:
            encoding = self._encodings[key] = asyncio.create_task(self._encode(voice.sample, mode))
            encoding.add_done_callback(partial(self._settle, key))
        self._encodings.move_to_end(key)
        # The shield keeps a caller who hangs up from taking the work away from the others.
        return replace(voice, sample=None, key=key, features=await asyncio.shield(encoding))

    async def _encode(self, sample: bytes, mode: str) -> Any:
        samples = await asyncio.to_thread(_decoded, sample, self._cloner.sample_rate)
        heard, made = await asyncio.to_thread(self._cloner.heard, samples), []

        def job() -> Job:
            made.append((yield from self._cloner.encode(heard, mode)))

        async with self._encoder:
            async for _ in self._scheduler.run(job()):
                pass
        return made[0]

    def _settle(self, key: bytes, encoding: asyncio.Task[Any]) -> None:
        if encoding.cancelled() or encoding.exception():
            del self._encodings[key]
        finished = [key for key, task in self._encodings.items() if task.done() and not _failed(task)]
        for oldest in finished[:-CAPACITY]:
            del self._encodings[oldest]


def _failed(task: asyncio.Task[Any]) -> bool:
    return task.cancelled() or task.exception() is not None


def _key(model: str, mode: str, sample: bytes) -> bytes:
    return hashlib.sha256(repr((model, mode)).encode() + sample).digest()


def _decoded(sample: bytes, rate: int) -> Samples:
    checked_media_type(sample, "ref_audio")
    return mono_start(sample, "ref_audio", rate, MAX_SECONDS)
