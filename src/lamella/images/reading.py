"""Picture files of every kind, as a viewer would show them."""

from __future__ import annotations

import io
import os
import warnings
from typing import IO, TYPE_CHECKING

import numpy as np

from lamella.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image


def read_image(
    source: str | os.PathLike[str] | bytes | IO[bytes], name: str | None = None
) -> Image:
    """Decode a picture's file or bytes, and turn it upright. Messages call it `name`, if given."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    if isinstance(source, bytes):
        source, name = io.BytesIO(source), name or "the bytes"
    name = name or str(source)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of odd metadata, which does not touch the pixels.
            with Image.open(source) as opened:
                opened.load()
                return plain_colours(ImageOps.exif_transpose(opened) or opened)
    except UnidentifiedImageError:
        problem = "it is not in a known picture format, such as JPEG, PNG, WebP or TIFF"
    except Exception as error:  # Each of Pillow's decoders has its own errors for a damaged file.
        problem = getattr(error, "strerror", None) or str(error)
    raise InputError(f"cannot read {name} as a picture: {problem}")


def plain_colours(image: Image) -> Image:
    """The picture in mode RGB or RGBA or, for grey of over 8 bits, in mode F from 0 to 1."""
    from PIL import Image

    if image.mode != "F" and not image.mode.startswith("I"):
        mode = "RGBA" if image.has_transparency_data else "RGB"
        return image if image.mode == mode else image.convert(mode)
    # Pillow's own conversion of these modes clips at 255, which turns most pictures white.
    levels, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= levels.min() <= levels.max() <= white:
        raise InputError(
            f"its values run from {levels.min():g} to {levels.max():g}, not from 0 to {white}; "
            "scale them yourself and pass an array"
        )
    grey = levels.astype(np.float32) / white
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 1
    return Image.fromarray(grey)
