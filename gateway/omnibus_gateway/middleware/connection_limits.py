"""Admits a request's connection, and gives its body a deadline."""

import asyncio
from collections.abc import Iterable
from typing import Any

from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus import OmnibusError
from omnibus_gateway.connections import Connection, Connections
from omnibus_gateway.middleware.auth import extract_key, key_digest
from omnibus_gateway.middleware.refusal import refuse

BODY_SECONDS = 30.0
MIN_BODY_BYTES_PER_SECOND = 1000


def admit_connections(app: ASGIApp, connections: Connections, keys: Iterable[str]) -> ASGIApp:
    digests = set(map(key_digest, keys))

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in (ScopeType.HTTP, ScopeType.WEBSOCKET):
            return await app(scope, receive, send)
        connection: Connection = scope["state"]["connection"]
        may_call = not digests or key_digest(extract_key(scope)) in digests
        if may_call and not connections.admit(connection):
            message = f"The gateway is full, with {connections.max_admitted:,} connections. Try again."
            return await refuse(OmnibusError("overloaded", message), scope, send)

        async def send_and_note_progress(message: Any) -> None:
            await send(message)
            connection.unread_seconds = 0

        if scope["type"] == ScopeType.HTTP:
            receive = _with_body_deadline(receive)
        connection.requests += 1
        try:
            await app(scope, receive, send_and_note_progress)
        finally:
            connection.requests -= 1
            connection.idle_seconds = 0

    return middleware


def _with_body_deadline(receive: Receive) -> Receive:
    """Waiting for the body uses up the client's time, and each byte earns some back.

    So a body that stops or trickles fails, while a slow link may take as long as it needs. The time during
    which the app does not ask for the body is not counted.
    """
    seconds_left: float | None = BODY_SECONDS

    async def receive_in_time() -> Any:
        nonlocal seconds_left
        if seconds_left is None:
            return await receive()
        now = asyncio.get_running_loop().time
        deadline = now() + seconds_left
        try:
            async with asyncio.timeout_at(deadline):
                message: Any = await receive()
        except TimeoutError:
            problem = (
                f"The body stopped or came too slowly. Send at least {MIN_BODY_BYTES_PER_SECOND:,} bytes a "
                f"second, with no pause of {BODY_SECONDS:g} s."
            )
            raise OmnibusError("caller_stalled", problem) from None
        earned = len(message.get("body", b"")) / MIN_BODY_BYTES_PER_SECOND
        seconds_left = min(deadline - now() + earned, BODY_SECONDS) if message.get("more_body") else None
        return message

    return receive_in_time
