"""Elementwise operators, activations, norms and reductions."""

import math

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats import compositions
from lamella.formats.construction import Outputs
from lamella.formats.operators import lower_case
from lamella.formats.tflite.node import TfliteNode, operator
from lamella.formats.tflite.operators.spectra import complex_product
from lamella.layers import Layout
from lamella.layers.rules import require

_WITH_ACTIVATION = {"ADD": "add", "SUB": "subtract", "MUL": "multiply", "DIV": "divide"}
_ELEMENTWISE = {
    **lower_case("ABS CEIL COS EXP FLOOR LOG ROUND RSQRT SIGN SIN SQRT MAXIMUM MINIMUM"),
    **lower_case("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"),
    "ADD_N": "add",
    "NEG": "negate",
    "POW": "power",
    "FLOOR_MOD": "modulo",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "LOGICAL_NOT": "not",
    "BITWISE_XOR": "xor",
    "RIGHT_SHIFT": "shift_right",
    "SELECT_V2": "where",
}
_ACTIVATIONS = {**lower_case("RELU TANH ELU HARD_SWISH"), "LOGISTIC": "sigmoid"}
_CLIPS = {"RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
_REDUCTIONS = {
    **lower_case("MEAN SUM"),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_ANY"), "maximum"),
    **dict.fromkeys(("REDUCE_MIN", "REDUCE_ALL"), "minimum"),
    "REDUCE_PROD": "product",
}


@operator(*_WITH_ACTIVATION)
def with_activation(node: TfliteNode) -> Outputs:
    if node.type == "MUL" and node.result.dtype.kind == "c":
        return node.fused(complex_product(node))
    return node.fused(node.apply(_WITH_ACTIVATION[node.type], *node.required(2)))


@operator(*_ELEMENTWISE)
def elementwise(node: TfliteNode) -> Outputs:
    return node.apply(_ELEMENTWISE[node.type], *node.required())


@operator("SQUARE", "SQUARED_DIFFERENCE")
def square(node: TfliteNode) -> Outputs:
    x = node.input(0) if node.type == "SQUARE" else node.apply("subtract", *node.required(2))
    return node.square(x)


@operator("FLOOR_DIV")
def floor_divide(node: TfliteNode) -> Outputs:
    if node.result.dtype.kind == "f":
        return node.apply("floor", node.apply("divide", *node.required(2)))
    return node.apply("floor_divide", *node.required(2))


@operator("ATAN2")
def atan2(node: TfliteNode) -> Outputs:
    y, x = node.required(2)
    origin = node.apply("and", node.apply("equal", x, 0), node.apply("equal", y, 0))
    angle = node.apply("atan", node.apply("where", origin, 0, node.apply("divide", y, x)))
    turn = node.apply("where", node.apply("less", y, 0), node.like(-math.pi, y), math.pi)
    return node.apply("where", node.apply("less", x, 0), node.apply("add", angle, turn), angle)


@operator("SELECT")
def select(node: TfliteNode) -> Outputs:
    """A condition that is a vector chooses whole rows."""
    condition, a, b = node.required(3)
    if node.declared(0).rank == 1 < node.declared(1).rank:
        condition = node.add(layers.Unsqueeze(), condition, range(1, node.declared(1).rank))
    return node.apply("where", condition, a, b)


@operator(*_ACTIVATIONS, *_CLIPS)
def activation(node: TfliteNode) -> Outputs:
    kind = _ACTIVATIONS.get(node.type, "clip")
    return node.activate(kind, node.input(0), *_CLIPS.get(node.type, ()))


@operator("LEAKY_RELU")
def leaky_relu(node: TfliteNode) -> Outputs:
    return node.activate("leaky_relu", node.input(0), node.options.real("alpha"))


@operator("PRELU")
def prelu(node: TfliteNode) -> Outputs:
    return compositions.prelu(node, *node.required(2))


@operator("GELU")
def gelu(node: TfliteNode) -> Outputs:
    kind = "gelu_tanh" if node.options.flag("approximate") else "gelu"
    return node.activate(kind, node.input(0))


@operator("SOFTMAX", "LOG_SOFTMAX")
def softmax(node: TfliteNode) -> Outputs:
    x, log = node.input(0), node.type == "LOG_SOFTMAX"
    beta = 1.0 if log else node.options.real("beta")
    return node.add(layers.Softmax(-1, log), x if beta == 1 else node.apply("multiply", x, beta))


@operator("L2_NORMALIZATION")
def l2_normalization(node: TfliteNode) -> Outputs:
    x = node.input(0)
    squares = node.reduce("sum", node.square(x), [-1])
    length = node.apply("maximum", node.apply("sqrt", squares), 1e-6)
    return node.fused(node.apply("divide", x, length))


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(node: TfliteNode) -> Outputs:
    size = 2 * node.options.integer("radius") + 1
    bias, alpha, beta = map(node.options.real, ("bias", "alpha", "beta"))
    require(0 < size < 2**16, f"its radius is {size // 2}")
    layer = layers.LocalResponseNormalization(size, alpha * size, beta, bias, Layout.NHWC)
    return node.add(layer, node.input(0))


@operator(*_REDUCTIONS)
def reduce(node: TfliteNode) -> Outputs:
    keep_dims = node.options.flag("keep_dims")
    return node.reduce(_REDUCTIONS[node.type], node.input(0), node.vector_at(1), keep_dims)


@operator("CUMSUM")
def cumulative_sum(node: TfliteNode) -> Outputs:
    flag = node.options.flag
    layer = layers.Cumulative(exclusive=flag("exclusive"), reverse=flag("reverse"))
    return node.add(layer, *node.required(2))


@operator("QUANTIZE", "DEQUANTIZE")
def convert(node: TfliteNode) -> Outputs:
    """Reading the input and writing the output do all the work, except for float16."""
    if node.result.quantization is None or node.result.dtype.itemsize <= 2:
        return node.cast(node.input(0), np.float32)
    if node.result.dtype != np.int32:
        raise UnsupportedError(f"its output is quantised to {node.result.dtype}")
    # float32 cannot count the steps of an int32. Ties round up, as in LiteRT.
    own = node.declared(0).quantization or (np.ones(()), np.zeros(()))
    scale, zero, new_scale, new_zero = (
        node.constant(x.astype(np.float64)) for x in (*own, *node.result.quantization)
    )
    centred = node.apply("subtract", node.cast(node.raw(0), np.float64), zero)
    steps = node.apply("multiply", centred, node.apply("divide", scale, new_scale))
    y = node.apply("add", node.apply("floor", node.apply("add", steps, 0.5)), new_zero)
    return node.cast(node.activate("clip", y, -(2.0**31), 2.0**31 - 1), np.int32)


@operator("CAST", "DENSIFY")
def cast(node: TfliteNode) -> Outputs:
    """A sparse tensor was made dense when it was read."""
    return node.cast(node.input(0), node.result.dtype)


@operator("FAKE_QUANT")
def fake_quant(node: TfliteNode) -> Outputs:
    low, high = map(node.options.real, ("min", "max"))
    bits, narrow = node.options.integer("num_bits"), node.options.flag("narrow_range")
    return compositions.fake_quantize(node, node.input(0), low, high, bits, narrow=narrow)
