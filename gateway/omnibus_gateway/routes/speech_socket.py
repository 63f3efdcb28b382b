"""Serves /v1/audio/speech/stream: vLLM-Omni's messages, for text that is still being written."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from litestar import WebSocket, websocket

from omnibus import OmnibusError
from omnibus.errors import invalid_field, quote_text, validate_fields
from omnibus.marks import END_OF_SENTENCE, MARK
from omnibus.protocol.requests.base import Request
from omnibus.protocol.requests.speech import MAX_INPUT_CHARACTERS
from omnibus.text import TextSplitter
from omnibus.voice_continuity import VoiceContinuity
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher, SpeechParams, SpeechPlan
from omnibus_gateway.responses.socket_piece import SocketPiece
from omnibus_gateway.responses.sockets import JsonSocket, accept_socket, size_of

CONFIG_SECONDS = 10.0
IDLE_SECONDS = 30.0
_MAX_QUEUED_CHARACTERS = 2 * MAX_INPUT_CHARACTERS
_ITEM_OVERHEAD_BYTES = 200
_LONG_TEXT_CHARACTERS = 4096


class _SessionConfig(SpeechParams):
    input: str = ""
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"


class _InputText(Request):
    text: str


@dataclass(frozen=True)
class _Settings:
    """These apply to the pieces of text that follow them in the queue."""

    plan: SpeechPlan
    stream_audio: bool
    voice_continuity: VoiceContinuity


class _UtteranceEnd:
    pass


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
        # Each item comes with its size in bytes. A string is a piece of text to speak.
        self._queue: asyncio.Queue[tuple[_Settings | str | _UtteranceEnd, int]] = asyncio.Queue()
        self._queued_characters = 0
        self._num_characters = 0
        self._has_pieces = False  # The current utterance has queued some text.
        self._splitter: TextSplitter | None = None  # An utterance has none once its SSML was refused.

    async def receive_events(self) -> None:
        try:
            async with self._socket.idle_timeout(CONFIG_SECONDS):
                config = await self._socket.receive()
            await self._configure(config)
            async with self._socket.idle_timeout(IDLE_SECONDS):
                while True:
                    try:
                        if (event := await self._socket.receive())["type"] == "session.close":
                            break
                        await self._handle_event(event)
                    except OmnibusError as error:
                        await self._socket.send_error(error)
            await self._drain()
        except OmnibusError as error:
            await self._socket.send_error(error)

    async def synthesize_in_order(self) -> None:
        utterance = sentence = 0
        while True:
            item, size = await self._queue.get()
            match item:
                case _Settings():
                    settings = item
                case str() if settings.plan.request.allow_voice_tags and _only_sets_style(item):
                    settings.voice_continuity.next_input(item, allow_voice_tags=True)
                    self._queued_characters -= len(item)
                case str():
                    position = {"utterance_index": utterance, "sentence_index": sentence}
                    await self._synthesize(settings, item, position)
                    sentence += 1
                    self._queued_characters -= len(item)
                case _UtteranceEnd():
                    await self._socket.send(
                        "session.done", utterance_index=utterance, total_sentences=sentence
                    )
                    utterance, sentence = utterance + 1, 0
                    settings.voice_continuity.previous = ""
            self._socket.backlog.remove(size)

    async def _drain(self) -> None:
        """Wait until the queued text has been spoken. Keep reading, to notice a disconnect."""
        with suppress(OmnibusError):
            async with self._socket.idle_timeout(0):
                while True:
                    with suppress(OmnibusError):
                        if (await self._socket.receive())["type"] == "session.close":
                            continue
                    await self._socket.send("error", message="A message after `session.close` is ignored.")

    async def _configure(self, event: dict[str, Any]) -> None:
        if event["type"] != "session.config":
            raise invalid_field("type", "The first message must be `session.config`.")
        if self._num_characters:
            raise invalid_field("type", "Send `input.done` before another `session.config`.")
        config = validate_fields(_SessionConfig, event)
        plan = await self._dispatcher.plan(config)
        if config.word_timestamps and not (config.stream_audio and plan.format.name == "pcm"):
            raise invalid_field("word_timestamps", "Also set `stream_audio`, and `response_format` to pcm.")
        # The splitter turns SSML into marks, since no piece of it would be a whole document.
        plan.request.ssml, plan.request.allow_voice_tags = False, config.has_voice_marks
        settings = _Settings(plan, config.stream_audio, VoiceContinuity())
        self._enqueue(settings, size_of([vars(plan.request), plan.requested_model]))
        self._new_splitter = partial(TextSplitter, config.split_granularity, config.ssml)
        self._splitter = self._new_splitter()
        self._makes_sound = bool(config.ambient_sound)

    async def _handle_event(self, event: dict[str, Any]) -> None:
        self._socket.backlog.check_room()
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
                await self._split(text)
            case "input.done":
                await self._split("", complete=True)
                if self._makes_sound and not self._has_pieces:
                    self._enqueue("", 0)
                self._enqueue(_UtteranceEnd(), 0)
                self._num_characters, self._has_pieces = 0, False
                self._splitter = self._new_splitter()
            case other:
                raise invalid_field(
                    "type", f"{quote_text(other)} is not input.text, input.done or session.close."
                )

    async def _split(self, text: str, complete: bool = False) -> None:
        if splitter := self._splitter:
            splitter.complete = complete
            try:
                # A long piece of SSML would hold up the other callers.
                if len(text) > _LONG_TEXT_CHARACTERS:
                    await asyncio.to_thread(splitter.add, text)
                else:
                    splitter.add(text)
                self._enqueue_pieces(splitter)
            except OmnibusError as error:
                self._splitter = None
                await self._socket.send_error(
                    error, message=f"{error.message} The rest of this utterance is dropped."
                )

    def _enqueue_pieces(self, splitter: TextSplitter) -> None:
        while (text := splitter.take()) is not None:
            # A JavaScript client that sends text[i] splits an emoji across two messages.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            self._enqueue(text, size_of(text))
            self._queued_characters += len(text)
            self._has_pieces = True

    def _enqueue(self, item: _Settings | str | _UtteranceEnd, size: int) -> None:
        size += _ITEM_OVERHEAD_BYTES
        self._queue.put_nowait((item, size))
        self._socket.backlog.add(size)

    async def _synthesize(self, settings: _Settings, text: str, position: dict[str, int]) -> None:
        continuity = settings.voice_continuity
        marked = continuity.next_input(text, settings.plan.request.allow_voice_tags)
        fields = {"input": marked, "opening": continuity.opening}
        plan = replace(settings.plan, request=settings.plan.request.model_copy(update=fields))
        piece = SocketPiece(self._socket, plan, text.replace(END_OF_SENTENCE, " ").strip(), position)
        if end := await piece.speak(self._dispatcher, settings.stream_audio):
            continuity.update(end)


def _only_sets_style(text: str) -> bool:
    """Return whether a piece has only voices' and rates' marks, as the end of some SSML may."""
    rest = MARK.sub(lambda mark: "" if (mark["kind"] or "").lower() in ("voice", "rate") else mark[0], text)
    return bool(text) and not rest.strip()
