"""Parses form bodies, and describes them in the OpenAPI document."""

import io
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

import multipart
from litestar.openapi.spec import OpenAPIMediaType, OpenAPIType, Operation, RequestBody, Schema

from omnibus import OmnibusError


def parse_form_parts(content_type: str, body: bytes) -> list[tuple[str, bytes]]:
    """Return every part as bytes. This blocks, so call it on a thread.

    Litestar's parser would decode an audio part that has no file name as text.
    """
    media_type, options = multipart.parse_options_header(content_type)
    try:
        if media_type == "application/x-www-form-urlencoded":
            return [(name, value.encode()) for name, value in parse_qsl(body.decode(), max_num_fields=100)]
        limits = {"spool_limit": len(body), "memory_limit": len(body)}
        parts = multipart.MultipartParser(io.BytesIO(body), options["boundary"], **limits)
        return [(part.name, part.raw) for part in parts]
    except (KeyError, ValueError):
        raise OmnibusError("invalid_request", "The body must be multipart/form-data.") from None


def make_upload_operation(file: str, texts: Iterable[str], required: list[str]) -> type[Operation]:
    """Describe a multipart upload in the OpenAPI document."""
    properties: dict[str, Any] = {name: Schema(type=OpenAPIType.STRING) for name in texts}
    properties[file] = Schema(type=OpenAPIType.STRING, content_media_type="audio/*")
    form = OpenAPIMediaType(schema=Schema(type=OpenAPIType.OBJECT, properties=properties, required=required))

    class Upload(Operation):
        def __init__(self, **fields: Any) -> None:
            super().__init__(**fields)
            self.request_body = RequestBody({"multipart/form-data": form}, required=True)

    return Upload
