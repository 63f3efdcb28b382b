"""Gives each request an id, and records it in the log and the metrics."""

import logging
import re
import time
from typing import Any

from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus.protocol.request_ids import PATTERN, new_request_id, request_id
from omnibus_gateway.log_fields import start_notes
from omnibus_gateway.metrics import FIRST_BYTE, IN_FLIGHT, REQUESTS

_START_MESSAGES = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_POLLED_ROUTES = ("/health", "/metrics", "/v1/workers", "/v1/stack/models")
_CLIENT_CLOSED_STATUS = 499

log = logging.getLogger(__name__)


def log_requests(app: ASGIApp) -> ASGIApp:
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in (ScopeType.HTTP, ScopeType.WEBSOCKET):
            return await app(scope, receive, send)
        given = dict(scope["headers"]).get(b"x-request-id", b"").decode("latin-1")
        request_id.set(current_id := given if re.fullmatch(PATTERN, given) else new_request_id())
        started, status, error_fields = time.monotonic(), _CLIENT_CLOSED_STATUS, start_notes()

        async def send_with_id(message: Any) -> None:
            nonlocal status
            if message["type"] in _START_MESSAGES:
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", current_id.encode())]
                if (status := message.get("status", 101)) == 200:
                    FIRST_BYTE.labels(_route_label(scope)).observe(time.monotonic() - started)
            await send(message)

        try:
            with IN_FLIGHT.track_inprogress():
                await app(scope, receive, send_with_id)
        finally:
            REQUESTS.labels(route := _route_label(scope), status).inc()
            fields = {"route": route, "status": status, "seconds": round(time.monotonic() - started, 3)}
            log.log(
                logging.DEBUG if route in _POLLED_ROUTES and not error_fields else logging.INFO,
                "Request",
                extra={"fields": fields | error_fields},
            )

    return middleware


def _route_label(scope: Scope) -> str:
    """Use the route's template, never the path, which the caller controls."""
    return scope.get("path_template") or "unknown"
