"""The `transcriber` stage serves any family's speech-to-text model."""

import asyncio
from typing import Any, Protocol

from omnibus.client import Client
from omnibus.errors import validate_fields
from omnibus.transcripts import TranscriptionRequest
from omnibus_services.engine.loading.device import guard_device
from omnibus_services.engine.vad import load_vad
from omnibus_services.runtime.jobs import Job
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput, refuse_more
from omnibus_services.runtime.workload import expect_audio
from omnibus_services.transcriber.chunker import AudioChunker


class Transcriber(Protocol):
    capabilities: dict[str, Any]
    max_jobs: int
    cache_slots: int  # The model has memory for this many windows.

    def check(self, request: TranscriptionRequest) -> None:
        """Refuse what the model cannot do, before the request queues."""

    def transcribe(self, request: TranscriptionRequest, chunker: AudioChunker) -> Job:
        """Yield a `Text` for each segment, then an `End` whose result has the language."""


class TranscriberStage:
    stage = "transcriber"

    def __init__(self, transcriber: Transcriber, client: Client) -> None:
        self.capabilities = transcriber.capabilities
        self.max_jobs = transcriber.max_jobs
        self._transcriber = transcriber
        self._scheduler = Scheduler(cache_slots=transcriber.cache_slots)
        load_vad()

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = validate_fields(TranscriptionRequest, fields)
        await asyncio.to_thread(self._transcriber.check, request)
        chunker = await asyncio.to_thread(AudioChunker, request.file, keep_noise=bool(request.words))
        expect_audio(chunker.seconds)
        job = self._transcriber.transcribe(request, chunker)
        return self._scheduler.run(guard_device(job, "Try again when the worker is less busy."))


create_service = TranscriberStage  # The registry looks for this name in every stage.
