"""Implements a WebSocket that carries JSON events, shared by the WebSocket routes."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from litestar import WebSocket
from litestar.exceptions import WebSocketDisconnect

from omnibus import OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.json_values import parse_json


class JsonSocket:
    def __init__(self, socket: WebSocket[Any, Any, Any]) -> None:
        self._socket = socket

    async def receive(self) -> dict[str, Any]:
        event = await parse_json(await self._socket.receive_text())
        if not isinstance(event, dict) or not isinstance(event.get("type"), str):
            raise OmnibusError(
                "invalid_request", "A message must be text: one JSON object with a `type`.", "type"
            )
        return event

    async def send(self, event_type: str, **fields: Any) -> None:
        async with asyncio.timeout(wire.STALL_SECONDS):
            await self._socket.send_text(json.dumps({"type": event_type, **fields}))

    async def send_bytes(self, data: bytes) -> None:
        async with asyncio.timeout(wire.STALL_SECONDS):
            await self._socket.send_bytes(data)


@asynccontextmanager
async def accept_socket(
    socket: WebSocket[Any, Any, Any],
) -> AsyncIterator[tuple[JsonSocket, asyncio.TaskGroup]]:
    """Accept the socket, and yield it with a task group that a disconnect cancels."""
    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
    try:
        async with asyncio.TaskGroup() as group:
            yield JsonSocket(socket), group
        await socket.close()
    except* (WebSocketDisconnect, OSError):  # OSError includes a stalled reader's TimeoutError.
        pass
