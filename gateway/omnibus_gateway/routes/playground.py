"""Serves the playground: a page at /, and its files."""

from pathlib import Path

from litestar import Response, get
from litestar.exceptions import NotFoundException

from omnibus_gateway.middleware.auth import OPEN

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    path.name: (path.read_bytes(), _TYPES[path.suffix])
    for path in (Path(__file__).parents[1] / "page").iterdir()
    if path.suffix in _TYPES
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; media-src blob:",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-cache",
}


@get(["/", "/page/{name:str}"], opt=OPEN, include_in_schema=False)
async def playground(name: str = "index.html") -> Response[bytes]:
    if name not in _FILES:
        raise NotFoundException
    content, media_type = _FILES[name]
    return Response(content, media_type=media_type, headers=_HEADERS)
