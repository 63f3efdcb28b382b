import io

import numpy as np
import pytest
from PIL import Image

from omnibus import OmnibusError
from omnibus_services.media.image_io import read_image

GREY = Image.new("RGB", (40, 20), (100, 100, 100))


def encode(picture, name, **settings):
    picture.save(file := io.BytesIO(), name, **settings)
    return file.getvalue()


@pytest.mark.parametrize(
    "file",
    [
        *(encode(GREY, name) for name in ("png", "jpeg", "webp", "gif", "bmp", "tiff", "avif")),
        encode(GREY.convert("CMYK"), "jpeg", progressive=True),
        encode(GREY.convert("L"), "png"),
        encode(Image.fromarray(np.full((20, 40), 100 * 257, np.uint16)), "png"),
        encode(GREY, "gif", save_all=True, append_images=[Image.new("RGB", (40, 20))]),
        encode(GREY, "mpo", save_all=True, append_images=[GREY]),
    ],
    ids=lambda file: file[:4].hex(),
)
def test_every_common_image_format_is_read(file):
    pixels = np.array(read_image(file, "messages"), int)
    assert pixels.shape == (20, 40, 3)
    assert np.abs(pixels - 100).max() <= 3


def test_a_photo_is_turned_upright_and_what_is_transparent_is_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert read_image(encode(GREY, "jpeg", exif=exif), "messages").size == (20, 40)
    assert read_image(encode(Image.new("RGBA", (2, 2)), "png"), "messages").getpixel((0, 0)) == (
        255,
        255,
        255,
    )


@pytest.mark.parametrize(
    ("file", "says"),
    [
        (b"", "not an image"),
        (encode(GREY, "png")[:60], "damaged"),
        (encode(Image.new("1", (9000, 9000)), "png"), "Scale"),
    ],
    ids=["empty", "cut", "huge"],
)
def test_a_bad_image_is_refused(file, says):
    with pytest.raises(OmnibusError, match=says):
        read_image(file, "messages")
