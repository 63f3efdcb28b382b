"""API keys, and how many requests each may have under way."""

import hashlib
import hmac
import json
from collections import Counter

from litestar.datastructures import Headers
from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus import OmnibusError
from omnibus_gateway.errors import ErrorBody, error_detail
from omnibus_gateway.policy import Policy

OPEN = {"open": True}  # a route's `opt`: it needs no key
UNCOUNTED = {"uncounted": True}  # it needs one, but a key that is at its limit may still look

# A browser cannot set a WebSocket's headers, so OpenAI's clients name the key as a subprotocol.
_PROTOCOL_KEY = "openai-insecure-api-key."


class Gate:
    """Litestar calls this for each route, to wrap it."""

    def __init__(self, policy: Policy) -> None:
        self._digests = [_digest(key) for key in policy.keys]
        self._limit = policy.requests_per_key
        self._under_way: Counter[bytes] = Counter()

    def __call__(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            options = scope["route_handler"].opt
            if options.get("open") or scope["path"].startswith("/docs"):
                return await app(scope, receive, send)
            counts = not options.get("uncounted")
            try:
                key = self._admitted(scope, counts)
            except OmnibusError as error:
                if scope["type"] == ScopeType.HTTP:
                    raise
                return await _refuse_socket(error, send)
            self._under_way[key] += counts
            try:
                await app(scope, receive, send)
            finally:
                self._under_way[key] -= counts

        return guarded

    def _admitted(self, scope: Scope, counts: bool) -> bytes:
        # Digests have one length, and every one is compared, so the time tells nothing of a key.
        given = _digest(_key_of(scope))
        if not sum(hmac.compare_digest(given, digest) for digest in self._digests):
            raise OmnibusError(
                "invalid_api_key", "Send a valid key, as the header Authorization: Bearer KEY."
            )
        if counts and self._limit and self._under_way[given] >= self._limit:
            message = f"This key may have {self._limit} requests under way at once. Wait for one to end."
            raise OmnibusError("overloaded", message)
        return given


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _key_of(scope: Scope) -> str:
    scheme, _, key = Headers.from_scope(scope).get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return key.strip()
    protocols = scope["subprotocols"] if scope["type"] == ScopeType.WEBSOCKET else []
    return next(
        (each.removeprefix(_PROTOCOL_KEY) for each in protocols if each.startswith(_PROTOCOL_KEY)), ""
    )


async def _refuse_socket(error: OmnibusError, send: Send) -> None:
    """With a status and a body, as over HTTP. Litestar would give a bare 403."""
    body = json.dumps(ErrorBody(error=error_detail(error, error.status)).model_dump()).encode()
    headers = [(b"content-type", b"application/json")]
    await send({"type": "websocket.http.response.start", "status": error.status, "headers": headers})
    await send({"type": "websocket.http.response.body", "body": body, "more_body": False})
