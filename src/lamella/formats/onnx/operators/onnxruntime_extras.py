"""Small operators that only onnxruntime runs: ONNX's withdrawn experiments, and its own."""

import numpy as np

from lamella import layers
from lamella.errors import UnsupportedError
from lamella.formats import compositions
from lamella.formats.construction import NUMPY_AXES, Outputs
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


@microsoft("Pad")
def pad(node: OnnxNode) -> Outputs:
    return as_standard(node, "Pad", [node.input(0), node.vector_at(1), node.optional(2)])


@microsoft("Unique")
def unique(node: OnnxNode) -> Outputs:
    values, _, places, counts = node.add_many(layers.Unique(None, False), node.input(0))
    return [values, places, counts]


@microsoft("UnfoldTensor")
def unfold(node: OnnxNode) -> Outputs:
    x, axis, size = node.input(0), node.integer("dim", -1), node.count("size")
    end = node.apply("subtract", node.size(x, axis), size - 1)
    starts = node.add(layers.Range(), 0, end, node.count("step", 1))
    places = node.apply("add", node.reshape(starts, [-1, 1]), node.count_to(size))
    # Seen as [before, length, after], the axes have known places whatever the rank is.
    before, after = node.shape(x, 0, axis), node.shape(x, axis + 1 or NUMPY_AXES)
    flat = node.reshape(
        x, node.reduce("product", before), node.size(x, axis), node.reduce("product", after)
    )
    y = node.transpose(node.add(layers.Gather(1), flat, places), 0, 1, 3, 2)
    return node.reshape(y, before, node.size(starts, 0), after, [size])


@microsoft("CropAndResize")
def crop_and_resize(node: OnnxNode) -> Outputs:
    if node.text("mode", "bilinear").lower() != "bilinear":
        raise UnsupportedError("only the mode bilinear is supported")
    x, boxes, pictures = node.required(3)
    x, outside = node.transpose(x, 0, 2, 3, 1), node.number("extrapolation_value", 0.0)
    y = compositions.crop_and_resize(node, x, boxes, pictures, node.integers_at(3), outside)
    return node.transpose(y, 0, 3, 1, 2)


@microsoft("Inverse")
def inverse(node: OnnxNode) -> Outputs:
    """Gauss-Jordan elimination with partial pivoting, on each matrix beside an identity."""
    x, size = node.widen(node.input(0)), node.size(node.input(0), -1)
    diagonal = node.apply("equal", node.positions(x, -2), node.positions(x, -1))
    both = node.concat(-1, x, node.filled_like(node.like(diagonal, x), x))

    body, (step, goes_on, rows) = node.body(3)
    places, here = body.positions(rows, -2), body.reshape(step, [1])
    column = body.add(layers.Gather(-1), rows, here)
    sizes = body.apply("where", body.apply("less", places, step), -1, body.apply("abs", column))
    best = body.add(layers.ArgExtreme(-2, largest=True, keep_dims=True), sizes)
    is_best, is_here = body.apply("equal", places, best), body.apply("equal", places, step)
    pivot = body.reduce("sum", body.apply("where", is_best, rows, 0), [-2])
    pivot = body.apply("divide", pivot, body.add(layers.Gather(-1), pivot, here))
    rows = body.apply("where", is_best, body.add(layers.Gather(-2), rows, here), rows)
    multiples = body.apply("multiply", body.add(layers.Gather(-1), rows, here), pivot)
    rows = body.apply("where", is_here, pivot, body.apply("subtract", rows, multiples))

    both = node.add(layers.Loop(body.close([goes_on, rows]), 1), size, np.True_, both)
    return node.like(node.slice(both, -1, size), node.input(0))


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
