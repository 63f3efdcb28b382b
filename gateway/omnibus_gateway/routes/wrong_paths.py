"""Names the right path to a client whose base URL lacks /v1, or has it twice."""

from collections.abc import Sequence
from typing import Any

from litestar import Request, Router, WebSocket, route, websocket
from litestar.exceptions import NotFoundException
from litestar.routes import BaseRoute, WebSocketRoute

from omnibus.errors import OmnibusError, quote_text
from omnibus_gateway.middleware.auth import OPEN
from omnibus_gateway.middleware.refusal import refuse
from omnibus_gateway.routes.open_webui import PREFIX


def explain_wrong_paths(routes: Sequence[BaseRoute]) -> Router:
    """Give each mistaken path a route of its own, so that the log and the metrics name it."""
    http_paths: list[str] = []
    socket_paths: list[str] = []
    for each in routes:
        if "/v1/" in each.path:
            paths = socket_paths if isinstance(each, WebSocketRoute) else http_paths
            paths += [each.path.replace("/v1/", mistake, 1) for mistake in ("/", "/v1/v1/")]
    handlers = [
        route(http_paths, http_method=["GET", "POST", "DELETE"], status_code=200)(_refuse_request),
        websocket(socket_paths)(_refuse_socket),
    ]
    return Router("/", route_handlers=handlers, opt=OPEN, include_in_schema=False)


async def _refuse_request(request: Request[Any, Any, Any]) -> None:
    raise NotFoundException(_advice(request.scope["path"]))


async def _refuse_socket(socket: WebSocket[Any, Any, Any]) -> None:
    error = OmnibusError("invalid_request", f"{_advice(socket.scope['path'])}.")
    await refuse(error, socket.scope, socket.send, status=404)


def _advice(path: str) -> str:
    prefix = PREFIX if path.startswith(f"{PREFIX}/") else ""
    right_path = f"{prefix}/v1{path.removeprefix(prefix).removeprefix('/v1/v1')}"
    return f"There is no such route. Use {quote_text(right_path)}: the base URL must end in one /v1"
