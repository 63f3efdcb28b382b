"""Refuses a request, or a WebSocket's handshake, before it reaches a route."""

import json
from typing import Any

from litestar.enums import ScopeType
from litestar.types import Scope, Send

from omnibus import OmnibusError
from omnibus_gateway.errors import ErrorBody, error_detail


async def refuse(error: OmnibusError, scope: Scope, send: Send, status: int | None = None) -> None:
    """Answer with OpenAI's error body. Litestar would refuse a handshake with a bare 403."""
    status = status or error.status
    body = json.dumps(ErrorBody(error=error_detail(error, status)).model_dump()).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if status == 429:
        headers.append((b"retry-after", b"1"))
    response = "websocket.http.response" if scope["type"] == ScopeType.WEBSOCKET else "http.response"
    messages: list[Any] = [
        {"type": f"{response}.start", "status": status, "headers": headers},
        {"type": f"{response}.body", "body": body},
    ]
    for message in messages:
        await send(message)
