"""The kinds of layer that a network is built from."""

from lamella.graph import Constant, Input, Output
from lamella.layers.activation import Activation, ActivationKind
from lamella.layers.attention import Attention, Causality
from lamella.layers.cast import Cast
from lamella.layers.convolution import Convolution
from lamella.layers.elementwise import Elementwise, Formula, Operation
from lamella.layers.interpolation import Interpolation
from lamella.layers.matmul import MatMul
from lamella.layers.normalization import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LocalResponseNormalization,
    Normalization,
    NormalizationKind,
)
from lamella.layers.pooling import Pooling, PoolingKind
from lamella.layers.recurrent import Recurrent, RecurrentKind
from lamella.layers.resize import Resize
from lamella.layers.softmax import Softmax
from lamella.layers.transposed_convolution import TransposedConvolution
from lamella.layers.window import Layout, PaddingMode

__all__ = [
    "Activation",
    "ActivationKind",
    "Attention",
    "BatchNormalization",
    "Cast",
    "Causality",
    "Constant",
    "Convolution",
    "Elementwise",
    "Formula",
    "GroupNormalization",
    "Input",
    "InstanceNormalization",
    "Interpolation",
    "Layout",
    "LocalResponseNormalization",
    "MatMul",
    "Normalization",
    "NormalizationKind",
    "Operation",
    "Output",
    "PaddingMode",
    "Pooling",
    "PoolingKind",
    "Recurrent",
    "RecurrentKind",
    "Resize",
    "Softmax",
    "TransposedConvolution",
]
