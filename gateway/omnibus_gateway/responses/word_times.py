"""Gives word times the shapes that vLLM-Omni's clients read."""

import json
from typing import Any

WORDS_HEADER, OMITTED_HEADER = "X-Word-Timestamps", "X-Word-Timestamps-Omitted"
# A reverse proxy may answer a larger header with a 502.
MAX_HEADER_BYTES = 4096


def in_milliseconds(words: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"word": word["word"], "start_ms": round(1000 * word["start"]), "end_ms": round(1000 * word["end"])}
        for word in words
    ]


def word_headers(words: list[dict[str, Any]]) -> dict[str, str]:
    """JSON escapes all but printable ASCII, so no word can break out of the header."""
    value = json.dumps(in_milliseconds(words), separators=(",", ":"))
    if len(value) > MAX_HEADER_BYTES:
        return {OMITTED_HEADER: f"oversize; bytes={len(value)}; limit={MAX_HEADER_BYTES}"}
    return {WORDS_HEADER: value}
