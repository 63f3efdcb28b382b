"""Decodes an image by its content, whatever its declared type."""

import io

from PIL import Image, ImageOps

from omnibus.errors import invalid_field

MAX_PIXELS = 64_000_000  # A small file can decompress to many more pixels.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def read_image(file: bytes, field: str) -> Image.Image:
    """Decode to upright RGB, with transparent areas on white. This blocks."""
    too_large = invalid_field(field, f"An image may have {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with Image.open(io.BytesIO(file), formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(opened)
        # Converting would clip 16-bit levels instead of scaling them.
        if image.mode.startswith("I;16"):
            image = image.convert("I").point(lambda level: level / 257).convert("L")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError):
        problem = "The file is not an image, or is damaged. Send png, jpeg, webp, gif, bmp, tiff or avif."
        raise invalid_field(field, problem) from None
