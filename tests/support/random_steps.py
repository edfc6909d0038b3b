"""The steps that random networks grow by. Each takes a tensor and returns a new one.

A step need not check that it fits its tensor: the graph rejects what is invalid.
"""

import math

import numpy as np

from lamella import layers
from lamella.layers import Layout
from tests.support.growing_graph import CHANNELS, need

# Contractions.


def channels_of(g, x):
    """A layout in which the tensor has a fixed number of channels, and that number."""
    need(3 <= g.rank(x) <= 5)
    layout = g.choose(Layout.NCHW, Layout.NCHW, Layout.NCHW, Layout.NHWC)
    return layout, g.fixed(x, 1 if layout == Layout.NCHW else -1)


def placement(g, count, modes):
    """The attributes that place a window along `count` axes."""
    if g.chance(0.4):
        padding = g.choose(0, 1)
        return {"pre_padding": padding, "post_padding": padding}
    return {
        "stride": g.several(count, 1, 1, 2, 3),
        "dilation": g.several(count, 1, 1, 1, 2),
        "pre_padding": g.several(count, 0, 1, 2),
        "post_padding": g.several(count, 0, 1, 2),
        "padding_mode": g.choose("explicit_round_down", *modes),
    }


def parameter(g, value):
    """Mostly a constant, but sometimes given at run time."""
    return g.input(value.shape, lambda *_: value) if g.chance(0.06) else value


def convolution(g, x):
    (layout, channels), count = channels_of(g, x), g.rank(x) - 2
    groups = g.choose(1, 1, 1, channels, g.choose(*divisors(channels)))
    each = g.choose(*CHANNELS) if groups == 1 else g.choose(1, 1, 2, 3)
    window = g.choose((1,) * count, (3,) * count, g.several(count, 1, 2, 3, 5))
    scale = (channels // groups * math.prod(window)) ** -0.5
    options = placement(g, count, ("explicit_round_down", "same_upper", "same_lower"))
    if g.chance(0.15):
        widths = (layout.arrange(0, 0, g.several(count, 0, 1, 2)) for _ in range(2))
        x = g.add(layers.Pad(), x, np.concatenate(list(widths)), g.choose(0.0, 0.0, 1.0))
    if g.chance(0.2):
        transposed = layers.TransposedConvolution(groups=groups, layout=layout, **options)
        layer, weights = transposed, g.normal(channels, each, *window, scale=scale)
    else:
        layer = layers.Convolution(groups=groups, layout=layout, **options)
        weights = g.normal(groups * each, channels // groups, *window, scale=scale)
    bias = [g.normal(groups * each)] if g.chance() else []
    return epilogue(g, g.add(layer, x, parameter(g, weights), *bias), layout, x)


def dense(g, x, width=None):
    depth, width = g.fixed(x, -1), width or g.choose(*CHANNELS)
    bias = [g.normal(width)] if g.chance() else []
    weights = parameter(g, g.normal(depth, width, scale=depth**-0.5))
    return g.add(layers.MatMul(), x, weights, *bias)


def dense_block(g, x):
    flattened = g.chance(0.3)
    rows = g.add(layers.Reshape(), x, [-1, g.fixed(x, -1)]) if flattened else x
    y = epilogue(g, dense(g, rows), Layout.NHWC, rows)
    if flattened:
        leading = g.add(layers.Shape(0, -1), x)
        y = g.add(layers.Reshape(), y, g.add(layers.Concat(0), leading, [g.fixed(y, -1)]))
    return y


def product(g, x):
    need(g.rank(x))
    *batch, depth = g.shape(x)
    batch = broadcastable(g, batch[:-1])
    width = g.choose(*CHANNELS)
    if g.chance(0.15):
        other = g.input([depth])
    elif g.chance():
        other = g.input([*batch, depth, width])
    else:
        other = swap_last(g, x if g.rank(x) > 1 and g.chance() else g.input([*batch, width, depth]))
    return g.apply("multiply", g.add(layers.MatMul(), x, other), 0.25)


def siblings(g, x):
    if g.chance():
        parts, axis = [dense(g, x) for _ in range(g.between(2, 3))], -1
    else:
        channels, window, axis = g.fixed(x, 1), (1,) * (g.rank(x) - 2), 1
        shapes = [(g.choose(*CHANNELS), channels, *window) for _ in range(g.between(2, 3))]
        weights = [g.normal(*shape, scale=channels**-0.5) for shape in shapes]
        parts = [g.add(layers.Convolution(), x, w) for w in weights]
    for part in parts:
        g.keep(part)
    return g.add(layers.Concat(axis), *parts[::-1]) if g.chance() else parts[0]


def epilogue(g, y, layout, residual):
    for _ in range(g.between(0, 3)):
        step = g.choose("batch_norm", "scale", "activation", "residual")
        if step == "batch_norm":
            y = batch_norm(g, y, layout)
        elif step == "scale":
            trailing = (1,) * (g.rank(y) - 2 if layout == Layout.NCHW else 0)
            vector = g.positive(g.fixed(y, -1 - len(trailing)), *trailing)
            y = g.apply(g.choose("add", "subtract", "multiply", "divide"), y, vector)
        elif step == "activation":
            y = g.choose(activation, activation, spelled_activation)(g, y)
        else:
            y = g.apply("add", y, residual if g.shape(residual) == g.shape(y) else partner(g, y))
    return y


def attention(g, x):
    need(g.rank(x) == 3)
    (batch, length, _), heads, depth = g.shape(x), g.between(1, 4), g.choose(1, 3, 8, 16, 20)
    source = x if g.chance(0.7) else g.input([batch, g.between(1, 40), g.between(1, 9)])
    whole = g.chance(0.3)
    key_heads = g.choose(heads, *divisors(heads)) if whole else g.choose(heads, heads, 1)

    def project(x, count):
        split = g.add(layers.Reshape(), dense(g, x, count * depth), [0, 0, count, depth])
        return g.add(layers.Transpose((0, 2, 1, 3)), split)

    q, k, v = project(x, heads), project(source, key_heads), project(source, key_heads)
    scores = (batch, heads, length, g.shape(source)[1])
    if whole:
        causal = g.choose(*layers.Causality)
        layer = layers.Attention(g.choose(None, 0.3), causal, g.choose(0.0, 0.0, 2.0), True)
        mask = [g.input(broadcastable(g, scores))] if g.chance() else []
        y = g.add(layer, q, k, v, *mask)
    else:
        y = spelled_attention(g, q, k, v, scores)
    return g.add(layers.Reshape(), g.add(layers.Transpose((0, 2, 1, 3)), y), [0, 0, -1])


def spelled_attention(g, q, k, v, shape):
    def scaled(x):
        return g.apply(*g.choose(("multiply", x, 0.6), ("divide", x, 2.0))) if g.chance(0.4) else x

    def flags(*sizes):
        return np.asarray(g.random.random(sizes) < 0.8)

    y = scaled(g.add(layers.MatMul(), scaled(q), scaled(swap_last(g, k))))
    for _ in range(g.choose(0, 1, 1, 2)):
        if g.chance():
            y = g.apply("add", y, g.input(broadcastable(g, shape)))
        else:
            fill = g.choose(-math.inf, float(np.finfo(np.float32).min), -1e9, -3.0)
            y = g.apply("where", g.input(broadcastable(g, shape), flags), y, fill)
    y = g.add(layers.Softmax(), y)
    if g.chance(0.3):
        y = g.apply("where", g.apply("not_equal", y, y), 0.0, y)
    return g.add(layers.MatMul(), y, v)


# Statistics.


def pooling(g, x):
    (layout, _), count = channels_of(g, x), g.rank(x) - 2
    layer = layers.Pooling(
        g.choose(*layers.PoolingKind),
        g.several(count, 1, 2, 3, 3),
        blend_factor=0.25,
        average_count_excludes_padding=g.chance(),
        layout=layout,
        **placement(g, count, layers.PaddingMode),
    )
    return g.add(layer, x)


def batch_norm(g, x, layout=Layout.NCHW):
    need(g.rank(x) > 1)
    channels = g.fixed(x, 1 if layout == Layout.NCHW else -1)
    vectors = (*(g.normal(channels) for _ in range(3)), g.positive(channels))
    return g.add(layers.BatchNormalization(layout=layout), x, *vectors)


def channel_norm(g, x):
    layout, channels = channels_of(g, x)
    groups, vectors = g.choose(*divisors(channels)), (g.normal(channels), g.normal(channels))
    if g.chance(0.3):
        grouped = g.add(layers.Reshape(), x, [0, groups, -1])
        y = g.add(layers.InstanceNormalization(), grouped, g.positive(groups), g.normal(groups))
        return epilogue(g, g.add(layers.Reshape(), y, g.add(layers.Shape(), x)), Layout.NCHW, x)
    grouped = layers.GroupNormalization(groups, layout=layout)
    return g.add(g.choose(grouped, layers.InstanceNormalization(layout=layout)), x, *vectors)


def normalization(g, x):
    need(g.rank(x))
    axes, kind = g.choose([-1], [-1], [-2, -1], [g.axis(x)]), g.choose("standard", "rms")
    if g.chance():
        affine = [g.normal(g.fixed(x, -1)) for _ in range(g.between(0, 2))]
        return g.add(layers.Normalization(kind, tuple(axes)), x, *affine)
    if kind == "standard":
        x = g.apply("subtract", x, g.add(layers.Reduce("mean"), x, axes))
    square = g.apply(*g.choose(("power", x, 2.0), ("multiply", x, x)))
    spread = g.apply("add", g.add(layers.Reduce("mean"), square, axes), 1e-3)
    outer, inner = g.choose(("divide", "sqrt"), ("multiply", "rsqrt"))
    y = g.apply(outer, x, g.apply(inner, spread))
    for operation in ("multiply", "add")[: g.between(0, 2)]:
        y = g.apply(operation, y, partner(g, y))
    return y


def softmax(g, x):
    return g.add(layers.Softmax(g.axis(x), log=g.chance(0.3)), x)


def reduction(g, x):
    if g.chance(0.1):
        place = g.add(layers.ArgExtreme(g.axis(x), g.chance(), g.chance()), x)
        return g.add(layers.Cast(np.float32), place)
    operation = g.choose("sum", "mean", "mean", "minimum", "maximum", "product")
    axes = sorted({g.axis(x) % g.rank(x) for _ in range(g.between(1, 2))})
    y = g.add(layers.Reduce(operation, g.chance(0.7)), x, *([axes] if g.chance(0.9) else []))
    return g.apply(g.choose("subtract", "multiply"), x, y) if g.chance(0.4) else y


# Movement.


def transpose(g, x):
    return g.add(layers.Transpose(tuple(g.random.permutation(g.rank(x)).tolist())), x)


def swap_last(g, x):
    rank = g.rank(x)
    return g.add(layers.Transpose((*range(rank - 2), rank - 1, rank - 2)), x)


def reshape(g, x):
    axis = g.axis(x) % g.rank(x)
    match g.choose("flatten", "unsqueeze", "squeeze", "split", "merge", "back"):
        case "flatten":
            return g.add(layers.Flatten(axis), x)
        case "unsqueeze":
            return g.add(layers.Unsqueeze(), x, [axis])
        case "squeeze":
            return g.add(layers.Squeeze(), x, [axis])
        case "back":
            flat = activation(g, g.add(layers.Flatten(axis), x))
            return g.add(layers.Reshape(), flat, g.add(layers.Shape(), x))
        case "split":
            middle, end = [g.choose(*divisors(g.fixed(x, axis))), -1], axis + 1
        case _:
            middle, end = [-1], axis + 2
    size = g.add(layers.Shape(), x)
    before = [g.add(layers.Slice(), size, [0], [axis])] if axis else []
    after = [g.add(layers.Slice(), size, [end], [9])] if end < g.rank(x) else []
    return g.add(layers.Reshape(), x, g.add(layers.Concat(0), *before, middle, *after))


def cut(g, x):
    axis = g.axis(x)
    if g.chance(0.3):
        split = layers.Split(axis, g.between(2, 3))
        g.add(split, x)
        g.keep(split.outputs[-1])
        return split.outputs[0]
    step = g.choose(1, 1, 2, 3, -1, -2)
    bounds = (g.choose(0, 1, 2, -3), g.choose(-1, 4, 2**63 - 1))
    start, end = bounds if step > 0 else (g.choose(-1, -2, 3), g.choose(0, -(2**63)))
    return g.add(layers.Slice(), x, [start], [end], [axis], [step])


def join(g, x):
    axis, shape = g.axis(x), list(g.shape(x))
    shape[axis] = g.between(1, 9)
    others = [g.choose(x, activation(g, x), g.input(shape)) for _ in range(g.between(1, 2))]
    return g.add(layers.Concat(axis), *others[:1], x, *others[1:])


def enlarge(g, x):
    rank = g.rank(x)
    need(rank)
    match g.choose("pad", "pad", "tile", "expand"):
        case "pad":
            mode = g.choose("constant", "reflect", "edge", "wrap")
            return g.add(layers.Pad(mode), x, g.several(2 * rank, 0, 0, 0, 0, 1, 2, -1), 0.5)
        case "tile":
            return g.add(layers.Tile(), x, g.several(rank, 1, 1, 2))
    wider = [g.between(1, 3) if size == 1 else 1 for size in g.shape(x)]
    return g.add(layers.Expand(), x, [2] * g.between(0, 1) + wider)


def gather(g, x):
    axis = g.axis(x)
    extent = int(np.min(g.shape(x)[axis]))

    def draw(*shape):
        return np.asarray(g.random.integers(-extent, extent, shape))

    match g.choose("whole", "whole", "elements", "nd", "scatter"):
        case "whole":
            shape = g.several(g.between(0, 2), 1, 2, 5)
            indices = g.input(shape, draw) if g.chance() else draw(*shape)
            return g.add(layers.Gather(axis), x, indices)
        case "elements":
            return g.add(layers.GatherElements(axis), x, g.input(g.shape(x), draw))
        case "nd":
            extent = int(np.min(g.shape(x)[0]))
            return g.add(layers.GatherND(), x, g.input([g.between(1, 4), 1], draw))
    layer = layers.Scatter("element", axis, g.choose("none", "add", "max"))
    return g.add(layer, x, g.input(g.shape(x), draw), activation(g, x))


def resize(g, x):
    layout, count = channels_of(g, x)[0], g.rank(x) - 2
    coordinates = g.choose("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    rounding = g.choose("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    layer = layers.Resize(g.choose("nearest", "nearest", "linear", "cubic"), coordinates, rounding)
    scales = layout.arrange(1, 1, g.several(count, 1, 2, 2, 3, 1.5, 0.5))
    return g.add(layer, x, np.array(scales, np.float32))


# Elementwise.


def activation(g, x):
    return g.apply(g.choose("relu", g.choose(*layers.ActivationKind)), x)


def spelled_activation(g, x):
    match g.choose("erf", "tanh", "sigmoid"):
        case "sigmoid":
            argument = g.apply("multiply", x, 1.702) if g.chance() else x
            return g.apply("multiply", x, g.apply("sigmoid", argument))
        case "erf":
            gate = g.apply("erf", g.apply("divide", x, g.choose(2**0.5, 2**0.5, 1.4)))
        case _:
            inner = g.apply("add", x, g.apply("multiply", g.apply("power", x, 3.0), 0.044715))
            gate = g.apply("tanh", g.apply("multiply", inner, math.sqrt(2 / math.pi)))
    factors = [x, g.apply("add", gate, 1.0), g.choose(0.5, 0.5, 0.6)]
    a, b, c = (factors[index] for index in g.random.permutation(3))
    return g.apply("multiply", g.apply("multiply", a, b), c)


def unary(g, x):
    if g.chance(0.3):
        positive = g.apply("add", g.apply("abs", x), 0.5)
        return g.apply(g.choose("sqrt", "rsqrt", "log", "reciprocal"), positive)
    if g.chance(0.15):
        return g.add(layers.Cast(np.float32), g.add(layers.Cast(g.choose("f8", "i4", "f4")), x))
    return g.apply(g.choose("negate", "abs", "exp", "erf", "sin", "cos", "floor", "sign"), x)


def binary(g, x):
    other = partner(g, x)
    operation = g.choose("add", "add", "subtract", "multiply", "minimum", "maximum", "divide")
    if operation == "divide":
        return g.apply(operation, x, g.apply("add", g.apply("abs", other), 1.0))
    if g.chance(0.15):
        return g.apply("where", g.apply("less", x, other), partner(g, x), x)
    return g.apply(operation, *g.choose((x, other), (other, x)))


def partner(g, x):
    """Something that broadcasts with the tensor: an earlier one, a new input or a constant."""
    shape = broadcastable(g, g.shape(x))
    earlier = [y for y in g.pool if g.shape(y) == g.shape(x)]
    if earlier and g.chance(0.4):
        return g.choose(*earlier)
    if g.chance(0.4):
        return g.input(shape)
    shape = [1] * g.chance(0.1) + [size if isinstance(size, int) else 1 for size in shape]
    return np.ones(shape, np.float32) if g.chance(0.1) else g.normal(*shape)


def broadcastable(g, shape):
    skipped = g.between(0, len(shape)) if g.chance(0.3) else 0
    return [1 if g.chance(0.3) else size for size in shape[skipped:]]


def divisors(number):
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


STEPS = (
    *(convolution,) * 6,
    *(dense_block, attention, binary) * 3,
    *(pooling, reduction, transpose, reshape, normalization) * 2,
    *(product, siblings, batch_norm, channel_norm, softmax),
    *(cut, join, enlarge, gather, resize, activation, spelled_activation, unary),
)
