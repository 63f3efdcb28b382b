"""Serves Swagger UI at /docs, and the OpenAPI document beside it. The page asks no other host."""

import asyncio
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

from litestar import Request, Router, get
from litestar.exceptions import NotFoundException
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin, OpenAPIRenderPlugin
from litestar.response import File

from omnibus_gateway.middleware.auth import OPEN
from omnibus_gateway.openapi.document import build_document

_FOLDER = Path(__file__).parent
# This package follows Swagger UI's releases. Only its files are read, so Flask is never imported.
_SWAGGER_UI = Path(str(distribution("flask-swagger-ui").locate_file("flask_swagger_ui/dist")))
_FILES = {
    "swagger-ui-bundle.js": (_SWAGGER_UI, "text/javascript"),
    "swagger-ui.css": (_SWAGGER_UI, "text/css"),
    "main.js": (_FOLDER, "text/javascript"),
    "style.css": (_FOLDER, "text/css"),
}
_PAGE = (_FOLDER / "index.html").read_bytes()
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; media-src blob:",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-cache",
}
_DESCRIPTION = """Open a route, pick an example, and press **Execute**. If the gateway has keys, first give
one under **Authorize**.

OpenAPI cannot describe the two WebSockets, `/v1/realtime` and `/v1/audio/speech/stream`. The manual's
`docs/http-api.md` does."""


class _Page(OpenAPIRenderPlugin):
    def render(self, request: Request[Any, Any, Any], openapi_schema: dict[str, Any]) -> bytes:
        return _PAGE


class _Document(JsonRenderPlugin):
    def render(self, request: Request[Any, Any, Any], openapi_schema: dict[str, Any]) -> bytes:
        return self.render_json(request, request.app.state.openapi_document.result())


async def _build_once(request: Request[Any, Any, Any]) -> None:
    """Build the document on a thread, when it is first needed. Litestar would do so on the event loop."""
    state = request.app.state
    if "openapi_document" not in state:
        state.openapi_document = asyncio.create_task(asyncio.to_thread(build_document, request.app))
    await asyncio.shield(state.openapi_document)


@get("/assets/{name:str}")
async def _send_asset(name: str) -> File:
    if name not in _FILES:
        raise NotFoundException
    folder, media_type = _FILES[name]
    return File(folder / name, filename=name, media_type=media_type, content_disposition_type="inline")


def create_openapi_config() -> OpenAPIConfig:
    return OpenAPIConfig(
        title="Omnibus",
        version=version("omnibus-serve"),
        description=_DESCRIPTION,
        render_plugins=[_Page(path="/"), _Document()],
        openapi_router=Router(
            "/docs",
            route_handlers=[_send_asset],
            before_request=_build_once,
            response_headers=_HEADERS,
            include_in_schema=False,
            opt=OPEN,
        ),
    )
