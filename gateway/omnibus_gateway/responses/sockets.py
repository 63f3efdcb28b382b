"""What the WebSocket routes share."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from litestar import WebSocket
from litestar.exceptions import WebSocketDisconnect

from omnibus import OmnibusError
from omnibus.protocol import wire


class Socket:
    def __init__(self, socket: WebSocket[Any, Any, Any]) -> None:
        self._socket = socket

    async def receive(self) -> dict[str, Any]:
        try:
            event = json.loads(await self._socket.receive_text())
        except (ValueError, RecursionError):
            event = None
        if not isinstance(event, dict) or not isinstance(event.get("type"), str):
            raise OmnibusError(
                "invalid_request", "A message must be text: one JSON object with a `type`.", "type"
            )
        return event

    async def send(self, kind: str, **fields: Any) -> None:
        async with asyncio.timeout(wire.STALL_SECONDS):
            await self._socket.send_text(json.dumps({"type": kind, **fields}))

    async def send_bytes(self, data: bytes) -> None:
        async with asyncio.timeout(wire.STALL_SECONDS):
            await self._socket.send_bytes(data)


@asynccontextmanager
async def conversation(socket: WebSocket[Any, Any, Any]) -> AsyncIterator[tuple[Socket, asyncio.TaskGroup]]:
    """An open socket, and a group for its work, all of which a hang-up cancels."""
    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
    try:
        async with asyncio.TaskGroup() as group:
            yield Socket(socket), group
        await socket.close()
    except* (WebSocketDisconnect, OSError):  # a stalled reader's TimeoutError too
        pass
