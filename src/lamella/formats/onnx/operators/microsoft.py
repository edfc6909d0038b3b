"""The fused operators that onnxruntime's optimisers write, apart from attention."""

import copy
from collections.abc import Sequence

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats.construction import Outputs
from lamella.formats.onnx.branching import by_rank
from lamella.formats.onnx.node import OPERATORS, OnnxNode, microsoft
from lamella.formats.onnx.operators.activations import ACTIVATIONS
from lamella.formats.onnx.operators.normalization import statistics
from lamella.graph import OutputSlot
from lamella.layers.normalization import NormalizationKind

_EPSILON = 1e-12

_FUSED_ACTIVATIONS = {**ACTIVATIONS, "Clip": "clip", "ScaledTanh": "scaled_tanh"}


def _plus(node: OnnxNode, x: OutputSlot, term: OutputSlot | None) -> OutputSlot:
    return x if term is None else node.apply("add", x, term)


@microsoft("Gelu", "BiasGelu", "FastGelu")
def gelu(node: OnnxNode) -> Outputs:
    kind = "gelu_tanh" if node.type == "FastGelu" else "gelu"
    return node.activate(kind, _plus(node, node.input(0), node.optional(1)))


@microsoft("GemmFastGelu")
def matmul_gelu(node: OnnxNode) -> Outputs:
    y = node.add(layers.MatMul(), *node.required(2), node.optional(2))
    return node.activate("gelu_tanh", y)


@microsoft("QuickGelu")
def quick_gelu(node: OnnxNode) -> Outputs:
    return node.activate("silu", node.input(0), node.number("alpha", 1.702))


@microsoft("BiasSplitGelu")
def bias_split_gelu(node: OnnxNode) -> Outputs:
    value, gate = node.add_many(layers.Split(-1, 2), node.apply("add", *node.required(2)))
    return node.apply("multiply", value, node.activate("gelu", gate))


@microsoft("BiasAdd")
def bias_add(node: OnnxNode) -> Outputs:
    return node.apply("add", *node.required(3))


@microsoft("FusedConv", "NhwcFusedConv")
def fused_convolution(node: OnnxNode) -> Outputs:
    standard = as_standard if node.type == "FusedConv" else with_channels_last
    return finish_convolution(node, standard(node, "Conv", node.inputs[:3]))


def finish_convolution(node: OnnxNode, y: OutputSlot) -> OutputSlot:
    """Add the fourth input to a convolution's result, and apply the activation."""
    y = _plus(node, y, node.optional(3))
    return _activated(node, y, *node.numbers("activation_params", ())[:2])


@microsoft("NhwcConv")
def channels_last_convolution(node: OnnxNode) -> Outputs:
    """Unlike NhwcFusedConv's, its weights have their channels last too."""
    weights = node.add(layers.Relabel("n...c", "nc..."), node.input(1))
    return with_channels_last(node, "Conv", [node.input(0), weights, node.optional(2)])


@microsoft("NhwcMaxPool")
def channels_last_pooling(node: OnnxNode) -> Outputs:
    return with_channels_last(node, "MaxPool", node.required(1))


@microsoft("FusedGemm")
def fused_gemm(node: OnnxNode) -> Outputs:
    alpha, beta = (node.number(f"activation_{name}", None) for name in ("alpha", "beta"))
    if node.text("activation", "") == "Selu":
        beta = node.number("activation_gamma", None)
    return _activated(node, as_standard(node, "Gemm", node.inputs[:3]), alpha, beta)


def recast(node: OnnxNode, name: str, operands: Sequence[OutputSlot | None]) -> OnnxNode:
    """The node, with its attributes, as another operator that has these inputs."""
    other = copy.copy(node)
    other.type, other.inputs = name, list(operands)
    return other


def as_standard(node: OnnxNode, name: str, operands: Sequence[OutputSlot | None]) -> OutputSlot:
    """The one output that the standard operator of this name makes of these."""
    y = OPERATORS[name](recast(node, name, operands))
    if not isinstance(y, OutputSlot):
        raise UnsupportedError("it can have only one output")
    return y


def with_channels_last(
    node: OnnxNode, name: str, operands: Sequence[OutputSlot | None]
) -> OutputSlot:
    """`as_standard`, for a first operand and a result whose channels are their last axis."""
    x = node.add(layers.Relabel("n...c", "nc..."), recast(node, name, operands).input(0))
    return node.add(layers.Relabel("nc...", "n...c"), as_standard(node, name, [x, *operands[1:]]))


def _activated(node: OnnxNode, x: OutputSlot, *parameters: float | None) -> OutputSlot:
    name = node.text("activation", "")
    if name == "ParametricSoftplus":
        return parametric_softplus(node, x, *(1.0 if p is None else p for p in parameters))
    if name and name not in _FUSED_ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is unknown")
    return node.activate(_FUSED_ACTIVATIONS[name], x, *parameters) if name else x


def parametric_softplus(
    node: OnnxNode, x: OutputSlot, alpha: float = 1.0, beta: float = 1.0
) -> OutputSlot:
    return node.linear(node.activate("softplus", node.linear(x, beta)), alpha)


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(node: OnnxNode) -> Outputs:
    a, b = (_arranged(node, x, side) for x, side in zip(node.required(2), "AB", strict=True))
    y, alpha = node.add(layers.MatMul(), a, b), node.number("alpha", 1.0)
    return y if alpha == 1 else node.apply("multiply", y, alpha)


def _arranged(node: OnnxNode, x: OutputSlot, side: str) -> OutputSlot:
    """An operand with its first axis moved behind the batch, and its matrices transposed."""
    rows_first, transposed = node.flag(f"transBatch{side}"), node.flag(f"trans{side}")
    if not rows_first and not transposed:
        return x
    layer = layers.Relabel("i...j" if rows_first else "...ij", "...ji" if transposed else "...ij")
    return by_rank(node, {1: x, 2: node.add(layer, x)}, x)


@microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_normalization(node: OnnxNode) -> Outputs:
    x, skip, scale = node.required(3)
    standard, epsilon = node.type == "SkipLayerNormalization", node.number("epsilon", _EPSILON)
    kind = NormalizationKind.STANDARD if standard else NormalizationKind.RMS
    # The bias goes first, so that it can join the product that usually makes x.
    total = node.apply("add", _plus(node, x, node.optional(4 if standard else 3)), skip)
    shift = node.optional(3) if standard else None
    y = node.add(layers.Normalization(kind, (-1,), epsilon), total, scale, shift)
    if not node.wants(1) and not node.wants(2):
        return [y, None, None, total]
    return [y, *statistics(node, kind, total, [-1], epsilon), total]


@microsoft("EmbedLayerNormalization", "QEmbedLayerNormalization")
def embed_normalization(node: OnnxNode) -> Outputs:
    quantized = node.type.startswith("Q")
    ids, segments, mask = node.input(0), node.optional(1), node.optional(7)
    positions = None if quantized else node.optional(8)

    def real(index: int, rows: OutputSlot | None = None) -> OutputSlot:
        """An input, or some rows of it. A quantised table stays so."""
        x = node.add(layers.Gather(), node.input(index), rows) if rows else node.input(index)
        if not quantized:
            return x
        return node.add(layers.Dequantize(), x, node.input(index + 6), node.optional(index + 11))

    node.ignore("mask_index_type")  # A hint for shape inference.
    positions = positions or node.count_to(node.size(ids, 1))
    lookups = [(2, ids), (3, positions), *([(4, segments)] if segments else [])]
    total = node.apply("add", *(real(*lookup) for lookup in lookups))
    layer = layers.Normalization(epsilon=node.number("epsilon", _EPSILON))
    y = node.add(layer, total, real(5), real(6))
    if mask is None:
        lengths = node.add(layers.Expand(), node.like(0, ids), node.size(ids, 0))
    else:
        ones = node.like(node.apply("equal", mask, 1), ids)
        lengths = node.reduce("sum", ones, [1], keep_dims=False)
    return [y, lengths, total]


@microsoft("GroupNorm", "SkipGroupNorm")
def group_norm(node: OnnxNode) -> Outputs:
    layout = layers.Layout.NHWC if node.flag("channels_last", True) else layers.Layout.NCHW
    x, *vectors = node.required(3)
    if node.type == "SkipGroupNorm":
        axis, skip, bias = 1 if layout == layers.Layout.NCHW else -1, *map(node.optional, (3, 4))
        if skip is not None:  # It may have only the samples and the channels.
            per_channel = node.add(layers.Unsqueeze(), skip, [2, 3] if axis == 1 else [1, 2])
            x = node.apply("add", x, by_rank(node, {2: per_channel, 4: skip}, skip))
        x = _plus(node, x, bias and node.along(bias, x, axis))
    layer = layers.GroupNormalization(node.integer("groups"), node.number("epsilon", 1e-5), layout)
    y = node.add(layer, x, *vectors)
    return [node.activate("silu", y) if node.flag("activation") else y, x]
