"""Reads a picture by decoding it, whatever its declared type."""

import io

from PIL import Image, ImageOps

from omnibus.errors import invalid_field

MAX_PIXELS = 64_000_000  # of which a small file can hold many more
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def read_image(file: bytes, field: str) -> Image.Image:
    """In RGB, upright, and on white where it is transparent. Blocks."""
    too_large = invalid_field(field, f"A picture may have {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise too_large
            picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I;16"):  # which converting would clip, not scale
            picture = picture.convert("I").point(lambda level: level / 257).convert("L")
        return Image.alpha_composite(
            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        ).convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError):
        problem = "The file is not a picture, or is damaged. Send png, jpeg, webp, gif, bmp, tiff or avif."
        raise invalid_field(field, problem) from None
