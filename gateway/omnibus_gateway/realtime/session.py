"""Serves the WebSocket /v1/realtime, for TTS clients: each response reads one text aloud."""

import asyncio
import base64
import secrets
from typing import Any

from litestar import WebSocket, websocket

from omnibus import OmnibusError
from omnibus.audio import align_for_base64
from omnibus.errors import quote_text, validate_fields
from omnibus_gateway.dispatch.speech_plan import OPENAI_PCM_RATE, SpeechDispatcher, SpeechParams
from omnibus_gateway.errors import error_detail
from omnibus_gateway.realtime.events import AudioOutput, ResponseConfig, SessionConfig
from omnibus_gateway.responses.audio import usage_fields
from omnibus_gateway.responses.sockets import JsonSocket, accept_socket, size_of

IDLE_SECONDS = 120.0
MAX_RESPONSES = 256
# A client sends all of a long answer's sentences at once; the later ones need no worker yet.
_MAX_CONCURRENT_RESPONSES = 4
# The instructions before this mark tell a chat model to read aloud; only the rest describe the style.
_STYLE_MARK = "Delivery instructions: "
_NOT_ACTIVE = "response_cancel_not_active"


@websocket("/v1/realtime")
async def realtime(socket: WebSocket[Any, Any, Any], dispatcher: SpeechDispatcher) -> None:
    async with accept_socket(socket) as (json_socket, tasks):
        await _Session(json_socket, dispatcher, tasks, socket.query_params.get("model", "")).serve()


class _Session:
    def __init__(
        self, socket: JsonSocket, dispatcher: SpeechDispatcher, tasks: asyncio.TaskGroup, model: str
    ) -> None:
        self._socket = socket
        self._dispatcher = dispatcher
        self._tasks = tasks
        self._id = _new_id("sess")
        self._settings: dict[str, Any] = {
            "model": model,
            "format": {"type": "audio/pcm", "rate": OPENAI_PCM_RATE},
        }
        self._active: dict[str, tuple[dict[str, Any], asyncio.Task[None]]] = {}
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_RESPONSES)

    async def serve(self) -> None:
        await self._send("session.created", session=self._describe_session())
        while True:
            event: dict[str, Any] = {}
            try:
                await self._handle_event(event := await self._socket.receive(IDLE_SECONDS))
            except OmnibusError as error:
                if error.code == "caller_stalled":
                    # Clients reconnect after a normal close, but report an `error` event as a failure.
                    self._socket.close_reason = error.message
                    return
                detail = error_detail(error, 400 if error.code == _NOT_ACTIVE else error.status).model_dump()
                await self._send("error", error=detail | {"event_id": event.get("event_id")})

    async def _handle_event(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "session.update":
                settings = (
                    self._settings | validate_fields(SessionConfig, event.get("session") or {}).overrides()
                )
                _speech_params(settings, "")  # Validate now, so that a bad value is not kept.
                self._settings = settings
                await self._send("session.updated", session=self._describe_session())
            case "response.create":
                await self._create_response(validate_fields(ResponseConfig, event.get("response") or {}))
            case "response.cancel":
                await self._cancel_response(event.get("response_id"))
            case other:
                served = "session.update, response.create (with its text in `input`) and response.cancel"
                raise OmnibusError(
                    "unsupported", f"{quote_text(other)} is not served. This socket speaks: {served}.", "type"
                )

    async def _create_response(self, config: ResponseConfig) -> None:
        if len(self._active) >= MAX_RESPONSES:
            raise OmnibusError(
                "overloaded", f"At most {MAX_RESPONSES} responses may be under way on one socket."
            )
        self._socket.backlog.check_room()
        text = "\n".join(part.text for message in config.input for part in message.content)
        response: dict[str, Any] = {
            "id": _new_id("resp"),
            "object": "realtime.response",
            "metadata": config.metadata,
            "output": [],
        }
        await self._send("response.created", response=response | {"status": "in_progress"})
        settings = self._settings | config.overrides()
        task = self._tasks.create_task(self._run_response(response, settings, text))
        self._socket.backlog.add(size := size_of([response, settings, text]))
        task.add_done_callback(lambda _: self._socket.backlog.remove(size))
        self._active[response["id"]] = (response, task)

    async def _cancel_response(self, response_id: Any) -> None:
        chosen = [active for active in self._active if response_id in (None, active)]
        if not chosen:
            raise OmnibusError(_NOT_ACTIVE, "There is no such response under way.", "response_id")
        cancelled = [self._active.pop(active) for active in chosen]
        for _, task in cancelled:
            task.cancel()
        for response, _ in cancelled:
            details = {"type": "cancelled", "reason": "client_cancelled"}
            await self._send(
                "response.done", response=response | {"status": "cancelled", "status_details": details}
            )

    async def _run_response(self, response: dict[str, Any], settings: dict[str, Any], text: str) -> None:
        try:
            async with self._semaphore:
                outcome = await self._stream_audio(response["id"], _speech_params(settings, text))
        except OmnibusError as error:
            details = {"type": "failed", "error": error_detail(error, error.status).model_dump()}
            outcome = {"status": "failed", "status_details": details}
        del self._active[response["id"]]
        await self._send("response.done", response=response | outcome)

    async def _stream_audio(self, response_id: str, params: SpeechParams) -> dict[str, Any]:
        position = {
            "response_id": response_id,
            "item_id": _new_id("item"),
            "output_index": 0,
            "content_index": 0,
        }
        plan = await self._dispatcher.plan(params)
        async with self._dispatcher.stream_audio(plan) as encoding:
            async for chunk in align_for_base64(aiter(encoding)):
                await self._send(
                    "response.output_audio.delta", **position, delta=base64.b64encode(chunk).decode()
                )
        await self._send("response.output_audio.done", **position)
        content = [{"type": "output_audio", "transcript": params.input}]
        item = {"id": position["item_id"], "type": "message", "role": "assistant", "content": content}
        outcome = {
            "status": "completed",
            "status_details": None,
            "output": [item],
            "usage": usage_fields(encoding.end.usage),
        }
        if encoding.end.finish_reason == "length":
            outcome |= {
                "status": "incomplete",
                "status_details": {"type": "incomplete", "reason": "max_output_tokens"},
            }
        return outcome

    def _describe_session(self) -> dict[str, Any]:
        output = {key: value for key, value in self._settings.items() if key in AudioOutput.model_fields}
        identity = {
            "id": self._id,
            "object": "realtime.session",
            "type": "realtime",
            "model": self._settings["model"],
        }
        return identity | {"output_modalities": ["audio"], "audio": {"output": output}}

    async def _send(self, event_type: str, **fields: Any) -> None:
        await self._socket.send(event_type, event_id=_new_id("event"), **fields)


def _speech_params(settings: dict[str, Any], text: str) -> SpeechParams:
    pcm = settings["format"]["type"] == "audio/pcm"
    return validate_fields(
        SpeechParams,
        settings
        | {
            "input": text,
            "instructions": settings.get("instructions", "").partition(_STYLE_MARK)[2] or None,
            "response_format": "pcm" if pcm else "mulaw",
            "sample_rate": settings["format"].get("rate", OPENAI_PCM_RATE) if pcm else None,
        },
    )


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
