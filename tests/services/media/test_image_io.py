import io

import numpy as np
import pytest
from PIL import Image

from omnibus import OmnibusError
from omnibus_services.media.image_io import read_image

GREY = Image.new("RGB", (40, 20), (100, 100, 100))


def saved(picture, name, **settings):
    picture.save(file := io.BytesIO(), name, **settings)
    return file.getvalue()


@pytest.mark.parametrize(
    "file",
    [
        *(saved(GREY, name) for name in ("png", "jpeg", "webp", "gif", "bmp", "tiff", "avif")),
        saved(GREY.convert("CMYK"), "jpeg", progressive=True),
        saved(GREY.convert("L"), "png"),
        saved(Image.fromarray(np.full((20, 40), 100 * 257, np.uint16)), "png"),
        saved(GREY, "gif", save_all=True, append_images=[Image.new("RGB", (40, 20))]),
        saved(GREY, "mpo", save_all=True, append_images=[GREY]),
    ],
    ids=lambda file: file[:4].hex(),
)
def test_a_picture_is_read_as_people_save_it(file):
    pixels = np.array(read_image(file, "messages"), int)
    assert (pixels.shape, np.abs(pixels - 100).max() <= 3) == ((20, 40, 3), True)


def test_a_photo_is_turned_upright_and_what_is_transparent_is_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert read_image(saved(GREY, "jpeg", exif=exif), "messages").size == (20, 40)
    assert read_image(saved(Image.new("RGBA", (2, 2)), "png"), "messages").getpixel((0, 0)) == (
        255,
        255,
        255,
    )


@pytest.mark.parametrize(
    ("file", "says"),
    [
        (b"", "not a picture"),
        (saved(GREY, "png")[:60], "damaged"),
        (saved(Image.new("1", (9000, 9000)), "png"), "Scale"),
    ],
    ids=["empty", "cut", "huge"],
)
def test_a_bad_one_is_refused(file, says):
    with pytest.raises(OmnibusError, match=says):
        read_image(file, "messages")
