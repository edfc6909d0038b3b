"""One file a family of operations."""

from lamella.formats.openvino.operators import (
    arithmetic,
    control,
    detection,
    indexing,
    movement,
    normalization,
    products,
    quantization,
    recurrent,
    windows,
)

__all__ = [
    "arithmetic",
    "control",
    "detection",
    "indexing",
    "movement",
    "normalization",
    "products",
    "quantization",
    "recurrent",
    "windows",
]
