"""Serves one Wyoming connection: its requests one after another, until a failure or a hang-up."""

import asyncio
import io
import logging
import time
import wave
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from wyoming import asr, audio, ping, tts
from wyoming.error import Error
from wyoming.event import Event, async_write_event

from omnibus import OmnibusError
from omnibus.audio import Encoding
from omnibus.errors import invalid_field, validate_fields
from omnibus.protocol import wire
from omnibus.protocol.kinds import TRANSCRIPTION
from omnibus.protocol.request_ids import new_request_id, request_id
from omnibus.protocol.requests.base import MAX_PROMPT_CHARACTERS, Request
from omnibus.transcripts import Transcript, TranscriptionRequest
from omnibus_gateway.dispatch.calls import WorkerCall
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher, SpeechParams
from omnibus_gateway.log_fields import note_error, note_model, start_notes
from omnibus_gateway.wyoming import events
from omnibus_gateway.wyoming.models import Models

IDLE_SECONDS = 60.0
MAX_RECORDING_BYTES = 8 * 1024 * 1024
_LINGER_SECONDS = 2

log = logging.getLogger(__name__)


class Session:
    """One task reads and another answers, so that a hang-up is noticed while a worker is busy."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        dispatcher: SpeechDispatcher,
        models: Models,
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._dispatcher = dispatcher
        self._models = models
        self._events: asyncio.Queue[Request] = asyncio.Queue(4)
        self._is_busy = self._is_stopping = False

    async def run(self) -> None:
        tasks = asyncio.create_task(self._read_events()), asyncio.create_task(self._answer_requests())
        try:
            (first, *_), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        try:
            first.result()
        except (EOFError, OSError):
            pass
        except OmnibusError as error:
            await self.fail(error)
        except Exception:
            log.exception("A request failed.")
            await self.fail(OmnibusError("internal", "The server failed on this request. See its log."))

    async def fail(self, error: OmnibusError) -> None:
        """Send the error and hang up. Home Assistant would ignore the event alone, and wait for ever."""
        log.info("Closed a connection", extra={"fields": {"code": error.code}})
        with suppress(OSError, RuntimeError):  # uvloop raises the second for a socket that has closed.
            async with asyncio.timeout(_LINGER_SECONDS):
                await self._send(Error(text=error.message, code=error.code).event())
                self._writer.write_eof()
                # To close with input unread would reset the connection, and the client could lose the error.
                while await self._reader.read(events.MAX_PART_BYTES):
                    pass

    def stop(self) -> None:
        """End the connection, once the request under way has been answered."""
        self._is_stopping = True
        if not self._is_busy:
            self._writer.close()

    async def _read_events(self) -> None:
        while True:
            event = await events.read_event(self._reader)
            if isinstance(event, events.Describe):
                await self._send(await self._models.describe())
            elif isinstance(event, events.Ping):
                await self._send(ping.Pong(event.text).event())
            if not isinstance(event, events.Describe | events.Ping | events.Unknown):
                await self._events.put(event)
            elif self._events.empty():
                self._events.put_nowait(events.Unknown())  # This shows that the client is not idle.
            await asyncio.sleep(0)  # A full buffer of small events would hold up the other connections.

    async def _next_event(self) -> Request:
        while True:
            try:
                async with asyncio.timeout(IDLE_SECONDS):
                    event = await self._events.get()
            except TimeoutError:
                raise OmnibusError("caller_stalled", f"No event has come for {IDLE_SECONDS:g} s.") from None
            if not isinstance(event, events.Unknown):
                return event

    async def _send(self, event: Event) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        async with asyncio.timeout(wire.STALL_SECONDS):  # A timeout is an `OSError`, as a hang-up is.
            await async_write_event(event, self._writer)

    async def _answer_requests(self) -> None:
        while not self._is_stopping:
            match event := await self._next_event():
                case events.SynthesizeStart():
                    with self._request("synthesize"):
                        await self._synthesize(event)
                case events.Transcribe() | events.AudioStart():
                    with self._request("transcribe"):
                        await self._transcribe(event)
                case _:
                    raise events.out_of_order(event, "`synthesize-start` or `audio-start` first")

    @contextmanager
    def _request(self, route: str) -> Iterator[None]:
        """Name the request in every stage's log, and record it in this one."""
        request_id.set(new_request_id())
        started, outcome, self._is_busy = time.monotonic(), "cancelled", True
        error_fields = start_notes()
        try:
            yield
            outcome = "ok"
        except OmnibusError as error:
            outcome = error.code
            note_error(error)
            raise
        finally:
            self._is_busy = False
            fields = {"route": route, "outcome": outcome, "seconds": round(time.monotonic() - started, 3)}
            log.info("Request", extra={"fields": fields | error_fields})

    async def _synthesize(self, start: events.SynthesizeStart) -> None:
        text, more = (start.text, None) if isinstance(start, events.Synthesize) else ("", self._read_text())
        model, voice = await self._models.find_voice(start.voice)
        fields = {"input": text, "model": model, "voice": voice, "language": start.voice.language}
        params = validate_fields(SpeechParams, fields | {"ssml": start.text_format == "ssml"})
        async with self._dispatcher.open_stream(await self._dispatcher.plan(params), more) as frames:
            encoding = Encoding(frames, "pcm")
            await encoding.start()
            rate, channels = encoding.encoder.signal.sample_rate, encoding.encoder.signal.channels
            await self._send(audio.AudioStart(rate, 2, channels).event())
            async for chunk in encoding:
                await self._send(audio.AudioChunk(rate, 2, channels, chunk).event())
        if encoding.end.finish_reason == "length":
            raise OmnibusError("internal", "The model reached its limit of length before the text's end.")
        await self._send(audio.AudioStop().event())
        if more:
            await self._send(tts.SynthesizeStopped().event())

    async def _read_text(self) -> AsyncIterator[str]:
        while not isinstance(event := await self._next_event(), events.SynthesizeStop):
            if isinstance(event, events.SynthesizeChunk):
                if event.text:
                    yield event.text
            elif not isinstance(event, events.Synthesize):  # That repeats the text, for older servers.
                raise events.out_of_order(event, "`synthesize-chunk` or `synthesize-stop`")

    async def _transcribe(self, first: events.Transcribe | events.AudioStart) -> None:
        settings = first if isinstance(first, events.Transcribe) else events.Transcribe()
        note_model(settings.name)
        model = await self._models.find_transcriber(settings.name, settings.language)
        file = await self._read_recording(await self._next_event() if first is settings else first)
        # A transcriber keeps the end of a long prompt, and the names matter most.
        prompt = ", ".join([*settings.transcript_terms, *settings.transcript_names])[-MAX_PROMPT_CHARACTERS:]
        fields = {"file": file, "language": settings.language, "prompt": prompt}
        call = WorkerCall(TRANSCRIPTION, settings.name, model, validate_fields(TranscriptionRequest, fields))
        transcript = Transcript()
        await self._send(asr.TranscriptStart(language=settings.language).event())
        async with self._dispatcher.open_stream(call) as frames:
            async for frame in frames:
                before = transcript.text
                transcript.add(frame)
                if transcript.text != before:
                    await self._send(asr.TranscriptChunk(transcript.text).event())
        language = settings.language or (transcript.end.result or {}).get("language")
        await self._send(asr.Transcript(transcript.text, language=language).event())
        await self._send(asr.TranscriptStop().event())

    async def _read_recording(self, first: Request) -> bytes:
        """Return the audio up to `audio-stop` as a WAV file. A chunk may come in place of `audio-start`."""
        if not isinstance(first, events.AudioStart):
            raise events.out_of_order(first, "`audio-start`")
        file, size = io.BytesIO(), 0
        event: Request = first
        with wave.open(file, "wb") as wav:
            wav.setparams((first.channels, first.width, first.rate, 0, "NONE", ""))
            while not isinstance(event, events.AudioStop):
                if isinstance(event, events.AudioChunk):
                    if (event.rate, event.width, event.channels) != (first.rate, first.width, first.channels):
                        raise invalid_field("audio-chunk", "Keep one `rate`, `width` and `channels`.")
                    if (size := size + len(event.payload)) > MAX_RECORDING_BYTES:
                        message = f"A recording may have {MAX_RECORDING_BYTES:,} bytes. Send a shorter one."
                        raise OmnibusError("too_large", message)
                    wav.writeframesraw(event.payload)
                elif event is not first:
                    raise events.out_of_order(event, "`audio-chunk` or `audio-stop`")
                event = await self._next_event()
            if not size:  # A satellite that heard nothing should get an empty transcript, and no error.
                wav.writeframesraw(bytes(first.width * first.channels * first.rate // 10))
        return file.getvalue()
