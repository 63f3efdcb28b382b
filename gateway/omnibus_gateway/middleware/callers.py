"""Names each request's caller, so that the workers can share their time between callers."""

import hashlib
import secrets
from collections.abc import Iterable

from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus.protocol.callers import caller
from omnibus_gateway.middleware.auth import extract_key, key_digest


def name_callers(app: ASGIApp, keys: Iterable[str]) -> ASGIApp:
    names = {key_digest(key): _key_name(key) for key in keys}
    secret = secrets.token_bytes(16)

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] in (ScopeType.HTTP, ScopeType.WEBSOCKET):
            name = names.get(key_digest(extract_key(scope))) if names else None
            caller.set(name or _connection_name(scope, secret))
        await app(scope, receive, send)

    return middleware


def _key_name(key: str) -> str:
    """Every gateway must give a key the same name, so the salt is fixed. scrypt makes guessing costly."""
    return "key_" + hashlib.scrypt(key.encode(), salt=b"omnibus caller", n=2**13, r=8, p=1, dklen=12).hex()


def _connection_name(scope: Scope, secret: bytes) -> str:
    return "conn_" + hashlib.blake2s(repr(scope["client"]).encode(), key=secret, digest_size=12).hexdigest()
