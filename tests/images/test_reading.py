"""Every kind of picture file gives what a viewer would show."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from lamella import InputError, TensorSpec
from lamella.images import Preparation, read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def levels(content, channels=3):
    spec = TensorSpec("x", np.dtype(np.float32), (1, None, None, channels))
    return Preparation(scale=255).apply(read_image(io.BytesIO(content), "picture"), spec)[0]


def palette():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


def flat(mode, colour):
    return Image.new(mode, (2, 2), colour)


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (flat("RGB", (1, 2, 3)), {}, (1, 2, 3)),
        (flat("RGB", (1, 2, 3)), {"format": "BMP"}, (1, 2, 3)),
        (flat("RGB", (1, 2, 3)), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (flat("1", 1), {}, (255, 255, 255)),
        (flat("L", 77), {}, (77, 77, 77)),
        (flat("LA", (0, 51)), {}, (204, 204, 204)),
        (flat("RGBA", (255, 0, 0, 51)), {}, (255, 204, 204)),
        (palette(), {}, (10, 20, 30)),
        (palette(), {"format": "GIF"}, (10, 20, 30)),
        (palette(), {"transparency": 1}, (255, 255, 255)),
        (flat("CMYK", (255, 0, 0, 0)), {"format": "TIFF"}, (0, 255, 255)),
        (flat("CMYK", (255, 0, 0, 0)), {"format": "JPEG", "quality": 100}, (0, 255, 255)),
        (flat("I;16", 1000), {}, (1000 / 257,) * 3),
        (flat("I;16", 1000), {"transparency": 1000}, (255, 255, 255)),
        (flat("I;16B", 51400), {"format": "TIFF"}, (200, 200, 200)),
        (flat("I", 51400), {"format": "PPM"}, (200, 200, 200)),
        (flat("F", 0.2), {"format": "TIFF"}, (51, 51, 51)),
    ],
)
def test_colour_modes(image, options, expected):
    np.testing.assert_allclose(levels(saved(image, **options))[0, 0], expected, rtol=1e-5)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [
        (1, PIXELS),
        (2, PIXELS[:, ::-1]),
        (3, PIXELS[::-1, ::-1]),
        (6, np.rot90(PIXELS, -1)),
        (8, np.rot90(PIXELS, 1)),
    ],
)
def test_exif_orientation(format, orientation, upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = saved(Image.fromarray(PIXELS), format, exif=exif, lossless=True)
    np.testing.assert_allclose(levels(content), upright, atol=1e-3)


def test_four_channels_keep_alpha():
    content = saved(flat("RGBA", (255, 0, 0, 51)))
    np.testing.assert_allclose(levels(content, channels=4)[0, 0], (255, 0, 0, 51), atol=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not in a known picture format"),
        (b"just some words", "not in a known picture format"),
        (saved(Image.fromarray(PIXELS))[:60], "truncated"),
        (saved(flat("F", 300.0), "TIFF"), "not from 0 to 1"),
    ],
    ids=["empty", "text", "cut short", "out of range"],
)
def test_bad_files(content, message):
    with pytest.raises(InputError, match=f"cannot read picture .*{message}"):
        levels(content)


def test_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.png.*No such file"):
        read_image(tmp_path / "absent.png")


def test_the_bytes_of_a_file(tmp_path):
    Image.new("RGB", (3, 2), (1, 2, 3)).save(tmp_path / "a.png")
    assert read_image((tmp_path / "a.png").read_bytes()).getpixel((2, 1)) == (1, 2, 3)
    with pytest.raises(InputError, match=r"^cannot read the bytes as a picture"):
        read_image(b"no picture")
