"""Serves /v1/audio/speech/stream: vLLM-Omni's messages, for text that is still being written."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from litestar import WebSocket, websocket

from omnibus import End, OmnibusError
from omnibus.errors import invalid_field, quote_text, validate_fields
from omnibus.protocol.requests.base import Request
from omnibus.protocol.requests.speech import MAX_INPUT_CHARACTERS
from omnibus.text import TextSplitter
from omnibus.voice_continuity import VoiceContinuity
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher, SpeechParams, SpeechPlan
from omnibus_gateway.responses.sockets import JsonSocket, accept_socket

CONFIG_SECONDS = 10.0
IDLE_SECONDS = 30.0
# A fast writer must not fill the gateway's memory. An utterance's end counts as one character.
_MAX_QUEUED_CHARACTERS = 2 * MAX_INPUT_CHARACTERS
# A file is sent as one message, so all of it has to be in memory.
MAX_FILE_BYTES = 32 * 1024 * 1024

_SendAudio = Callable[[bytes, int], Awaitable[None]]


class _SessionConfig(SpeechParams):
    input: str = ""
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"


class _InputText(Request):
    text: str


@dataclass(frozen=True)
class _Segment:
    plan: SpeechPlan
    stream_audio: bool
    position: dict[str, int]


@dataclass(frozen=True)
class _UtteranceEnd:
    utterance_index: int
    total_sentences: int


@websocket("/v1/audio/speech/stream")
async def stream_speech(socket: WebSocket[Any, Any, Any], dispatcher: SpeechDispatcher) -> None:
    async with accept_socket(socket) as (json_socket, tasks):
        session = _Session(json_socket, dispatcher)
        synthesis = tasks.create_task(session.synthesize_in_order())
        await session.receive_events()
        synthesis.cancel()


class _Session:
    """Text is read while earlier text is being spoken, so a disconnect is noticed at once."""

    def __init__(self, socket: JsonSocket, dispatcher: SpeechDispatcher) -> None:
        self._socket = socket
        self._dispatcher = dispatcher
        self._queue: asyncio.Queue[_Segment | _UtteranceEnd] = asyncio.Queue()
        self._queued_characters = 0
        self._utterance_index = 0
        self._num_sentences = 0
        self._num_characters = 0

    async def receive_events(self) -> None:
        try:
            await self._configure(await self._next_event(CONFIG_SECONDS))
            while True:
                try:
                    if (event := await self._next_event(IDLE_SECONDS))["type"] == "session.close":
                        return await self._drain()
                    await self._handle_event(event)
                except OmnibusError as error:
                    if error.code == "caller_stalled":
                        raise
                    await self._socket.send("error", message=error.message)
        except OmnibusError as error:
            await self._socket.send("error", message=error.message)

    async def synthesize_in_order(self) -> None:
        while True:
            match await self._queue.get():
                case _UtteranceEnd(index, total):
                    await self._socket.send("session.done", utterance_index=index, total_sentences=total)
                    self._queued_characters -= 1
                case segment:
                    await self._synthesize(segment)
                    self._queued_characters -= len(segment.plan.request.input)
            self._queue.task_done()

    async def _drain(self) -> None:
        """Wait until the queued text has been spoken. Keep reading only to notice a disconnect."""
        with suppress(OmnibusError):
            while True:
                await self._next_event(0)

    async def _next_event(self, seconds: float) -> dict[str, Any]:
        async def time_out_once_idle() -> None:
            await self._queue.join()
            idle_timeout.reschedule(asyncio.get_running_loop().time() + seconds)

        idle_timeout, idle_watcher = asyncio.timeout(None), asyncio.create_task(time_out_once_idle())
        try:
            async with idle_timeout:
                return await self._socket.receive()
        except TimeoutError:
            raise OmnibusError("caller_stalled", f"No message came for {seconds:g} s.") from None
        finally:
            idle_watcher.cancel()

    async def _configure(self, event: dict[str, Any]) -> None:
        if event["type"] != "session.config":
            raise invalid_field("type", "The first message must be `session.config`.")
        if self._num_characters:
            raise invalid_field("type", "Send `input.done` before another `session.config`.")
        config = validate_fields(_SessionConfig, event)
        self._plan, self._config = await self._dispatcher.plan(config), config
        self._voice_continuity = VoiceContinuity(config.seed)
        self._splitter = TextSplitter(config.split_granularity)

    async def _handle_event(self, event: dict[str, Any]) -> None:
        if self._queued_characters > _MAX_QUEUED_CHARACTERS:
            raise OmnibusError(
                "overloaded", "Too much text is waiting to be spoken; that message was dropped."
            )
        match event["type"]:
            case "session.config":
                await self._configure(event)
            case "input.text":
                text = validate_fields(_InputText, event).text
                if self._num_characters + len(text) > MAX_INPUT_CHARACTERS:
                    raise invalid_field(
                        "text", f"An utterance has at most {MAX_INPUT_CHARACTERS} characters."
                    )
                self._num_characters += len(text)
                self._splitter.add(text)
                self._queue_segments()
            case "input.done":
                self._splitter.complete = True
                self._queue_segments()
                self._queue.put_nowait(_UtteranceEnd(self._utterance_index, self._num_sentences))
                self._queued_characters += 1
                self._utterance_index, self._num_sentences, self._num_characters = (
                    self._utterance_index + 1,
                    0,
                    0,
                )
                self._splitter = TextSplitter(self._config.split_granularity)
            case other:
                raise invalid_field(
                    "type", f"{quote_text(other)} is not input.text, input.done or session.close."
                )

    def _queue_segments(self) -> None:
        while (text := self._splitter.take()) is not None:
            # A JavaScript client that sends text[i] splits an emoji across two messages.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            fields = {"input": text, **self._voice_continuity.fields_for(text)}
            plan = replace(self._plan, request=self._plan.request.model_copy(update=fields))
            position = {"utterance_index": self._utterance_index, "sentence_index": self._num_sentences}
            self._num_sentences += 1
            self._queue.put_nowait(_Segment(plan, self._config.stream_audio, position))
            self._queued_characters += len(text)

    async def _synthesize(self, segment: _Segment) -> None:
        plan, socket = segment.plan, self._socket
        start = {**segment.position, "sentence_text": plan.request.input, "format": plan.format.name}
        sent = 0

        async def send_audio(data: bytes, sample_rate: int) -> None:
            nonlocal sent
            if not sent:  # The sample rate is known only once there is audio.
                await socket.send("audio.start", **start, sample_rate=sample_rate)
            await socket.send_bytes(data)
            sent += len(data)

        try:
            end = await (_send_chunks if segment.stream_audio else _send_file)(
                self._dispatcher, plan, send_audio
            )
        except OmnibusError as error:
            if not sent:
                await socket.send("audio.start", **start)
            partial = {"partial_audio": True, "action": "discard"} if sent else {}
            await socket.send("error", message=error.message, **partial)
            await socket.send("audio.done", **segment.position, total_bytes=sent, error=True)
        else:
            await socket.send(
                "audio.done",
                **segment.position,
                total_bytes=sent,
                error=False,
                finish_reason=end.finish_reason,
            )


async def _send_chunks(dispatcher: SpeechDispatcher, plan: SpeechPlan, send: _SendAudio) -> End:
    async with dispatcher.stream_audio(plan) as encoding:
        async for chunk in encoding.with_header():
            await send(chunk, encoding.encoder.signal.sample_rate)
    return encoding.end


async def _send_file(dispatcher: SpeechDispatcher, plan: SpeechPlan, send: _SendAudio) -> End:
    async with dispatcher.record_audio(plan) as recording:
        if recording.size > MAX_FILE_BYTES:
            message = f"The audio is over {MAX_FILE_BYTES // 2**20} MiB. Set `stream_audio`."
            raise OmnibusError("too_large", message)
        await send(await asyncio.to_thread(recording.file.read), recording.sample_rate)
        return recording.end
