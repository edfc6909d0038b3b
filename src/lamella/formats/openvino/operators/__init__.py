"""One file a family of operations. Importing a file registers them."""

from lamella.formats.openvino.operators import (  # noqa: F401
    arithmetic,
    control,
    detection,
    indexing,
    movement,
    normalization,
    products,
    quantization,
    recurrent,
    resampling,
    signal,
    windows,
)
