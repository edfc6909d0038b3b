"""The kinds of layer that a network is built from.

Pickles find layers here by name, so those that only readers and rewrites make are imported too.
"""

import sys
from enum import Enum

from lamella import pickles
from lamella.graph import Constant as Constant
from lamella.graph import Input as Input
from lamella.graph import Layer as Layer
from lamella.graph import Output as Output
from lamella.graph.variables import Assign as Assign
from lamella.graph.variables import Variable as Variable
from lamella.layers.activation import Activation as Activation
from lamella.layers.activation import ActivationKind as ActivationKind
from lamella.layers.attention import AdditiveMask as AdditiveMask
from lamella.layers.attention import Attention as Attention
from lamella.layers.attention import Causality as Causality
from lamella.layers.attention import LinearAttention as LinearAttention
from lamella.layers.blocks import BatchToSpace as BatchToSpace
from lamella.layers.blocks import DepthToSpace as DepthToSpace
from lamella.layers.blocks import SpaceToBatch as SpaceToBatch
from lamella.layers.blocks import SpaceToDepth as SpaceToDepth
from lamella.layers.caches import CacheUpdate as CacheUpdate
from lamella.layers.cast import BitCast as BitCast
from lamella.layers.cast import Cast as Cast
from lamella.layers.cast import CastLike as CastLike
from lamella.layers.cast import CastRounding as CastRounding
from lamella.layers.cast import Widen as Widen
from lamella.layers.containers import ConcatFromSequence as ConcatFromSequence
from lamella.layers.containers import OptionalAccess as OptionalAccess
from lamella.layers.containers import OptionalOperation as OptionalOperation
from lamella.layers.containers import SequenceAccess as SequenceAccess
from lamella.layers.containers import SequenceOperation as SequenceOperation
from lamella.layers.containers import SplitToSequence as SplitToSequence
from lamella.layers.control import If as If
from lamella.layers.control import Loop as Loop
from lamella.layers.control import Merge as Merge
from lamella.layers.control import SequenceMap as SequenceMap
from lamella.layers.control import Switch as Switch
from lamella.layers.convolution import ColumnsToImage as ColumnsToImage
from lamella.layers.convolution import Convolution as Convolution
from lamella.layers.convolution import TransposedConvolution as TransposedConvolution
from lamella.layers.coupling import PairwiseCoupling as PairwiseCoupling
from lamella.layers.debug import Debug as Debug
from lamella.layers.detection import BestDetections as BestDetections
from lamella.layers.detection import DetectionPostProcess as DetectionPostProcess
from lamella.layers.detection import NonMaxSuppression as NonMaxSuppression
from lamella.layers.dla import check_dla as check_dla
from lamella.layers.elementwise import Elementwise as Elementwise
from lamella.layers.elementwise import Formula as Formula
from lamella.layers.elementwise import Operation as Operation
from lamella.layers.experts import Experts as Experts
from lamella.layers.generate import Range as Range
from lamella.layers.generate import Shape as Shape
from lamella.layers.image_decoder import ImageDecoder as ImageDecoder
from lamella.layers.image_decoder import PixelFormat as PixelFormat
from lamella.layers.indexing import Gather as Gather
from lamella.layers.indexing import GatherElements as GatherElements
from lamella.layers.indexing import GatherND as GatherND
from lamella.layers.indexing import Scatter as Scatter
from lamella.layers.indexing import ScatterMode as ScatterMode
from lamella.layers.indexing import ScatterReduction as ScatterReduction
from lamella.layers.integer_lstm import add_quantized_lstm as add_quantized_lstm
from lamella.layers.interpolation import Interpolation as Interpolation
from lamella.layers.maps import MapToVector as MapToVector
from lamella.layers.maps import MapValues as MapValues
from lamella.layers.maps import ZipMap as ZipMap
from lamella.layers.matmul import Determinant as Determinant
from lamella.layers.matmul import MatMul as MatMul
from lamella.layers.movement import Concat as Concat
from lamella.layers.movement import Expand as Expand
from lamella.layers.movement import Relabel as Relabel
from lamella.layers.movement import Slice as Slice
from lamella.layers.movement import Split as Split
from lamella.layers.movement import Tile as Tile
from lamella.layers.movement import Transpose as Transpose
from lamella.layers.normalization import BatchNormalization as BatchNormalization
from lamella.layers.normalization import GroupNormalization as GroupNormalization
from lamella.layers.normalization import InstanceNormalization as InstanceNormalization
from lamella.layers.normalization import LocalResponseNormalization as LocalResponseNormalization
from lamella.layers.normalization import Normalization as Normalization
from lamella.layers.normalization import NormalizationKind as NormalizationKind
from lamella.layers.packing import Pack as Pack
from lamella.layers.packing import Unpack as Unpack
from lamella.layers.pad import Pad as Pad
from lamella.layers.pad import PadMode as PadMode
from lamella.layers.pooling import Pooling as Pooling
from lamella.layers.pooling import PoolingIndices as PoolingIndices
from lamella.layers.pooling import PoolingKind as PoolingKind
from lamella.layers.quantization import Dequantize as Dequantize
from lamella.layers.quantization import FakeQuantization as FakeQuantization
from lamella.layers.quantization import Quantize as Quantize
from lamella.layers.quantized_blocks import BlockGather as BlockGather
from lamella.layers.quantized_blocks import BlockMatMul as BlockMatMul
from lamella.layers.quantized_products import Int4MatMul as Int4MatMul
from lamella.layers.quantized_products import QuantizedConvolution as QuantizedConvolution
from lamella.layers.quantized_products import QuantizedMatMul as QuantizedMatMul
from lamella.layers.random import Distribution as Distribution
from lamella.layers.random import Multinomial as Multinomial
from lamella.layers.random import Random as Random
from lamella.layers.recurrent import Direction as Direction
from lamella.layers.recurrent import GateFunction as GateFunction
from lamella.layers.recurrent import Recurrent as Recurrent
from lamella.layers.recurrent import RecurrentKind as RecurrentKind
from lamella.layers.reduction import Accumulation as Accumulation
from lamella.layers.reduction import Cumulative as Cumulative
from lamella.layers.reduction import Reduce as Reduce
from lamella.layers.reduction import ReduceOperation as ReduceOperation
from lamella.layers.regions import RoiAlign as RoiAlign
from lamella.layers.regions import RoiPooling as RoiPooling
from lamella.layers.reshaping import Flatten as Flatten
from lamella.layers.reshaping import Identity as Identity
from lamella.layers.reshaping import Reshape as Reshape
from lamella.layers.reshaping import Reshaping as Reshaping
from lamella.layers.reshaping import Squeeze as Squeeze
from lamella.layers.reshaping import Unsqueeze as Unsqueeze
from lamella.layers.resize import AspectPolicy as AspectPolicy
from lamella.layers.resize import Coordinates as Coordinates
from lamella.layers.resize import Resize as Resize
from lamella.layers.resize import Rounding as Rounding
from lamella.layers.sampling import Border as Border
from lamella.layers.sampling import DeformableConvolution as DeformableConvolution
from lamella.layers.sampling import GridSample as GridSample
from lamella.layers.sampling import GridUnits as GridUnits
from lamella.layers.selection import ArgExtreme as ArgExtreme
from lamella.layers.selection import NonZero as NonZero
from lamella.layers.selection import TopK as TopK
from lamella.layers.selection import Unique as Unique
from lamella.layers.signal import Fourier as Fourier
from lamella.layers.signal import MelWeights as MelWeights
from lamella.layers.signal import ShortTimeFourier as ShortTimeFourier
from lamella.layers.softmax import Softmax as Softmax
from lamella.layers.stand_in import StandIn as StandIn
from lamella.layers.text import CategoryMap as CategoryMap
from lamella.layers.text import LetterCase as LetterCase
from lamella.layers.text import Lookup as Lookup
from lamella.layers.text import MurmurHash as MurmurHash
from lamella.layers.text import NGramCount as NGramCount
from lamella.layers.text import RegexMatch as RegexMatch
from lamella.layers.text import StringConcat as StringConcat
from lamella.layers.text import StringNormalizer as StringNormalizer
from lamella.layers.text import StringSplit as StringSplit
from lamella.layers.text import Tokenizer as Tokenizer
from lamella.layers.trees import Aggregate as Aggregate
from lamella.layers.trees import Comparison as Comparison
from lamella.layers.trees import Forest as Forest
from lamella.layers.trees import TreeEnsemble as TreeEnsemble
from lamella.layers.trees import Trees as Trees
from lamella.layers.trees import TreeSplit as TreeSplit
from lamella.layers.window import Layout as Layout
from lamella.layers.window import PaddingMode as PaddingMode

# The public names are the classes and functions above. `X as X` says so to type checkers.
_UNLISTED: tuple[str, ...] = ("AdditiveMask", "Enum", "Forest", "Int4MatMul", "Layer", "Trees")
_UNLISTED += ("BlockGather", "BlockMatMul", "Experts")
__all__ = sorted(name for name, x in globals().items() if callable(x) and name not in _UNLISTED)

for _value in map(globals().get, __all__):
    if isinstance(_value, type) and issubclass(_value, Enum | tuple):
        pickles.versioned(_value)

# Pickles from before `pickles.FORMAT` name these modules, whose classes are all found here.
_PICKLED_MODULES = (
    "best_detections",
    "determinant",
    "fake_quantization",
    "joining",
    "linear_attention",
    "local_response",
    "patches",
    "ranking",
    "relabel",
    "routing",
    "suppression",
    "transposed_convolution",
)
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in _PICKLED_MODULES})
