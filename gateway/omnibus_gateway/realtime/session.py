"""Serves the WebSocket /v1/realtime, and acts on each of the client's events."""

import asyncio
from typing import Any, NoReturn

from litestar import WebSocket, websocket

from omnibus import Client, OmnibusError
from omnibus.errors import invalid_field, quote_text, unsupported_field, validate_fields
from omnibus.protocol.kinds import CHAT
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher
from omnibus_gateway.realtime import events
from omnibus_gateway.realtime.conversation import Conversation
from omnibus_gateway.realtime.input_buffer import decode_audio
from omnibus_gateway.realtime.items import Message
from omnibus_gateway.realtime.listener import Listener
from omnibus_gateway.realtime.models import Models
from omnibus_gateway.realtime.new_items import build_items
from omnibus_gateway.realtime.outbox import Outbox, new_id
from omnibus_gateway.realtime.responder import Responder
from omnibus_gateway.realtime.settings import Settings
from omnibus_gateway.realtime.state import SessionState
from omnibus_gateway.responses.sockets import JsonSocket, accept_socket, size_of

IDLE_SECONDS = 120.0
# A client that reads slowly can still interrupt. One that does not read at all is no longer read.
_MAX_UNSENT_BYTES = 1024 * 1024


class _ClosingError(Exception):
    """Leaving a task group with this cancels its tasks."""


@websocket("/v1/realtime")
async def realtime(
    socket: WebSocket[Any, Any, Any], client: Client, catalog: Catalog, dispatcher: SpeechDispatcher
) -> None:
    async with accept_socket(socket) as (json_socket, _):
        outbox = Outbox(json_socket)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(outbox.run())
                models = Models(dispatcher, catalog)
                state = SessionState(
                    Settings(), Conversation(outbox), models, outbox, json_socket.backlog, tasks
                )
                json_socket.close_reason = await _Session(state, client).serve(json_socket, _opening(socket))
                await outbox.drain()
                raise _ClosingError
        except* _ClosingError:
            pass


def _opening(socket: WebSocket[Any, Any, Any]) -> list[dict[str, Any]]:
    """Return the updates that a client secret and the URL stand for."""
    from_secret = socket.scope["state"].get("client_secret_session") or {}
    model = socket.query_params.get("model")
    if "transcription" in (socket.query_params.get("intent"), from_secret.get("type")):
        transcription = {"transcription": {"model": model}} if model else {}
        return [from_secret, {"type": "transcription", "audio": {"input": transcription}}]
    return [from_secret, {"model": model}]


class _Session:
    def __init__(self, state: SessionState, client: Client) -> None:
        self._id = new_id("sess")
        self._state = state
        self._responder = Responder(state)
        self._listener = Listener(state, self._responder, client)
        self._is_conversation = False  # The client has sent audio or an item.

    async def serve(self, socket: JsonSocket, opening: list[dict[str, Any]]) -> str:
        """Serve the client until the socket should close, and return the reason."""
        outbox = self._state.outbox
        try:
            for update in opening:
                await self._update_settings(update)
        except OmnibusError as error:
            outbox.send_error(error)
            return "The session's settings were refused."
        self._send_settings("session.created")
        try:
            async with socket.idle_timeout(IDLE_SECONDS):
                await self._handle_events(socket)
        except OmnibusError as error:
            # Clients reconnect after a normal close, but report an `error` event as a failure.
            return error.message

    async def _handle_events(self, socket: JsonSocket) -> NoReturn:
        while True:
            event: dict[str, Any] = {}
            try:
                await self._state.outbox.drain(_MAX_UNSENT_BYTES)
                await self._handle_event(event := await socket.receive())
            except OmnibusError as error:
                self._state.outbox.send_error(error, event.get("event_id"))

    async def _handle_event(self, event: dict[str, Any]) -> None:
        state = self._state
        match event["type"]:
            case "input_audio_buffer.append":
                pcm = await decode_audio(event.get("audio"), state.settings.audio.input.format)
                await self._begin_conversation()
                await self._listener.append(pcm)
            case "input_audio_buffer.commit":
                state.backlog.check_room()
                self._listener.commit()
            case "input_audio_buffer.clear":
                self._listener.clear()
            case "session.update":
                await self._update_settings(event.get("session") or {})
                self._send_settings("session.updated")
            case "conversation.item.create":
                await self._create_item(validate_fields(events.CreateItem, event))
            case "conversation.item.retrieve":
                item_id = validate_fields(events.NameItem, event).item_id
                item = state.conversation.find(item_id, code="item_retrieve_invalid_item_id")
                state.outbox.send("conversation.item.retrieved", item=item.describe())
            case "conversation.item.truncate":
                self._truncate_item(validate_fields(events.TruncateItem, event))
            case "conversation.item.delete":
                item_id = validate_fields(events.NameItem, event).item_id
                state.conversation.remove(
                    [state.conversation.find(item_id, code="item_delete_invalid_item_id")]
                )
            case "response.create":
                await self._create_response(event.get("response") or {})
            case "response.cancel":
                self._responder.cancel(event.get("response_id"))
            case other:
                problem = f"{quote_text(other)} is not served. Send the GA protocol's events for a WebSocket."
                raise unsupported_field("type", problem)

    async def _update_settings(self, update: Any) -> None:
        state = self._state
        old, new = state.settings, state.settings.merged(update)
        # Clients repeat OpenAI's name for the model, also when their URL has chosen one of ours.
        if old.model and CHAT.is_openai_name(new.model):
            new.model = old.model
        await state.models.check_update(old, new)
        if self._is_conversation and new.type == "realtime":
            await state.models.find_chat_model(new)
        self._listener.check(new)
        state.settings = new
        self._listener.apply_update(old)

    def _send_settings(self, event_type: str) -> None:
        self._state.outbox.send(event_type, session={"id": self._id, **self._state.settings.describe()})

    async def _begin_conversation(self) -> None:
        """A session that only reads aloud needs no chat model, so this is the first look for one."""
        if not self._is_conversation and self._state.settings.type == "realtime":
            model = await self._state.models.find_chat_model(self._state.settings)
            # Unloaded models load while the caller speaks, and not one after another once they have spoken.
            self._state.tasks.create_task(self._state.models.wake(model))
        self._is_conversation = True

    async def _create_item(self, event: events.CreateItem) -> None:
        state = self._state
        state.backlog.check_room()
        await self._begin_conversation()
        async with build_items(state, [event.item]) as ((item,), turns):
            may_truncate = bool(state.settings.retention)
            state.conversation.insert(item, event.previous_item_id, may_truncate)
        state.conversation.announce(item, "added", "done")
        for turn, end_ms in turns:
            self._listener.report(turn, end_ms)

    def _truncate_item(self, event: events.TruncateItem) -> None:
        item = self._state.conversation.find(event.item_id, code="item_truncate_invalid_item_id")
        if not (isinstance(item, Message) and item.role == "assistant"):
            raise invalid_field("item_id", "Only an answer can be truncated.")
        self._responder.truncate(item, event.audio_end_ms / 1000)
        self._state.outbox.send("conversation.item.truncated", **event.model_dump())

    async def _create_response(self, response: Any) -> None:
        state = self._state
        if state.settings.type == "transcription":
            raise unsupported_field("type", "A transcription session gives no responses.")
        self._responder.check_room()
        fields = validate_fields(events.ResponseFields, response)
        overrides = {key: value for key, value in response.items() if key not in type(fields).model_fields}
        if fixed := overrides.keys() & {"type", "model", "truncation"}:
            raise unsupported_field(fixed.pop(), "This belongs to the session. Set it with session.update.")
        settings = state.settings.merged(overrides)
        if settings.audio.input != state.settings.audio.input:
            raise unsupported_field("audio.input", "This belongs to the session. Set it with session.update.")
        size = size_of([response, settings.instructions])
        may_read_aloud = settings.speaks and not settings.tools and not self._is_conversation
        if may_read_aloud and fields.text is not None and await state.models.is_speech_model(settings):
            return self._responder.read_aloud(settings, fields.text, fields.metadata, size)
        try:
            await state.models.find_chat_model(settings)
        except OmnibusError as error:
            hint = " To read a text aloud, send it in `input`." if may_read_aloud else ""
            raise OmnibusError(error.code, error.message + hint, error.param) from None
        await state.models.check_tools(settings)
        async with build_items(state, fields.input or []) as (items, _):
            context = list(state.conversation.items) if fields.input is None else items
            self._responder.create(settings, fields, context, size)
