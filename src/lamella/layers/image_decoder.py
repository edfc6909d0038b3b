"""Decoding an image file inside a network."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from lamella.errors import InputError
from lamella.graph import Array, Layer, TensorDescription
from lamella.layers.rules import common_type, require

# Pillow knows more formats, some of which start other programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


class PixelFormat(StrEnum):
    RGB = auto()
    BGR = auto()
    GRAYSCALE = auto()


@dataclass(eq=False)
class ImageDecoder(Layer):
    """A file's bytes as uint8 [height, width, channels]. A damaged file gives an empty image."""

    pixel_format: PixelFormat = PixelFormat.RGB

    def describe(self, inputs: Sequence[TensorDescription]) -> list[TensorDescription]:
        fits = common_type(inputs) == np.uint8 and inputs[0].rank == 1
        require(fits, "the input must be a vector of uint8")
        return [TensorDescription.unknown()]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        from PIL import Image

        gray = self.pixel_format == PixelFormat.GRAYSCALE
        try:
            with Image.open(io.BytesIO(inputs[0].tobytes()), formats=_FORMATS) as image:
                # Pillow would clip 16-bit grey to 8 bits, where it has to be scaled.
                deep = image.mode.startswith("I;16")
                shallow = (
                    Image.fromarray((np.array(image) >> 8).astype(np.uint8)) if deep else image
                )
                pixels = np.atleast_3d(np.array(shallow.convert("L" if gray else "RGB")))
        except Image.DecompressionBombError as error:
            raise InputError(f"the image is too large to decode: {error}") from None
        except (OSError, ValueError, SyntaxError, EOFError):
            return [np.empty((0, 0, 1 if gray else 3), np.uint8)]
        return [pixels[..., ::-1] if self.pixel_format == PixelFormat.BGR else pixels]
