"""Small operators that only onnxruntime runs: ONNX's withdrawn experiments, and its own."""

import numpy as np

from lamella import layers
from lamella.formats.construction import Outputs
from lamella.formats.onnx.node import OPERATORS, OnnxNode, microsoft, operator
from lamella.formats.onnx.operators.microsoft import as_standard, parametric_softplus
from lamella.layers.rules import require


@operator("Affine")
def affine(node: OnnxNode) -> Outputs:
    return node.linear(node.input(0), node.number("alpha", 1.0), node.number("beta", 0.0))


@operator("Scale")
def scale(node: OnnxNode) -> Outputs:
    return node.linear(node.input(0), node.number("scale", 1.0))


@operator("ImageScaler")
def image_scaler(node: OnnxNode) -> Outputs:
    y, bias = node.linear(node.input(0), node.number("scale", 1.0)), node.numbers("bias", ())
    return node.apply("add", y, node.like(np.reshape(bias, (-1, 1, 1)), y)) if bias else y


@operator("ScaledTanh")
def scaled_tanh(node: OnnxNode) -> Outputs:
    return node.activate("scaled_tanh", node.input(0), node.number("alpha"), node.number("beta"))


@operator("ParametricSoftplus")
def softplus(node: OnnxNode) -> Outputs:
    return parametric_softplus(node, node.input(0), node.number("alpha"), node.number("beta"))


@operator("Crop")
def crop(node: OnnxNode) -> Outputs:
    border, size = node.integers("border"), node.integers("scale", ())
    require(len(border) == 4 and len(size) in (0, 2), "it needs 4 borders, and 2 sizes or none")
    require(min(border + size) >= 0, "borders and sizes cannot be negative")
    x, (left, top, right, bottom) = node.input(0), border
    if size:
        ends = node.constant([top + size[0], left + size[1]])
    else:
        ends = node.apply("subtract", node.shape(x, 2), node.constant([bottom, right]))
    return node.add(layers.Slice(), x, [top, left], ends, [2, 3])


@operator("DynamicSlice")
def dynamic_slice(node: OnnxNode) -> Outputs:
    return as_standard(node, "Slice", node.inputs)


@operator("MemcpyFromHost", "MemcpyToHost")
def copy(node: OnnxNode) -> Outputs:
    """A session with a second provider saves these at the edges of that one's part."""
    return node.input(0)


@microsoft("GatherND", "Range", "Trilu")
def since_standardised(node: OnnxNode) -> Outputs:
    if node.type == "Range" and node.optional(2) is None:
        node.inputs = [*node.required(2), node.like(1, node.input(0))]
    return OPERATORS[node.type](node)


@microsoft("ExpandDims")
def expand_dims(node: OnnxNode) -> Outputs:
    return node.add(layers.Unsqueeze(), node.input(0), node.vector_at(1))


@microsoft("MatMulInteger16")
def integer_matmul(node: OnnxNode) -> Outputs:
    return node.add(layers.MatMul(), *(node.cast(x, np.int32) for x in node.required(2)))


@microsoft("CDist")
def distances(node: OnnxNode) -> Outputs:
    """From each row of A to each row of B, as |a|^2 + |b|^2 - 2 a.b, which needs one product."""
    metric = node.choice("metric", ("sqeuclidean", "euclidean"), "sqeuclidean")
    a, b = node.input(0), node.transpose(node.input(1), 1, 0)
    norms = node.reduce("sum", node.square(a), [1]), node.reduce("sum", node.square(b), [0])
    product = node.apply("multiply", node.add(layers.MatMul(), a, b), -2)
    squares = node.apply("maximum", node.apply("add", product, *norms), 0)
    return squares if metric == "sqeuclidean" else node.apply("sqrt", squares)
