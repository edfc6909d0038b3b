"""The kinds of layer that a network is built from."""

from lamella.graph import Constant, Input, Output
from lamella.layers.activation import Activation, ActivationKind
from lamella.layers.attention import Attention, Causality
from lamella.layers.cast import Cast
from lamella.layers.containers import (
    ConcatFromSequence,
    OptionalAccess,
    SequenceAccess,
    SplitToSequence,
)
from lamella.layers.control import If, Loop, SequenceMap
from lamella.layers.convolution import Convolution
from lamella.layers.determinant import Determinant
from lamella.layers.elementwise import Elementwise, Formula, Operation
from lamella.layers.image_decoder import ImageDecoder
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
from lamella.layers.packing import Pack, Unpack
from lamella.layers.pooling import Pooling, PoolingKind
from lamella.layers.quantization import Dequantize, Quantize
from lamella.layers.quantized_products import QuantizedConvolution, QuantizedMatMul
from lamella.layers.random import Multinomial, Random
from lamella.layers.recurrent import Recurrent, RecurrentKind
from lamella.layers.resize import Resize
from lamella.layers.selection import NonMaxSuppression, NonZero, Unique
from lamella.layers.signal import Fourier, MelWeights
from lamella.layers.softmax import Softmax
from lamella.layers.text import (
    Lookup,
    NGramCount,
    RegexMatch,
    StringConcat,
    StringNormalizer,
    StringSplit,
)
from lamella.layers.transposed_convolution import TransposedConvolution
from lamella.layers.trees import TreeEnsemble
from lamella.layers.window import Layout, PaddingMode

__all__ = [
    "Activation",
    "ActivationKind",
    "Attention",
    "BatchNormalization",
    "Cast",
    "Causality",
    "ConcatFromSequence",
    "Constant",
    "Convolution",
    "Dequantize",
    "Determinant",
    "Elementwise",
    "Formula",
    "Fourier",
    "GroupNormalization",
    "If",
    "ImageDecoder",
    "Input",
    "InstanceNormalization",
    "Interpolation",
    "Layout",
    "LocalResponseNormalization",
    "Lookup",
    "Loop",
    "MatMul",
    "MelWeights",
    "Multinomial",
    "NGramCount",
    "NonMaxSuppression",
    "NonZero",
    "Normalization",
    "NormalizationKind",
    "Operation",
    "OptionalAccess",
    "Output",
    "Pack",
    "PaddingMode",
    "Pooling",
    "PoolingKind",
    "Quantize",
    "QuantizedConvolution",
    "QuantizedMatMul",
    "Random",
    "Recurrent",
    "RecurrentKind",
    "RegexMatch",
    "Resize",
    "SequenceAccess",
    "SequenceMap",
    "Softmax",
    "SplitToSequence",
    "StringConcat",
    "StringNormalizer",
    "StringSplit",
    "TransposedConvolution",
    "TreeEnsemble",
    "Unique",
    "Unpack",
]
