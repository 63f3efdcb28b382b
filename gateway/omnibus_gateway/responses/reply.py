"""Responses that are written while a job runs.

Litestar's own streams send their headers before the first chunk and notice a disconnect only while
they send. Here the status waits for the first output, and a disconnect cancels the work at any time.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus import OmnibusError
from omnibus.protocol import wire
from omnibus_gateway.errors import error_detail
from omnibus_gateway.log_fields import note_error

UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
EVENT_STREAM = {"Content-Type": "text/event-stream", **UNBUFFERED}
_WRITE_BYTES = 256 * 1024

log = logging.getLogger(__name__)


def encode_event(event_type: str, **fields: Any) -> bytes:
    return f"event: {event_type}\ndata: {json.dumps({'type': event_type, **fields})}\n\n".encode()


class Reply:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.started = False

    async def start(self, headers: dict[str, str]) -> None:
        self.started = True
        encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def write(self, data: bytes, last: bool = False) -> None:
        """Wait while the client does not read, which is how back-pressure reaches the worker."""
        async with wire.stall_timeout("took no output"):
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def send_event(self, event_type: str, **fields: Any) -> None:
        await self.write(encode_event(event_type, **fields))

    @asynccontextmanager
    async def open_data_stream(self) -> AsyncIterator[Callable[[dict[str, Any]], Awaitable[None]]]:
        """Send unnamed server-sent events. A failure before the first event keeps its HTTP status."""

        async def send(data: dict[str, Any]) -> None:
            if not self.started:
                await self.start(EVENT_STREAM)
            await self.write(f"data: {json.dumps(data)}\n\n".encode())

        try:
            yield send
        except OmnibusError as error:
            if self.started:
                await send({"error": error_detail(error, error.status).model_dump()})
            raise  # Raising also cuts the connection, for clients that ignore the error event.
        await self.write(b"data: [DONE]\n\n")

    async def send_body(self, headers: dict[str, str], body: bytes) -> None:
        await self.start(headers | {"Content-Length": str(len(body))})
        for start in range(0, len(body), _WRITE_BYTES):  # Each write restarts the stall timeout.
            await self.write(body[start : start + _WRITE_BYTES])


def reply_with(respond: Callable[[Reply], Coroutine[Any, Any, None]]) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send)

        async def respond_and_end() -> None:
            await respond(reply)
            await reply.write(b"", last=True)

        work = asyncio.create_task(respond_and_end())
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            work.cancel()
        await asyncio.wait([work])
        try:
            if not work.cancelled():
                work.result()
        except OmnibusError as error:
            if not reply.started:
                raise
            note_error(error)
            # Returning without the last chunk makes the server cut the connection.
            log.warning("A stream was cut", extra={"fields": {"code": error.code}})

    return app


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
