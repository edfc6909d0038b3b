"""ONNX's operators as layers, with one file a family. Importing a file registers its operators."""

from lamella.formats.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    constants,
    containers,
    control,
    einsum,
    indexing,
    machine_learning,
    movement,
    products,
    quantization,
    random,
    reductions,
    selection,
    signal,
    standard_functions,
    text,
    training,
    windows,
)
