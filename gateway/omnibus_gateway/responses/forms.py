"""Parses form bodies."""

import io
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import multipart
from litestar import Request
from litestar.exceptions import InternalServerException

from omnibus import OmnibusError
from omnibus.errors import invalid_field
from omnibus_gateway.log_fields import note_model

MAX_PARTS = 128
MAX_TEXT_BYTES = 256 * 1024  # This is for all the parts but the file.
_FILE_PARTS = ("file", "audio_sample")
_TOO_MUCH_TEXT = (
    f"A form holds at most {MAX_TEXT_BYTES >> 10} KiB beside its recording, "
    "which is the multipart field `file`, or `audio_sample` for a voice."
)


class FormPart(NamedTuple):
    name: str
    value: bytes
    filename: str = ""
    content_type: str = ""  # This is the whole header, with its parameters.


async def read_body(request: Request[Any, Any, Any]) -> bytes:
    """Read the body, and leave no copy with the request."""
    body = io.BytesIO()  # Joining the chunks at the end would be one long copy on the event loop.
    try:
        async for chunk in request.stream():
            body.write(chunk)
    except InternalServerException:
        raise OmnibusError("cancelled", "The client left before its body was whole.") from None
    return body.getvalue()


def parse_form_parts(content_type: str, body: bytes) -> list[FormPart]:
    """Return every part as bytes. This blocks, so call it on a thread."""
    parts = _split_form(content_type, body)
    for part in parts:
        if part.name == "model":
            note_model(part.value.decode(errors="replace"))
    return parts


def _split_form(content_type: str, body: bytes) -> list[FormPart]:
    """Litestar's parser would decode an audio part that has no file name as text."""
    media_type, options = multipart.parse_options_header(content_type)
    try:
        if media_type == "application/x-www-form-urlencoded":
            if len(body) > MAX_TEXT_BYTES:
                raise OmnibusError("invalid_request", _TOO_MUCH_TEXT)
            return [
                FormPart(name, value.encode())
                for name, value in parse_qsl(body.decode(), max_num_fields=MAX_PARTS)
            ]
        limits = {"spool_limit": len(body), "memory_limit": len(body), "part_limit": MAX_PARTS}
        parser = multipart.MultipartParser(io.BytesIO(body), options["boundary"], **limits)
        # Each part is in a BytesIO, which gives up its bytes without a copy.
        parts = [
            FormPart(
                part.name, part.file.getvalue(), part.filename or "", part.headers.get("Content-Type", "")
            )
            for part in parser
        ]
    except (KeyError, ValueError):
        problem = f"The body must be multipart/form-data, with at most {MAX_PARTS} parts."
        raise OmnibusError("invalid_request", problem) from None
    texts = [(len(part.value), part.name) for part in parts if part.name not in _FILE_PARTS]
    if sum(size for size, _ in texts) > MAX_TEXT_BYTES:
        raise invalid_field(max(texts)[1], _TOO_MUCH_TEXT)
    return parts
