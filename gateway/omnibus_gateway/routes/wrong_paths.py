"""Names the right path to a client whose base URL lacks /v1, or has it twice."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from litestar import Request, Response, WebSocket, websocket
from litestar.exceptions import HTTPException, NotFoundException
from litestar.handlers import WebsocketRouteHandler
from litestar.routes import BaseRoute, WebSocketRoute
from litestar.utils import normalize_path

from omnibus.errors import OmnibusError, quote_text
from omnibus_gateway.errors import ErrorBody, error_response
from omnibus_gateway.middleware.auth import OPEN
from omnibus_gateway.middleware.refusal import refuse
from omnibus_gateway.routes.open_webui import PREFIX


def explain_not_found(request: Request[Any, Any, Any], exception: NotFoundException) -> Response[ErrorBody]:
    path = normalize_path(request.scope["path"])
    with suppress(HTTPException):
        *_, template = request.app.asgi_router.handle_routing(path=_right_path(path), method=request.method)
        # The log and the metrics get the mistaken route, without the caller's parameters.
        request.scope["path_template"] = template.replace("/v1/", "/v1/v1/" if "/v1/v1/" in path else "/", 1)
        exception = NotFoundException(_advice(path))
    return error_response(request, exception)


def explain_wrong_sockets(routes: Sequence[BaseRoute]) -> WebsocketRouteHandler:
    """Return a handler for the mistaken paths, since Litestar refuses an unknown one with a bare 403."""
    paths = [route.path for route in routes if isinstance(route, WebSocketRoute) and "/v1/" in route.path]

    @websocket([path.replace("/v1/", mistake, 1) for path in paths for mistake in ("/", "/v1/v1/")], opt=OPEN)
    async def explain(socket: WebSocket[Any, Any, Any]) -> None:
        error = OmnibusError("invalid_request", f"{_advice(socket.scope['path'])}.")
        await refuse(error, socket.scope, socket.send, status=404)

    return explain


def _right_path(path: str) -> str:
    prefix = PREFIX if path.startswith(f"{PREFIX}/") else ""
    return f"{prefix}/v1{path.removeprefix(prefix).removeprefix('/v1/v1')}"


def _advice(path: str) -> str:
    return f"There is no such route. Use {quote_text(_right_path(path))}: the base URL must end in one /v1"
