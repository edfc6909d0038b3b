"""ONNX's operators as layers, with one file a family. Importing a file registers its operators."""

from lamella.formats.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    constants,
    einsum,
    indexing,
    movement,
    products,
    reductions,
    windows,
)
