"""A job's pixels as the bytes of a file."""

import io
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from omnibus.errors import format_list, quote_text, unsupported_field

IMAGE_FORMATS = ("png", "jpeg", "webp")


def image_format_named(name: str) -> str:
    known = name.lower().replace("jpg", "jpeg")
    if known not in IMAGE_FORMATS:
        raise unsupported_field(
            "output_format",
            f"{quote_text(name)} is not served. Set it to one of: {format_list(IMAGE_FORMATS)}.",
        )
    return known


def encode_image(pixels: NDArray[Any], image_format: str, quality: int = 100) -> bytes:
    """`quality` is from 0 to 100. A PNG loses nothing, and ignores it."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, quality=quality)
    return file.getvalue()
