"""One file a family of operators."""

from lamella.formats.tflite.operators import (
    arithmetic,
    control,
    detection,
    indexing,
    movement,
    products,
    recurrent,
)

__all__ = ["arithmetic", "control", "detection", "indexing", "movement", "products", "recurrent"]
