"""Encodes a job's pixels as an image file."""

import io
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from omnibus.errors import format_list, quote_text, unsupported_field

IMAGE_FORMATS = ("png", "jpeg", "webp")


def get_image_format(name: str) -> str:
    image_format = name.lower().replace("jpg", "jpeg")
    if image_format not in IMAGE_FORMATS:
        raise unsupported_field(
            "output_format",
            f"{quote_text(name)} is not served. Set it to one of: {format_list(IMAGE_FORMATS)}.",
        )
    return image_format


def encode_image(pixels: NDArray[Any], image_format: str, quality: int = 100) -> bytes:
    """Encode an image. `quality` runs from 0 to 100, and PNG, which is lossless, ignores it."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, quality=quality)
    return file.getvalue()
