"""Lets a client secret stand for the API key that asked for it, on /v1/realtime alone."""

from collections.abc import Iterable

from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus import OmnibusError
from omnibus_gateway.client_secrets import PREFIX, ClientSecrets
from omnibus_gateway.middleware.auth import PARENT_KEY, extract_key, key_digest
from omnibus_gateway.middleware.refusal import refuse


def redeem_client_secrets(app: ASGIApp, client_secrets: ClientSecrets, keys: Iterable[str]) -> ASGIApp:
    digests = set(map(key_digest, keys))  # An API key may start as a secret does.

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == ScopeType.WEBSOCKET and scope["path"].rstrip("/") == "/v1/realtime":
            given = extract_key(scope)
            if given.startswith(PREFIX) and key_digest(given) not in digests:
                try:
                    key, session = client_secrets.redeem(given)
                except OmnibusError as error:
                    return await refuse(error, scope, send)
                scope["state"] |= {PARENT_KEY: key, "client_secret_session": session}
        await app(scope, receive, send)

    return middleware
