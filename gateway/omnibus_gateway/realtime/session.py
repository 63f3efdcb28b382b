"""WebSocket /v1/realtime, as a speech client uses it: each response reads one text aloud."""

import asyncio
import base64
import secrets
from typing import Any

from litestar import WebSocket, websocket

from omnibus import OmnibusError
from omnibus.audio import unpadded
from omnibus.errors import quote_text, validate_fields
from omnibus_gateway.dispatch.speech_plan import OPENAI_PCM_RATE, Speaker, SpeechOrder
from omnibus_gateway.errors import error_detail
from omnibus_gateway.realtime.events import _Output, _Response, _Settings
from omnibus_gateway.responses.audio import usage_fields
from omnibus_gateway.responses.sockets import Socket, conversation

MAX_RESPONSES = 256
# A client sends all of a long answer's sentences at once; the later ones need no worker yet.
_RESPONSES_AT_ONCE = 4
# What comes before this tells a chat model to read aloud, and is no style of speaking.
_STYLE_MARK = "Delivery instructions: "
_NOT_ACTIVE = "response_cancel_not_active"


@websocket("/v1/realtime")
async def realtime(socket: WebSocket[Any, Any, Any], speaker: Speaker) -> None:
    async with conversation(socket) as (line, tasks):
        await _Session(line, speaker, tasks, socket.query_params.get("model", "")).serve()


class _Session:
    def __init__(self, socket: Socket, speaker: Speaker, tasks: asyncio.TaskGroup, model: str) -> None:
        self._socket = socket
        self._speaker = speaker
        self._tasks = tasks
        self._id = _new_id("sess")
        self._settings: dict[str, Any] = {
            "model": model,
            "format": {"type": "audio/pcm", "rate": OPENAI_PCM_RATE},
        }
        self._active: dict[str, tuple[dict[str, Any], asyncio.Task[None]]] = {}
        self._slots = asyncio.Semaphore(_RESPONSES_AT_ONCE)

    async def serve(self) -> None:
        await self._send("session.created", session=self._session())
        while True:
            event: dict[str, Any] = {}
            try:
                await self._obey(event := await self._socket.receive())
            except OmnibusError as error:
                detail = error_detail(error, 400 if error.code == _NOT_ACTIVE else error.status).model_dump()
                await self._send("error", error=detail | {"event_id": event.get("event_id")})

    async def _obey(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "session.update":
                settings = self._settings | validate_fields(_Settings, event.get("session") or {}).given()
                _order(settings, "")  # so that a bad value is refused here, and not kept
                self._settings = settings
                await self._send("session.updated", session=self._session())
            case "response.create":
                await self._create(validate_fields(_Response, event.get("response") or {}))
            case "response.cancel":
                await self._cancel(event.get("response_id"))
            case other:
                served = "session.update, response.create (with its text in `input`) and response.cancel"
                raise OmnibusError(
                    "unsupported", f"{quote_text(other)} is not served. This socket speaks: {served}.", "type"
                )

    async def _create(self, asked: _Response) -> None:
        if len(self._active) >= MAX_RESPONSES:
            raise OmnibusError(
                "overloaded", f"At most {MAX_RESPONSES} responses may be under way on one socket."
            )
        text = "\n".join(part.text for message in asked.input for part in message.content)
        response: dict[str, Any] = {
            "id": _new_id("resp"),
            "object": "realtime.response",
            "metadata": asked.metadata,
            "output": [],
        }
        await self._send("response.created", response=response | {"status": "in_progress"})
        task = self._tasks.create_task(self._respond(response, self._settings | asked.given(), text))
        self._active[response["id"]] = (response, task)

    async def _cancel(self, response_id: Any) -> None:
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

    async def _respond(self, response: dict[str, Any], settings: dict[str, Any], text: str) -> None:
        try:
            async with self._slots:
                outcome = await self._speak(response["id"], _order(settings, text))
        except OmnibusError as error:
            details = {"type": "failed", "error": error_detail(error, error.status).model_dump()}
            outcome = {"status": "failed", "status_details": details}
        del self._active[response["id"]]
        await self._send("response.done", response=response | outcome)

    async def _speak(self, response_id: str, order: SpeechOrder) -> dict[str, Any]:
        where = {
            "response_id": response_id,
            "item_id": _new_id("item"),
            "output_index": 0,
            "content_index": 0,
        }
        plan = await self._speaker.plan(order)
        async with self._speaker.encoding(plan) as encoding:
            async for piece in unpadded(aiter(encoding)):
                await self._send(
                    "response.output_audio.delta", **where, delta=base64.b64encode(piece).decode()
                )
        await self._send("response.output_audio.done", **where)
        content = [{"type": "output_audio", "transcript": order.input}]
        item = {"id": where["item_id"], "type": "message", "role": "assistant", "content": content}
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

    def _session(self) -> dict[str, Any]:
        output = {key: value for key, value in self._settings.items() if key in _Output.model_fields}
        identity = {
            "id": self._id,
            "object": "realtime.session",
            "type": "realtime",
            "model": self._settings["model"],
        }
        return identity | {"output_modalities": ["audio"], "audio": {"output": output}}

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send(kind, event_id=_new_id("event"), **fields)


def _order(settings: dict[str, Any], text: str) -> SpeechOrder:
    pcm = settings["format"]["type"] == "audio/pcm"
    return validate_fields(
        SpeechOrder,
        settings
        | {
            "input": text,
            "instructions": settings.get("instructions", "").partition(_STYLE_MARK)[2] or None,
            "response_format": "pcm" if pcm else "mulaw",
            "sample_rate": settings["format"].get("rate", OPENAI_PCM_RATE) if pcm else None,
        },
    )


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"
