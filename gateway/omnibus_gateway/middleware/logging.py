"""Gives each request its id, and its line in the log and the metrics."""

import logging
import re
import time
from typing import Any

from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus.protocol.request_ids import PATTERN, new_request_id, request_id
from omnibus_gateway.metrics import FIRST_BYTE, REQUESTS, UNDER_WAY

_STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_POLLED = ("/health", "/metrics", "/v1/workers")
_HUNG_UP = 499

log = logging.getLogger(__name__)


def observed(app: ASGIApp) -> ASGIApp:
    async def observing(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in (ScopeType.HTTP, ScopeType.WEBSOCKET):
            return await app(scope, receive, send)
        given = dict(scope["headers"]).get(b"x-request-id", b"").decode("latin-1")
        request_id.set(named := given if re.fullmatch(PATTERN, given) else new_request_id())
        started, status = time.monotonic(), _HUNG_UP

        async def noting(message: Any) -> None:
            nonlocal status
            if message["type"] in _STARTS:
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", named.encode())]
                if (status := message.get("status", 101)) == 200:
                    FIRST_BYTE.labels(_route(scope)).observe(time.monotonic() - started)
            await send(message)

        try:
            with UNDER_WAY.track_inprogress():
                await app(scope, receive, noting)
        finally:
            REQUESTS.labels(route := _route(scope), status).inc()
            fields = {"route": route, "status": status, "seconds": round(time.monotonic() - started, 3)}
            log.log(logging.DEBUG if route in _POLLED else logging.INFO, "Request", extra={"fields": fields})

    return observing


def _route(scope: Scope) -> str:
    """Never the path, which is the caller's text."""
    return scope.get("path_template") or "unknown"
