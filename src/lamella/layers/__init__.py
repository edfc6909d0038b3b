"""The kinds of layer that a network is built from."""

from lamella.graph import Constant, Input, Output
from lamella.layers.activation import Activation, ActivationKind
from lamella.layers.cast import Cast
from lamella.layers.convolution import Convolution
from lamella.layers.elementwise import Elementwise, Formula, Operation
from lamella.layers.matmul import MatMul
from lamella.layers.pooling import Pooling, PoolingKind
from lamella.layers.window import Layout, PaddingMode

__all__ = [
    "Activation",
    "ActivationKind",
    "Cast",
    "Constant",
    "Convolution",
    "Elementwise",
    "Formula",
    "Input",
    "Layout",
    "MatMul",
    "Operation",
    "Output",
    "PaddingMode",
    "Pooling",
    "PoolingKind",
]
