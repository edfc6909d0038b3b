"""One file a family of operators. Importing a file registers them."""

from lamella.formats.tflite.operators import (  # noqa: F401
    arithmetic,
    control,
    detection,
    indexing,
    movement,
    products,
    recurrent,
)
