"""The ONNX reader."""

from lamella.formats.onnx import operators  # noqa: F401 - importing them registers them.
from lamella.formats.onnx.model import read_onnx

__all__ = ["read_onnx"]
