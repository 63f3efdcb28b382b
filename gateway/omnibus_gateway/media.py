"""Recordings in JSON bodies. The gateway opens no path and no URL that a caller names."""

import base64
from contextlib import suppress

from omnibus.errors import invalid_field


def inline_audio(uri: str, field: str) -> bytes:
    header, _, data = uri.partition(",")
    with suppress(ValueError):
        if header.startswith("data:") and header.endswith(";base64") and (audio := base64.b64decode(data)):
            return audio
    raise invalid_field(field, "Send the recording inline, as data:audio/wav;base64,...")
