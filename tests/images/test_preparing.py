"""A picture takes the size, layout, type and range of a model's input."""

import numpy as np
import pytest
from PIL import Image

from lamella import InputError, TensorSpec
from lamella.images import Preparation

ORANGE = Image.new("RGB", (40, 20), (255, 102, 0))


def prepare(shape, dtype="float32", image=ORANGE, **settings):
    return Preparation(**settings).apply(image, TensorSpec("x", np.dtype(dtype), shape))


@pytest.mark.parametrize(
    ("declared", "size", "expected"),
    [
        ((1, 3, 8, 6), None, (1, 3, 8, 6)),
        (("n", 8, 6, 3), None, (1, 8, 6, 3)),
        ((1, 1, 8, 6), None, (1, 1, 8, 6)),
        ((1, 1, 6, 3), None, (1, 1, 6, 3)),
        ((3, 8, 6), None, (3, 8, 6)),
        ((8, 6, 4), None, (8, 6, 4)),
        ((1, 3, "h", "w"), None, (1, 3, 20, 40)),
        ((1, 3, "h", "w"), (5, 7), (1, 3, 5, 7)),
        ((1, 3, 10, "w"), None, (1, 3, 10, 20)),
        ((1, "h", 10, 3), None, (1, 5, 10, 3)),
        ((1, "c", 8, 6), None, (1, 3, 8, 6)),
        ((1, 8, 6, "c"), None, (1, 8, 6, 3)),
        (None, None, (1, 3, 20, 40)),
    ],
)
def test_shapes(declared, size, expected):
    assert prepare(declared, size=size).shape == expected


@pytest.mark.parametrize(
    ("channels", "dtype", "settings", "expected"),
    [
        (3, "float32", {}, (0.515 / 0.229, -0.056 / 0.224, -0.406 / 0.225)),
        (3, "float16", {"scale": 1}, (1, 0.4, 0)),
        (3, "float32", {"mean": [0.5], "deviation": [0.5]}, (1, -0.2, -1)),
        (3, "float32", {"scale": 255, "mean": [5, 2, 1], "bgr": True}, (-1, 100, 250)),
        (3, "uint8", {}, (255, 102, 0)),
        (3, "int8", {"mean": [128]}, (127, -26, -128)),
        (1, "float32", {}, (0.299 + 0.587 * 0.4,)),
    ],
)
def test_values(channels, dtype, settings, expected):
    tensor = prepare((1, channels, 5, 5), dtype, **settings)
    assert tensor.dtype == dtype
    np.testing.assert_allclose(tensor[0, :, 2, 2], expected, atol=1e-3)


def test_cropping_keeps_the_middle_and_stretching_keeps_all():
    pixels = np.zeros((10, 30), np.uint8)
    pixels[:, 10:20] = 255
    stripe = Image.fromarray(pixels)
    assert prepare((1, 1, 10, 10), image=stripe).mean() == pytest.approx(1)
    stretched = prepare((1, 1, 10, 10), image=stripe, fit="stretch")
    assert stretched.mean() == pytest.approx(1 / 3, abs=0.02)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((1, 128), {}, "but a picture is"),
        ((1, 5, 8, 8), {}, "but a picture is"),
        ((2, 3, 8, 8), {}, "but a picture is"),
        ((1, 3, 8, 8), {"size": (9, 9)}, "cannot be 9x9"),
        ((1, 3, "h", "w"), {"size": (0, 9)}, "from 1 up"),
        ((1, 3, "h", "w"), {"size": 9}, "a height and a width"),
        ((1, 3, "h", "w"), {"size": "9x9"}, "in numbers"),
        ((1, 3, 8, 8), {"mean": "0.5"}, "in numbers"),
        ((1, 3, 8, 8), {"scale": [1, 1, 1]}, "one number"),
        ((1, 3, 8, 8), {"image": "cat.jpg"}, "read_image for a file"),
        ((1, 3, 8, 8), {"image": np.zeros((8, 8, 3), np.uint8)}, "fromarray"),
        ((1, 3, 8, 8), {"fit": "squash"}, "choose from crop, stretch"),
        ((1, 3, 8, 8), {"mean": [0.1, 0.2]}, "has 2 numbers"),
        ((1, 3, 8, 8), {"mean": [123.7]}, "give a scale of 255"),
        ((1, 3, 8, 8), {"deviation": [0]}, "above zero"),
        ((1, 3, 8, 8), {"dtype": "int8"}, "run from 0 to 255"),
    ],
)
def test_refusals(shape, settings, message):
    with pytest.raises(InputError, match=message):
        prepare(shape, **settings)
