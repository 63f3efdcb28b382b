"""Extends uvicorn's protocols, which track no connection for us, and buffer some input without limit."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from omnibus_gateway.connections import Connection, Connections

MAX_HEADER_BYTES = 32 * 1024
MAX_HEADERS = 100
MAX_PIPELINED_REQUESTS = 32
MAX_FRAGMENTS = 16_384
MAX_UNREAD_PONGS = 1024


class HttpProtocol(HttpToolsProtocol):
    """The app finds the `Connection` in its scope's `state`. An error in a parser's callback gives a 400."""

    def __init__(self, table: Connections, **settings: Any) -> None:
        super().__init__(**settings)
        self._table = table
        self._buffered_bytes = 0
        self._unanswered: list[RequestResponseCycle] = []

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {"connection": (connection := Connection(transport))}
        self._table.add(connection)

    def connection_lost(self, exc: Exception | None) -> None:
        self._table.remove(self.app_state["connection"])
        for cycle in self._unanswered:  # Of pipelined requests, uvicorn tells only the last.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._buffered_bytes += len(data)
        super().data_received(data)
        if self._buffered_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too long.")

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            raise ValueError
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if size > MAX_HEADER_BYTES or len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise ValueError
        self._buffered_bytes = 0
        if self.cycle:
            self._unanswered = [
                each for each in (*self._unanswered, self.cycle) if not each.response_complete
            ]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._buffered_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        super().send_400_response(
            f"{msg} A request may have {MAX_HEADERS} headers, of {MAX_HEADER_BYTES:,} bytes with its URL. "
            f"At most {MAX_PIPELINED_REQUESTS} requests may wait on one connection."
        )


class SocketProtocol(WebSocketsSansIOProtocol):
    """Takes a connection over from `HttpProtocol`, along with its `app_state`."""

    def __init__(self, table: Connections, **settings: Any) -> None:
        super().__init__(**settings)
        self._table = table
        self._fragments = 0
        self._unread_pongs = 0

    def connection_lost(self, exc: Exception | None) -> None:
        self._table.remove(self.app_state["connection"])
        super().connection_lost(exc)

    def handle_cont(self, event: Frame) -> None:
        self._fragments += 1
        if self._fragments >= MAX_FRAGMENTS:
            return self.transport.abort()
        if event.fin:
            self._fragments = 0
        super().handle_cont(event)

    def send_receive_event_to_app(self) -> None:
        """Go on reading until a second message waits. uvicorn stops at each, which costs two system calls."""
        keeps_reading = self.queue.empty() and not self.read_paused
        self.read_paused |= keeps_reading
        super().send_receive_event_to_app()
        self.read_paused &= not keeps_reading

    def handle_ping(self) -> None:
        self._unread_pongs += not self.writable.is_set()
        if self._unread_pongs > MAX_UNREAD_PONGS:
            return self.transport.abort()
        super().handle_ping()

    def resume_writing(self) -> None:
        self._unread_pongs = 0
        super().resume_writing()
