"""Refuses requests from other sites' web pages.

CORS only keeps a page from reading a reply: the page can still post a form, or open a WebSocket. A page can
also point its own name at the gateway's address (DNS rebinding), and then only `Host` gives it away.
"""

import ipaddress
import re
from fnmatch import fnmatchcase

from litestar.config.cors import CORSConfig
from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus import OmnibusError
from omnibus.errors import quote_text
from omnibus_gateway.middleware.refusal import refuse
from omnibus_gateway.policy import Policy

# Nobody can register these in public DNS. Nor can anyone register a single label, such as `localhost`.
_PRIVATE_HOSTS = ("*.local", "*.internal")
_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+(%\w+)?)\]|(?P<name>[\w.-]*))(:\d*)?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def check_origins(app: ASGIApp, policy: Policy) -> ASGIApp:
    cors = CORSConfig(allow_origins=list(policy.origins))
    hosts = (*_PRIVATE_HOSTS, *policy.hosts)

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in (ScopeType.HTTP, ScopeType.WEBSOCKET):
            return await app(scope, receive, send)
        headers = dict(scope["headers"])
        host, origin = (headers.get(name, b"").decode("latin-1").lower() for name in (b"host", b"origin"))
        # A proxy may rewrite `Host`. Then only the browser knows that the page is ours, and no page can lie.
        own_page = headers.get(b"sec-fetch-site") == b"same-origin" or _is_origin_of(host, origin)
        if origin and not own_page and not cors.is_origin_allowed(origin):
            problem = f"Origin: {quote_text(origin)} is not this gateway's. Add it to --allowed-origins."
        elif not policy.keys and not _is_allowed_host(host, hosts):
            problem = f"Host: {quote_text(host)} is not allowed. Add it to --allowed-hosts, or set --api-key."
        else:
            return await app(scope, receive, send)
        await refuse(OmnibusError("forbidden", problem), scope, send)

    return middleware


def _is_origin_of(host: str, origin: str) -> bool:
    """Accept either scheme, since a proxy may have added TLS."""
    scheme, _, authority = origin.partition("://")
    port = _DEFAULT_PORTS.get(scheme)
    return port is not None and authority.removesuffix(port) == host.removesuffix(port)


def _is_allowed_host(host: str, patterns: tuple[str, ...]) -> bool:
    if not (match := _HOST.fullmatch(host)):
        return False
    name = (match["ipv6"] or match["name"]).removesuffix(".")
    return "." not in name or any(fnmatchcase(name, pattern) for pattern in patterns) or _is_address(name)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
