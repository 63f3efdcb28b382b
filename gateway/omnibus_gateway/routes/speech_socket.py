"""WebSocket /v1/audio/speech/stream: vLLM-Omni's messages, for text that is still being written."""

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
from omnibus.text import Splitter
from omnibus.voice_continuity import VoiceContinuity
from omnibus_gateway.dispatch.speech_plan import Plan, Speaker, SpeechOrder
from omnibus_gateway.responses.sockets import Socket, conversation

CONFIG_SECONDS = 10.0
IDLE_SECONDS = 30.0
# So that a fast writer cannot fill the gateway's memory. An utterance's end counts as one character.
_MAX_WAITING_CHARACTERS = 2 * MAX_INPUT_CHARACTERS
# A file is one message, which has to be in memory whole.
MAX_FILE_BYTES = 32 * 1024 * 1024

_SendAudio = Callable[[bytes, int], Awaitable[None]]


class _Config(SpeechOrder):
    input: str = ""
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"


class _Text(Request):
    text: str


@dataclass(frozen=True)
class _Piece:
    plan: Plan
    stream_audio: bool
    position: dict[str, int]


@dataclass(frozen=True)
class _UtteranceEnd:
    utterance_index: int
    total_sentences: int


@websocket("/v1/audio/speech/stream")
async def stream_speech(socket: WebSocket[Any, Any, Any], speaker: Speaker) -> None:
    async with conversation(socket) as (line, tasks):
        session = _Session(line, speaker)
        speaking = tasks.create_task(session.speak_in_order())
        await session.read()
        speaking.cancel()


class _Session:
    """Text is read while earlier text is being spoken, so a hang-up is noticed at once."""

    def __init__(self, socket: Socket, speaker: Speaker) -> None:
        self._socket = socket
        self._speaker = speaker
        self._waiting: asyncio.Queue[_Piece | _UtteranceEnd] = asyncio.Queue()
        self._waiting_characters = 0
        self._utterance = 0
        self._sentences = 0
        self._characters = 0

    async def read(self) -> None:
        try:
            await self._configure(await self._next_event(CONFIG_SECONDS))
            while True:
                try:
                    if (event := await self._next_event(IDLE_SECONDS))["type"] == "session.close":
                        return await self._finish()
                    await self._obey(event)
                except OmnibusError as error:
                    if error.code == "caller_stalled":
                        raise
                    await self._socket.send("error", message=error.message)
        except OmnibusError as error:
            await self._socket.send("error", message=error.message)

    async def speak_in_order(self) -> None:
        while True:
            match await self._waiting.get():
                case _UtteranceEnd(index, total):
                    await self._socket.send("session.done", utterance_index=index, total_sentences=total)
                    self._waiting_characters -= 1
                case piece:
                    await self._speak(piece)
                    self._waiting_characters -= len(piece.plan.request.input)
            self._waiting.task_done()

    async def _finish(self) -> None:
        """Let what waits be spoken. Reading goes on only to notice a hang-up."""
        with suppress(OmnibusError):
            while True:
                await self._next_event(0)

    async def _next_event(self, seconds: float) -> dict[str, Any]:
        async def time_out_once_idle() -> None:
            await self._waiting.join()
            patience.reschedule(asyncio.get_running_loop().time() + seconds)

        patience, watching = asyncio.timeout(None), asyncio.create_task(time_out_once_idle())
        try:
            async with patience:
                return await self._socket.receive()
        except TimeoutError:
            raise OmnibusError("caller_stalled", f"No message came for {seconds:g} s.") from None
        finally:
            watching.cancel()

    async def _configure(self, event: dict[str, Any]) -> None:
        if event["type"] != "session.config":
            raise invalid_field("type", "The first message must be `session.config`.")
        if self._characters:
            raise invalid_field("type", "Send `input.done` before another `session.config`.")
        config = validate_fields(_Config, event)
        self._plan, self._config = await self._speaker.plan(config), config
        self._narration = VoiceContinuity(config.seed)
        self._splitter = Splitter(config.split_granularity)

    async def _obey(self, event: dict[str, Any]) -> None:
        if self._waiting_characters > _MAX_WAITING_CHARACTERS:
            raise OmnibusError(
                "overloaded", "Too much text is waiting to be spoken; that message was dropped."
            )
        match event["type"]:
            case "session.config":
                await self._configure(event)
            case "input.text":
                text = validate_fields(_Text, event).text
                if self._characters + len(text) > MAX_INPUT_CHARACTERS:
                    raise invalid_field(
                        "text", f"An utterance has at most {MAX_INPUT_CHARACTERS} characters."
                    )
                self._characters += len(text)
                self._splitter.add(text)
                self._queue_pieces()
            case "input.done":
                self._splitter.complete = True
                self._queue_pieces()
                self._waiting.put_nowait(_UtteranceEnd(self._utterance, self._sentences))
                self._waiting_characters += 1
                self._utterance, self._sentences, self._characters = self._utterance + 1, 0, 0
                self._splitter = Splitter(self._config.split_granularity)
            case other:
                raise invalid_field(
                    "type", f"{quote_text(other)} is not input.text, input.done or session.close."
                )

    def _queue_pieces(self) -> None:
        while (text := self._splitter.take()) is not None:
            # A JavaScript client that sends text[i] splits an emoji across two messages.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            fields = {"input": text, **self._narration.fields_for(text)}
            plan = replace(self._plan, request=self._plan.request.model_copy(update=fields))
            position = {"utterance_index": self._utterance, "sentence_index": self._sentences}
            self._sentences += 1
            self._waiting.put_nowait(_Piece(plan, self._config.stream_audio, position))
            self._waiting_characters += len(text)

    async def _speak(self, piece: _Piece) -> None:
        plan, socket = piece.plan, self._socket
        start = {**piece.position, "sentence_text": plan.request.input, "format": plan.format.name}
        sent = 0

        async def send_audio(data: bytes, sample_rate: int) -> None:
            nonlocal sent
            if not sent:  # only now is the rate known
                await socket.send("audio.start", **start, sample_rate=sample_rate)
            await socket.send_bytes(data)
            sent += len(data)

        try:
            end = await (_in_chunks if piece.stream_audio else _as_one_file)(self._speaker, plan, send_audio)
        except OmnibusError as error:
            if not sent:
                await socket.send("audio.start", **start)
            partial = {"partial_audio": True, "action": "discard"} if sent else {}
            await socket.send("error", message=error.message, **partial)
            await socket.send("audio.done", **piece.position, total_bytes=sent, error=True)
        else:
            await socket.send(
                "audio.done", **piece.position, total_bytes=sent, error=False, finish_reason=end.finish_reason
            )


async def _in_chunks(speaker: Speaker, plan: Plan, send: _SendAudio) -> End:
    async with speaker.encoding(plan) as encoding:
        async for chunk in encoding.with_header():
            await send(chunk, encoding.encoder.signal.sample_rate)
    return encoding.end


async def _as_one_file(speaker: Speaker, plan: Plan, send: _SendAudio) -> End:
    async with speaker.recording(plan) as recording:
        if recording.size > MAX_FILE_BYTES:
            message = f"The audio is over {MAX_FILE_BYTES // 2**20} MiB. Set `stream_audio`."
            raise OmnibusError("too_large", message)
        await send(await asyncio.to_thread(recording.file.read), recording.sample_rate)
        return recording.end
