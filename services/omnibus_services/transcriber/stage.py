"""The `transcriber` stage serves any family's speech-to-text model."""

import asyncio
from collections import deque
from typing import Any, Protocol

from omnibus.client import Client
from omnibus.errors import validate_fields
from omnibus.protocol.frames import End, Text
from omnibus.transcripts import TranscriptionRequest
from omnibus_services.engine.loading.device import guard_device
from omnibus_services.engine.vad import SAMPLE_RATE, load_vad
from omnibus_services.runtime.jobs import Job
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput, refuse_more
from omnibus_services.runtime.workload import expect_audio
from omnibus_services.transcriber.chunker import AudioChunker
from omnibus_services.transcriber.window import Window


class Transcription(Protocol):
    """Transcribes one recording, whose pieces start in order and may run at the same time."""

    def transcribe(self, audio: Window) -> Job:
        """Yield a `Text` for each segment of the next piece."""

    def end(self, seconds: float) -> End:
        """Return the last frame, whose result has the language."""


class Transcriber(Protocol):
    capabilities: dict[str, Any]
    max_jobs: int
    cache_slots: int  # The model has memory for this many windows.

    def check(self, request: TranscriptionRequest) -> None:
        """Refuse what the model cannot do, before the request queues."""

    def start(self, request: TranscriptionRequest) -> Transcription: ...

    def align(self, words: list[str], language: str | None, chunker: AudioChunker) -> Job:
        """Yield `Text` frames that time the words, and then an `End`."""


class TranscriberStage:
    stage = "transcriber"

    def __init__(self, transcriber: Transcriber, client: Client) -> None:
        self.capabilities = transcriber.capabilities
        self.max_jobs = transcriber.max_jobs
        self._transcriber = transcriber
        self._scheduler = Scheduler(cache_slots=transcriber.cache_slots)
        self._num_recordings = 0
        load_vad()

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = validate_fields(TranscriptionRequest, fields)
        await asyncio.to_thread(self._transcriber.check, request)
        chunker = await asyncio.to_thread(AudioChunker, request.file, keep_noise=bool(request.words))
        expect_audio(chunker.seconds)
        if request.words:
            return self._run(self._transcriber.align(request.words, request.language, chunker))
        return self._transcribe(await asyncio.to_thread(self._transcriber.start, request), chunker)

    def _run(self, job: Job) -> Frames:
        return self._scheduler.run(guard_device(job))

    async def _transcribe(self, transcription: Transcription, chunker: AudioChunker) -> Frames:
        """Run each piece as a job, so that the scheduler batches them and counts them as this caller's."""
        pieces, num_segments = deque[asyncio.Task[list[Text]]](), 0
        self._num_recordings += 1
        try:
            while pieces or not chunker.ended:
                if not chunker.ended and len(pieces) < self._max_pieces:
                    if chunker.window.speech.any():
                        job = transcription.transcribe(chunker.window)
                        pieces.append(asyncio.create_task(self._collect(job)))
                    await asyncio.to_thread(chunker.advance, len(chunker.window))
                    continue
                for frame in await pieces.popleft():
                    text = frame.text if num_segments else frame.text.lstrip()
                    segments = [{"id": num_segments, **fields} for fields in frame.segments or ()]
                    yield Text(text=text, segments=segments, words=frame.words)
                    num_segments += 1
        finally:
            self._num_recordings -= 1
            for piece in pieces:
                piece.cancel()
            await asyncio.gather(*pieces, return_exceptions=True)
        yield transcription.end(chunker.num_samples / SAMPLE_RATE)

    @property
    def _max_pieces(self) -> int:
        """Recordings share half of the slots for running ahead, so a new request finds a free one."""
        return max(1, (self._transcriber.cache_slots + 1) // 2 // self._num_recordings)

    async def _collect(self, job: Job) -> list[Text]:
        return [frame async for frame in self._run(job) if isinstance(frame, Text)]


create_service = TranscriberStage  # The registry looks for this name in every stage.
