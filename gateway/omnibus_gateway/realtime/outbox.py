"""Sends a session's events in order."""

import asyncio
import json
import secrets
from collections import deque
from typing import Any

from omnibus import OmnibusError
from omnibus_gateway.errors import error_detail
from omnibus_gateway.responses.sockets import JsonSocket


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def describe_error(error: OmnibusError) -> dict[str, Any]:
    return error_detail(error, error.status).model_dump()


class ProtocolError(OmnibusError):
    """A client's mistake, with one of the Realtime API's own codes."""

    @property
    def status(self) -> int:
        return 400


class Outbox:
    """`send` does not wait, so no cancellation comes between a change of state and its events."""

    def __init__(self, socket: JsonSocket) -> None:
        self._socket = socket
        self._texts: deque[str] = deque()
        self._size = 0
        self._added, self._sent = asyncio.Event(), asyncio.Event()

    def send(self, event_type: str, **fields: Any) -> None:
        self._texts.append(text := json.dumps({"type": event_type, "event_id": new_id("event"), **fields}))
        self._size += len(text)
        self._added.set()

    def send_error(self, error: OmnibusError, event_id: Any = None) -> None:
        cause = event_id if isinstance(event_id, str) else None
        self.send("error", error=describe_error(error) | {"event_id": cause})

    async def drain(self, max_bytes: int = 0) -> None:
        """Wait until the client has taken all but `max_bytes` of the events."""
        while self._size > max_bytes:
            self._sent.clear()
            await self._sent.wait()

    async def run(self) -> None:
        while await self._added.wait():
            self._added.clear()
            while self._texts:
                await self._socket.send_text(self._texts[0])
                self._size -= len(self._texts.popleft())
                self._sent.set()
