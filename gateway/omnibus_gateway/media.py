"""Recordings and pictures in JSON bodies. The gateway opens no path and no URL that a caller names."""

import base64
from contextlib import suppress

from omnibus.errors import invalid_field


def inline_file(uri: str, field: str, example: str = "audio/wav") -> bytes:
    header, _, data = uri.partition(",")
    with suppress(ValueError):
        if header.startswith("data:") and header.endswith(";base64") and (file := base64.b64decode(data)):
            return file
    raise invalid_field(field, f"Send the file inline, as data:{example};base64,...")
