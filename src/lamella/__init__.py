"""Lamella runs trained neural networks on kernels generated for the processor at hand."""

from lamella import formula, layers
from lamella.errors import BackendError, InputError, LamellaError, ModelError, UnsupportedError
from lamella.formats import load
from lamella.graph import Layer, Network, TensorDescription, TensorSpec
from lamella.runtime import Engine, compile

__all__ = [
    "BackendError",
    "Engine",
    "InputError",
    "LamellaError",
    "Layer",
    "ModelError",
    "Network",
    "TensorDescription",
    "TensorSpec",
    "UnsupportedError",
    "compile",
    "formula",
    "layers",
    "load",
]
