"""Checks API keys, and limits each key's requests in flight."""

import hashlib
import hmac
from collections import Counter

from litestar.datastructures import Headers
from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus import OmnibusError
from omnibus_gateway.client_secrets import PREFIX
from omnibus_gateway.middleware.refusal import refuse
from omnibus_gateway.policy import Policy

# A route sets one of these as its `opt`.
OPEN = {"open": True}  # The route needs no key.
UNCOUNTED = {"uncounted": True}  # The route needs a key, but does not count toward the key's limit.

PARENT_KEY = (
    "client_secret_key"  # A scope's state has the API key here that a valid client secret stands for.
)
# A browser cannot set a WebSocket's headers, so OpenAI's clients name the key as a subprotocol.
_PROTOCOL_KEY = "openai-insecure-api-key."


class ApiKeyMiddleware:
    """Litestar calls one instance to wrap every route, so all routes share the counts."""

    def __init__(self, policy: Policy) -> None:
        self._digests = [key_digest(key) for key in policy.keys]
        self._limit = policy.requests_per_key
        self._in_flight: Counter[bytes] = Counter()

    def __call__(self, app: ASGIApp) -> ASGIApp:
        async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
            options = scope["route_handler"].opt
            if options.get("open"):
                return await app(scope, receive, send)
            counted = not options.get("uncounted")
            try:
                key = self._authorize(scope, counted)
            except OmnibusError as error:
                if scope["type"] == ScopeType.HTTP:
                    raise
                return await refuse(error, scope, send)
            self._in_flight[key] += counted
            try:
                await app(scope, receive, send)
            finally:
                self._in_flight[key] -= counted

        return middleware

    def _authorize(self, scope: Scope, counted: bool) -> bytes:
        # The digests have equal length and all are compared, so timing reveals nothing about a key.
        given = key_digest(extract_key(scope))
        if not sum(hmac.compare_digest(given, digest) for digest in self._digests):
            message = "Send a valid key, as the header Authorization: Bearer KEY."
            if extract_key(scope).startswith(PREFIX):
                message += " A client secret opens only the WebSocket /v1/realtime."
            raise OmnibusError("invalid_api_key", message)
        if counted and self._limit and self._in_flight[given] >= self._limit:
            message = f"This key may have {self._limit} requests under way at once. Wait for one to end."
            raise OmnibusError("overloaded", message)
        return given


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def extract_key(scope: Scope) -> str:
    if PARENT_KEY in scope["state"]:
        return str(scope["state"][PARENT_KEY])
    scheme, _, key = Headers.from_scope(scope).get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return key.strip()
    protocols = scope["subprotocols"] if scope["type"] == ScopeType.WEBSOCKET else []
    return next(
        (each.removeprefix(_PROTOCOL_KEY) for each in protocols if each.startswith(_PROTOCOL_KEY)), ""
    )
