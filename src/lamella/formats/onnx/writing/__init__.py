"""The ONNX writer."""

from lamella.formats.onnx.writing import operators, sizes  # noqa: F401 - they register writers.
from lamella.formats.onnx.writing.model import to_model_proto

__all__ = ["to_model_proto"]
