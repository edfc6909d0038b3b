"""Lamella runs trained neural networks on kernels generated for the processor at hand."""

from lamella import formula, layers
from lamella.errors import BackendError, InputError, LamellaError, ModelError, UnsupportedError
from lamella.formats import load
from lamella.graph import Layer, Network, TensorDescription, TensorSpec

__all__ = [
    "BackendError",
    "InputError",
    "LamellaError",
    "Layer",
    "ModelError",
    "Network",
    "TensorDescription",
    "TensorSpec",
    "UnsupportedError",
    "formula",
    "layers",
    "load",
]
