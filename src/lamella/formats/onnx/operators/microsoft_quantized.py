"""The operators that onnxruntime's quantiser adds, as standard ones between conversions."""

import numpy as np

from lamella import layers
from lamella.formats.construction import Outputs
from lamella.formats.onnx.node import OPERATORS, OnnxNode, microsoft
from lamella.formats.onnx.operators.microsoft import as_standard, recast, with_channels_last
from lamella.formats.onnx.operators.microsoft_attention import attend_to_projection
from lamella.formats.quantized import quantize_to_range
from lamella.graph import OutputSlot

_Quantized = tuple[OutputSlot, OutputSlot, OutputSlot | None]  # Values, scale and zero point.


def _dequantized(node: OnnxNode, first: int, axis: int = 1) -> OutputSlot:
    """An input, dequantised with the scale and the zero point that are the next two inputs."""
    x, scale, zero = node.input(first), node.input(first + 1), node.optional(first + 2)
    return node.add(layers.Dequantize(axis=axis), x, scale, zero)


def _quantized(node: OnnxNode, y: OutputSlot, scale: int, like: int = 0) -> OutputSlot:
    zero = node.optional(scale + 1) or node.like(0, node.input(like))
    return node.add(layers.Quantize(), y, node.input(scale), zero)


@microsoft("QLinearAdd", "QLinearMul")
def binary(node: OnnxNode) -> Outputs:
    operation = "add" if node.type == "QLinearAdd" else "multiply"
    return _quantized(node, node.apply(operation, _dequantized(node, 0), _dequantized(node, 3)), 6)


@microsoft("QLinearSigmoid", "QLinearLeakyRelu")
def activation(node: OnnxNode) -> Outputs:
    kind = "sigmoid" if node.type == "QLinearSigmoid" else "leaky_relu"
    y = node.activate(kind, _dequantized(node, 0), node.number("alpha", None))
    return _quantized(node, y, 3)


@microsoft("QLinearAveragePool", "QLinearGlobalAveragePool")
def pooling(node: OnnxNode) -> Outputs:
    standard = with_channels_last if node.flag("channels_last") else as_standard
    y = standard(node, node.type.removeprefix("QLinear"), [_dequantized(node, 0)])
    return _quantized(node, y, 3)


@microsoft("QLinearConv")
def convolution(node: OnnxNode) -> Outputs:
    standard = with_channels_last if node.flag("channels_last") else as_standard
    return standard(node, node.type, node.inputs)


@microsoft("QLinearSoftmax")
def softmax(node: OnnxNode) -> Outputs:
    """onnxruntime multiplies by a whole number, which is 254 for the usual scale of 1 / 255."""
    x, axis = _dequantized(node, 0), node.integer("axis", -1)
    if node.integer("opset") >= 13 or axis == -1:
        y = node.add(layers.Softmax(axis), x)
    else:
        rows = node.add(layers.Softmax(), node.add(layers.Flatten(axis), x))
        y = node.reshape(rows, node.shape(x))
    scale = node.apply("reciprocal", node.apply("floor", node.apply("reciprocal", node.input(3))))
    return node.add(layers.Quantize(), y, scale, node.optional(4) or node.like(0, node.input(0)))


@microsoft("QLinearConcat")
def concat(node: OnnxNode) -> Outputs:
    parts = [_dequantized(node, first) for first in range(2, max(len(node.inputs), 3), 3)]
    return _quantized(node, node.concat(node.integer("axis"), *parts), 0, like=2)


@microsoft("QLinearWhere")
def where(node: OnnxNode) -> Outputs:
    y = node.apply("where", node.input(0), _dequantized(node, 1), _dequantized(node, 4))
    return _quantized(node, y, 7, like=1)


@microsoft("QGemm")
def gemm(node: OnnxNode) -> Outputs:
    a, b = node.input(0), node.input(3)
    a = node.transpose(a) if node.flag("transA") else a
    b = node.transpose(b) if node.flag("transB") else b
    product = node.add(layers.QuantizedMatMul(), a, b, node.input(2), node.input(5))
    if node.optional(6):
        product = node.apply("add", product, node.input(6))
    scale = node.apply("multiply", node.input(1), node.input(4), node.number("alpha", 1.0))
    y = node.add(layers.Dequantize(axis=-1), product, scale)
    return _quantized(node, y, 7) if node.optional(7) else y


@microsoft("MatMulIntegerToFloat", "DynamicQuantizeMatMul")
def matmul_to_float(node: OnnxNode) -> Outputs:
    a_zero: OutputSlot | None
    if node.type == "DynamicQuantizeMatMul":
        a, a_scale, a_zero = quantize_to_range(node, node.input(0))
        b_scale, b_zero, bias = node.input(2), node.optional(3), node.optional(4)
    else:
        a, _, a_scale, b_scale = node.required(4)
        a_zero, b_zero, bias = map(node.optional, (4, 5, 6))
    return _real_product(node, (a, a_scale, a_zero), (node.input(1), b_scale, b_zero), bias)


def _real_product(
    node: OnnxNode, left: _Quantized, right: _Quantized, bias: OutputSlot | None
) -> OutputSlot:
    (a, a_scale, a_zero), (b, b_scale, b_zero) = left, right
    product = node.add(layers.QuantizedMatMul(), a, b, a_zero or node.like(0, a), b_zero)
    scale = node.cast(node.apply("multiply", a_scale, b_scale), np.float32)
    y = node.like(node.apply("multiply", node.cast(product, np.float32), scale), b_scale)
    return y if bias is None else node.apply("add", y, bias)


@microsoft("QAttention")
def attention(node: OnnxNode) -> Outputs:
    x, weights, bias, x_scale, weights_scale = node.required(5)
    mask, x_zero, weights_zero, past = map(node.optional, range(5, 9))
    packed = _real_product(node, (x, x_scale, x_zero), (weights, weights_scale, weights_zero), bias)
    return attend_to_projection(recast(node, "Attention", [x, weights, bias, mask, past]), packed)


@microsoft("DynamicQuantizeLSTM")
def lstm(node: OnnxNode) -> Outputs:
    """The input is rounded to 8 bits, as in onnxruntime, but the hidden state stays float.

    onnxruntime rounds that too, over a share of the batch that depends on its thread count.
    """
    x, lengths = node.input(0), node.optional(4)
    if lengths is not None:  # Steps that no sample reaches do not count towards the range.
        longest = node.reduce("maximum", node.vector(lengths))
        x = node.apply("where", node.apply("less", node.positions(x, 0), longest), x, 0)
    x = node.add(layers.Dequantize(), *quantize_to_range(node, x))

    def weights(index: int, first: int) -> OutputSlot:
        """They are stored transposed, with a scale for each direction or for each column too."""
        pair = (node.add(layers.Reshape(), node.input(i), [0, 1, -1]) for i in (first, first + 1))
        return node.transpose(node.add(layers.Dequantize(), node.input(index), *pair), 0, 2, 1)

    operands = [x, weights(1, 8), weights(2, 10), *node.inputs[3:8]]
    return OPERATORS["LSTM"](recast(node, "LSTM", operands))
