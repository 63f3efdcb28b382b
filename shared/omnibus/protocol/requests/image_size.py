"""Defines the `size` field of the requests that make an image."""

import re

_SIZE = re.compile(r"([1-9][0-9]{0,8})x([1-9][0-9]{0,8})")


def parse_size(size: str | None) -> tuple[int, int] | None:
    """Return the width and the height in `WIDTHxHEIGHT`, or None for any other value."""
    match = _SIZE.fullmatch(size or "")
    return (int(match[1]), int(match[2])) if match else None


def check_size(size: str, advice: str, max_side: int | None = None) -> str:
    """Return `auto` or `WIDTHxHEIGHT` in lower case. Anything else raises a ValueError with `advice`."""
    size = size.lower()
    parsed = parse_size(size)
    if size != "auto" and (parsed is None or (max_side is not None and max(parsed) > max_side)):
        raise ValueError(advice)
    return size
