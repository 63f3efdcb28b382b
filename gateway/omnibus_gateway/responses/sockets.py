"""Implements a WebSocket that carries JSON events, shared by the WebSocket routes."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from litestar import WebSocket
from litestar.exceptions import WebSocketDisconnect

from omnibus import OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.json_values import parse_json, walk
from omnibus_gateway.log_fields import note_error, note_model

MAX_BACKLOG_BYTES = 16 * 1024 * 1024
_EVENT_RULE = "A message must be text: one JSON object with a `type`."


def size_of(value: Any) -> int:
    """Return the memory that a value takes, with the lists and dictionaries in it."""
    return sum(sys.getsizeof(item) for _, item in walk(value))


class Backlog:
    """Counts the memory held for the work that a socket has accepted and not finished."""

    def __init__(self) -> None:
        self.size = 0
        self.empty = asyncio.Event()
        self.empty.set()
        self.emptied_at = 0.0

    def check_room(self) -> None:
        if self.size > MAX_BACKLOG_BYTES:
            raise OmnibusError(
                "overloaded",
                f"Over {MAX_BACKLOG_BYTES >> 20} MiB of messages are waiting on this socket, so that one was "
                "dropped. Send it again when some have been spoken.",
            )

    def add(self, size: int) -> None:
        self.size += size
        self.empty.clear()

    def remove(self, size: int) -> None:
        self.size -= size
        if not self.size:
            self.emptied_at = time.monotonic()
            self.empty.set()


class JsonSocket:
    def __init__(self, socket: WebSocket[Any, Any, Any]) -> None:
        self._socket = socket
        self.backlog = Backlog()
        self.close_reason = ""
        self._received_at = 0.0

    async def receive(self) -> dict[str, Any]:
        # Messages that have already arrived must not keep the event loop from other callers.
        await asyncio.sleep(0)
        text = await self._socket.receive_text()
        self._received_at = time.monotonic()
        try:
            event = await parse_json(text)
        except OmnibusError as error:
            raise OmnibusError(error.code, f"{_EVENT_RULE} {error.message}", "type") from None
        if not isinstance(event, dict) or not isinstance(event.get("type"), str):
            raise OmnibusError("invalid_request", _EVENT_RULE, "type")
        match event:
            case {"model": model} | {"session": {"model": model}}:
                note_model(model)
        return event

    @asynccontextmanager
    async def idle_timeout(self, seconds: float) -> AsyncIterator[None]:
        """End the block with `caller_stalled` after `seconds` with no message and no backlog.

        A call sends many messages a second, so one timer serves them all.
        """

        async def watch(started_at: float) -> None:
            while await self.backlog.empty.wait():
                left = (
                    max(started_at, self._received_at, self.backlog.emptied_at) + seconds - time.monotonic()
                )
                if left <= 0 and not self.backlog.size:
                    return timeout.reschedule(0)
                await asyncio.sleep(left)

        timeout, watcher = asyncio.timeout(None), asyncio.create_task(watch(time.monotonic()))
        try:
            async with timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise OmnibusError("caller_stalled", f"No message came for {seconds:g} s.") from None
        finally:
            watcher.cancel()

    async def send(self, event_type: str, **fields: Any) -> None:
        await self.send_text(json.dumps({"type": event_type, **fields}))

    async def send_error(self, error: OmnibusError, **fields: Any) -> None:
        note_error(error)
        await self.send("error", **{"message": error.message} | fields)

    async def send_text(self, text: str) -> None:
        async with asyncio.timeout(wire.STALL_SECONDS):
            await self._socket.send_text(text)

    async def send_bytes(self, data: bytes) -> None:
        async with asyncio.timeout(wire.STALL_SECONDS):
            await self._socket.send_bytes(data)


@asynccontextmanager
async def accept_socket(
    socket: WebSocket[Any, Any, Any],
) -> AsyncIterator[tuple[JsonSocket, asyncio.TaskGroup]]:
    """Accept the socket, and yield it with a task group that a disconnect cancels."""
    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
    note_model(socket.query_params.get("model"))
    json_socket = JsonSocket(socket)
    try:
        async with asyncio.TaskGroup() as group:
            yield json_socket, group
        await socket.close(reason=json_socket.close_reason)
    except* (WebSocketDisconnect, OSError):  # OSError includes a stalled reader's TimeoutError.
        pass
