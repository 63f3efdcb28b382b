"""Bounds the gateway's connections in number and in time. uvicorn limits only the idleness after a reply."""

import asyncio
import ipaddress
import resource
import socket
from contextlib import suppress
from dataclasses import dataclass

from omnibus.protocol import wire

MAX_ADMITTED = 16_384
MAX_ANONYMOUS = 4096
# A request's line and headers must be whole this long after the connection opened, or its last reply ended.
HEADER_SECONDS = 10.0
_MAX_OPEN_FILES = 65_536
_TICK_SECONDS = 0.5
# Linux would queue minutes of audio for a slow reader, and wake us only when a third has been sent.
# By then the worker would have given up on a client that is simply playing the audio.
_MAX_UNSENT_BYTES = 128 * 1024
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # Conda's Python for Linux lacks the name.


@dataclass(eq=False)
class Connection:
    transport: asyncio.Transport
    requests: int = 0  # This counts the requests that the app is answering, or else the open WebSocket.
    idle_seconds: float = 0.0
    unread_seconds: float = 0.0
    unsent_bytes: int = 0

    def check_deadlines(self) -> None:
        """Time is counted in ticks, so that a pause of this process is not blamed on the client."""
        before, self.unsent_bytes = self.unsent_bytes, self.transport.get_write_buffer_size()
        self.unread_seconds = self.unread_seconds + _TICK_SECONDS if 0 < before <= self.unsent_bytes else 0
        self.idle_seconds = 0 if self.requests else self.idle_seconds + _TICK_SECONDS
        if self.unread_seconds > wire.STALL_SECONDS:
            self.transport.abort()  # `close` would wait for ever for the client to read the rest.
        elif self.idle_seconds > HEADER_SECONDS:
            self.transport.close()


class Connections:
    """A connection is anonymous until it is admitted, by a request with a valid key if one is needed.

    The two sorts have separate limits, and a new connection displaces the oldest anonymous one. So those
    that stay silent, or have no key, take no room from a caller.
    """

    def __init__(self, open_files: int) -> None:
        # The other files are for the broker, replies on disk and fetched media.
        self.max_admitted = min(MAX_ADMITTED, open_files // 2)
        self._max_anonymous = min(MAX_ANONYMOUS, open_files // 4)
        self._admitted: set[Connection] = set()
        self._anonymous: dict[Connection, None] = {}  # The oldest comes first.

    def add(self, connection: Connection) -> None:
        if len(self._anonymous) >= self._max_anonymous:
            self.remove(oldest := next(iter(self._anonymous)))
            oldest.transport.abort()
        self._anonymous[connection] = None

    def admit(self, connection: Connection) -> bool:
        """Return whether there is room for the connection."""
        if connection in self._anonymous and len(self._admitted) < self.max_admitted:
            del self._anonymous[connection]
            self._admitted.add(connection)
        return connection not in self._anonymous

    def remove(self, connection: Connection) -> None:
        self._anonymous.pop(connection, None)
        self._admitted.discard(connection)

    async def enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for connection in (*self._anonymous, *self._admitted):
                connection.check_deadlines()


def limit_unsent_bytes(listener: socket.socket) -> None:
    listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def raise_open_files_limit() -> int:
    """Raise the soft limit, which is often only 1,024, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS may allow less than its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
        return soft
    return wanted
