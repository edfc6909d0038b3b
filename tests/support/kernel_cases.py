"""Seeded single-kernel networks of odd sizes, one generator a kernel.

Values are small integers, so float sums are exact and most results must equal the reference's.
"""

import numpy as np

import lamella
from lamella import layers
from lamella.backends.cpu.backend import Cpu
from lamella.graph import evaluate


class Case:
    """A network under construction. A size given as a string is open, and runs at three values."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.network = lamella.Network()
        self.sizes = {}
        self.tolerance = 0  # As a share of the largest output or, if that is larger, of `scale`.
        self.scale = 1
        self.options = {}
        self.kernel = None  # What one of the steps must be.
        self._makers = {}

    def choose(self, *items):
        return items[self.random.integers(len(items))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def size(self, low, high):
        if self.choose(True, False):
            return self.between(low, high)
        name = f"size{len(self.sizes)}"
        self.sizes[name] = [self.between(low, high), self.between(low, high), low]
        return name

    def values(self, *shape):
        return self.random.integers(-3, 4, shape).astype(np.float32)

    def input(self, *shape, dtype="float32", make=None):
        name = f"x{len(self._makers)}"
        self._makers[name] = (shape, dtype, make or self.values)
        return self.network.add_input(name, shape, dtype)

    def operand(self, *shape):
        """Usually a constant, and sometimes given at run time."""
        return self.input(*shape) if self.between(0, 4) == 0 else self.values(*shape)

    def add(self, layer, *inputs):
        return self.network.add(layer, *inputs).outputs[0]

    def epilogue(self, y):
        for _ in range(self.between(0, 2)):
            layer = self.choose(
                layers.Activation("relu"),
                layers.Activation("clip", -4, 6),
                layers.Formula(lambda x: abs(x) - 2 * x),
            )
            self.scale *= 3 if isinstance(layer, layers.Formula) else 1  # It triples errors too.
            y = self.add(layer, y)
        return y

    def check(self, outputs, target):
        threads = self.between(1, 3)
        engine = self.compile(outputs, backends=[Cpu(target)], threads=threads, **self.options)
        if self.kernel is not None:
            kernels = [step.kernel for step in engine.steps]
            assert any(k.startswith(self.kernel) and f".{target.name}" in k for k in kernels), (
                kernels
            )
        self.assert_agrees(engine, self.tolerance)

    def finish(self, outputs):
        for index, y in enumerate(outputs if isinstance(outputs, list) else [outputs]):
            self.network.add_output(f"y{index}", y)
        return self.network

    def compile(self, outputs, **options):
        return lamella.compile(self.finish(outputs), **options)

    def feeds(self):
        for run in range(3 if self.sizes else 1):
            feed = {}
            for name, (shape, dtype, make) in self._makers.items():
                sizes = (self.sizes[s][run] if s in self.sizes else s for s in shape)
                feed[name] = make(*sizes).astype(dtype)
            yield feed

    def assert_agrees(self, engine, tolerance):
        """With the reference, at every size."""
        for feed in self.feeds():
            self.assert_right(feed, engine.run(feed), tolerance)

    def assert_right(self, feed, outputs, tolerance):
        expected = evaluate(self.network, list(feed.values()))
        for actual, wanted in zip(outputs.values(), expected, strict=True):
            finite = np.abs(wanted[np.isfinite(wanted)].astype(complex))
            slack = tolerance * max(finite.max(initial=0), self.scale)
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=slack, strict=True)


def window_of(c, rank, largest=3):
    """A window, its other attributes, and input sizes that it fits."""
    window = [c.between(1, largest) for _ in range(rank)]
    attributes = {
        "stride": [c.choose(1, 1, 2, 3) for _ in window],
        "dilation": [c.choose(1, 1, 2) for _ in window],
        "padding_mode": c.choose(*["explicit_round_down"] * 4, *layers.PaddingMode),
        "layout": c.choose("NCHW", "NHWC"),
    }
    if c.between(0, 3):
        attributes |= {
            f"{side}_padding": [c.between(0, 2) for _ in window] for side in ("pre", "post")
        }
    spans = [(w - 1) * d + 1 for w, d in zip(window, attributes["dilation"], strict=True)]
    return window, attributes, [c.size(span, span + (60, 19, 5)[rank - 1]) for span in spans]


def _image(c, layout, channels, spatial):
    return c.input(*layers.Layout(layout).arrange(c.size(1, 3), channels, spatial))


def convolution(c):
    window, attributes, spatial = window_of(c, c.choose(1, 2, 2, 3))
    groups, depth = c.choose(1, 1, 1, 2, 3), c.choose(2, 3, 7, 8, 13, 32, 37)
    filters = groups * c.choose(1, 5, 8, 16, 24, 35, 128)
    x = _image(c, attributes["layout"], groups * depth, spatial)
    bias = [c.operand(filters)] * c.between(0, 1)
    c.kernel, c.options = "convolution", {"winograd": False}
    layer = layers.Convolution(groups=groups, **attributes)
    return c.epilogue(c.add(layer, x, c.operand(filters, depth, *window), *bias))


def deep_product(c):
    """Panels too long for the cache, which are cut along taps, lines of taps, or a single run."""
    window, groups = c.choose(1, 1, 3), c.choose(1, 1, 2)
    depth, filters = c.choose(3600, 4099, 4608) // window**2, groups * c.choose(24, 64, 83)
    x = c.input(c.size(1, 2), groups * depth, c.size(5, 9), c.size(5, 9))
    c.kernel, c.options = "convolution", {"winograd": False}
    padding = [c.between(0, window // 2)] * 2
    layer = layers.Convolution(groups=groups, pre_padding=padding, post_padding=padding)
    return c.epilogue(c.add(layer, x, c.values(filters, depth, window, window), c.values(filters)))


def residual(c):
    """Operands of an epilogue in the other layout, and broadcast along any axes."""
    channels, window = c.choose(9, 16, 40), c.choose(1, 3)
    shape = (c.size(1, 3), channels, c.size(1, 20), c.size(1, 20))
    layer = layers.Convolution(pre_padding=window // 2, post_padding=window // 2)
    y = c.add(layer, c.input(*shape), c.values(channels, channels, window, window))
    other = c.input(*(c.choose(size, size, 1) for size in shape))
    c.tolerance, c.scale = 1e-5, 400
    return c.epilogue(c.add(layers.Elementwise(c.choose("add", "multiply")), y, other))


def winograd(c):
    channels, filters = c.choose(48, 51, 64), c.choose(32, 47, 70, 128)
    pre, post = ([c.between(0, 2) for _ in range(2)] for _ in range(2))
    side = c.choose((9, 12), (17, 30), (50, 61))
    x = c.input(c.size(1, 2), channels, c.size(*side), c.size(*side))
    c.kernel, c.tolerance, c.scale = "winograd", 1e-5, 400
    layer = layers.Convolution(pre_padding=pre, post_padding=post)
    return c.epilogue(c.add(layer, x, c.values(filters, channels, 3, 3), c.values(filters)))


def general_winograd(c):
    """With groups, dilations, and a third axis whose taps are any."""
    groups, channels, filters = c.choose(1, 2, 3), c.choose(48, 51), c.choose(32, 47, 64)
    dilation = [c.choose(1, 1, 2, 3) for _ in range(2)]
    pre, post = ([c.between(0, 2 * d) for d in dilation] for _ in range(2))
    side, window, stride = c.choose((14, 18), (40, 47)), [3, 3], [1, 1]
    spatial = [c.size(side[0] + 2 * d, side[1] + 2 * d) for d in dilation]
    if c.choose(True, False):
        planes = c.between(0, 1), c.between(0, 1), c.choose(1, 2), c.choose(1, 2), c.between(1, 3)
        for values, first in zip((pre, post, dilation, stride, window), planes, strict=True):
            values.insert(0, first)
        spatial.insert(0, c.size(5, 6))
    x = c.input(c.size(1, 2), groups * channels, *spatial)
    c.kernel, c.tolerance, c.scale = "winograd", 1e-5, 800
    attributes = {"stride": stride, "dilation": dilation, "pre_padding": pre, "post_padding": post}
    layer = layers.Convolution(groups=groups, **attributes)
    weights = c.values(groups * filters, channels, *window)
    return c.epilogue(c.add(layer, x, weights, c.values(groups * filters)))


def wide_dilation(c):
    """Most taps fall on the padding."""
    dilation, groups = [c.between(3, 14) for _ in range(2)], c.choose(1, 1, 2)
    x = c.input(c.size(1, 2), groups * 16, c.size(5, 15), c.size(5, 15))
    c.kernel, c.options = "convolution", {"winograd": False}
    padding = {"pre_padding": dilation, "post_padding": dilation}
    layer = layers.Convolution(groups=groups, dilation=dilation, **padding)
    return c.add(layer, x, c.values(groups * c.choose(8, 40), 16, 3, 3))


def depthwise(c):
    rank = c.choose(1, 2, 2, 3)
    window, attributes, spatial = window_of(c, rank, c.choose(3, 5, 9) if rank < 3 else 3)
    channels = c.choose(2, 7, 16, 21, 48)
    x = _image(c, attributes["layout"], channels, spatial)
    c.kernel = "depthwise"
    layer = layers.Convolution(groups=channels, **attributes)
    return c.epilogue(c.add(layer, x, c.operand(channels, 1, *window), c.values(channels)))


def picture_filter(c):
    """Depthwise, on wide rows whose channels lie apart."""
    window = [c.between(1, 4), c.choose(1, 3, 5, 9)][c.between(0, 1) :]
    channels, dilation = c.choose(1, 3, 20), c.choose(1, 2)
    x = c.input(c.size(1, 2), channels, *[c.size(8, 11)] * (len(window) - 1), c.size(35, 1100))
    sides = {f"{side}_padding": [c.between(0, 5) for _ in window] for side in ("pre", "post")}
    stride = [c.between(1, 2), 1][-len(window) :]
    c.kernel = "depthwise"
    layer = layers.Convolution(groups=channels, dilation=dilation, stride=stride, **sides)
    return c.epilogue(c.add(layer, x, c.operand(channels, 1, *window), c.values(channels)))


def pooling(c):
    rank = c.choose(1, 2, 2, 3)
    window, attributes, spatial = window_of(c, rank, c.choose(3, 9) if rank < 3 else 3)
    kind = c.choose(*layers.PoolingKind)
    layer = layers.Pooling(kind, window, 0.25, c.choose(True, False), **attributes)
    c.tolerance = 0 if kind == "max" else 1e-6
    return c.add(layer, _image(c, attributes["layout"], c.choose(1, 3, 8, 19, 32), spatial))


def matmul(c):
    rows, c.kernel = c.size(1, 70), "matmul"
    if c.choose(True, False):
        depth, columns = c.choose(1, 5, 64, 301), c.choose(1, 7, 16, 48, 100, 1000)
        a = c.input(*c.choose((rows,), (c.size(1, 3), rows), ()), depth)
        return c.epilogue(c.add(layers.MatMul(), a, c.values(depth, columns), c.values(columns)))
    depth, columns, batch = c.size(1, 40), c.size(1, 70), c.size(1, 3)
    a = c.input(*c.choose((batch, 2, rows), (1, rows), (rows,), ()), depth)
    if c.choose(True, False):
        b = c.input(*c.choose((batch, 2), (batch, 1), (2,), ()), depth, columns)
    else:
        b = c.choose(
            lambda: c.input(depth), lambda: c.add(layers.Transpose(), c.input(columns, depth))
        )()
    return c.epilogue(c.add(layers.MatMul(), a, b))


def attention(c, queries=None):
    batch, key_heads, depth = c.size(1, 2), c.between(1, 2), c.size(1, 40)
    heads, queries = key_heads * c.between(1, 3), queries or c.size(1, c.choose(4, 80))
    keys = c.size(1, 450)
    inputs = [c.input(batch, heads, queries, depth), c.input(batch, key_heads, keys, depth)]
    inputs.append(c.input(batch, key_heads, keys, c.size(1, 40)))
    if c.between(0, 2):
        shape = [c.choose(size, 1) for size in (batch, heads, queries, keys)]
        inputs.append(c.input(*shape, make=lambda *s: c.random.choice([0, 1, -np.inf], s)))
    for _ in range(c.choose(0, 0, 1, 2)):
        shape = [c.choose(size, 1) for size in (batch, heads, queries, keys)]
        inputs.append(c.input(*shape, make=lambda *s: c.random.random(s) < 0.7, dtype=np.bool_))
    causal = c.choose("none", "none", "upper_left", "lower_right")
    c.kernel, c.tolerance = "attention", 1e-5
    layer = layers.Attention(c.choose(None, 0.3), causal, c.choose(0, 0, 5), c.choose(True, False))
    layer.fills, layer.zero_nan_weights = c.choose((), (-1e9,), (0.5, -2)), c.choose(True, False)
    return c.add(layer, *inputs)


def long_attention(c):
    """Heads that lie side by side in each token, and enough queries to be worth parting them."""
    lengths = c.between(512, 530), *[c.size(1, 40)] * 2
    inputs = [c.add(layers.Transpose((0, 2, 1, 3)), c.input(1, n, 2, 12)) for n in lengths]
    c.kernel, c.tolerance = "attention", 1e-5
    return c.add(layers.Attention(), *inputs)


def decoding_attention(c):
    """A few queries, and a cache whose heads lie side by side in each token."""
    batch, key_heads, keys = c.size(1, 2), c.between(1, 3), c.size(1, 700)
    depth, heads = c.choose(24, 64, 150), key_heads * c.choose(1, 3, 7)
    caches = [c.input(keys, batch, key_heads, size) for size in (depth, c.choose(depth, 83))]
    inputs = [c.input(batch, heads, c.size(1, 8), depth)]
    inputs += [c.add(layers.Transpose((1, 2, 0, 3)), cache) for cache in caches]
    if c.between(0, 1):  # As T5's position bias lies.
        inputs.append(c.add(layers.Transpose((1, 2, 0)), c.input(keys, heads, 1)))
    c.kernel, c.tolerance = "attention", 1e-5
    return c.add(layers.Attention(causal=c.choose("none", "lower_right")), *inputs)


def attention_with_sinks_on_bytes(c):
    heads, keys, depth = c.choose(2, 6), c.size(1, 300), c.size(1, 40)
    q = c.input(1, heads, c.size(1, c.choose(8, 70)), depth)
    caches = [
        c.input(1, 2, keys, depth, make=lambda *s: c.random.integers(-9, 9, s), dtype=np.int8)
        for _ in range(2)
    ]
    inputs = [q, *(c.add(layers.Cast(np.float32), x) for x in caches), c.input(c.choose(heads, 1))]
    c.kernel, c.tolerance = "attention", 1e-5
    return c.add(layers.Attention(0.05, c.choose("none", "lower_right"), has_sinks=True), *inputs)


def recurrent(c):
    layer = layers.Recurrent(
        c.choose("rnn", "gru", "lstm"), c.choose("forward", "reverse", "bidirectional")
    )
    layer.linear_before_reset = c.choose(True, False)
    layer.peepholes = layer.kind == "lstm" and c.choose(True, False)
    directions, hidden, features = len(layer.reversals), c.choose(1, 5, 16, 70), c.between(1, 20)
    rows, batch = layer.gate_count * hidden, c.size(1, 4)
    inputs = [c.input(c.size(3, 9), batch, features), c.values(directions, rows, features) / 8]
    inputs += [c.values(directions, rows, hidden) / 16, c.values(directions, 2 * rows) / 4]
    for _ in range(layer.state_count):
        inputs.append(c.input(directions, batch, hidden) if c.between(0, 1) else np.float32(0))
    inputs += [c.values(directions, 3 * hidden) / 4] * layer.peepholes
    if c.choose(True, False):
        inputs.append(c.input(batch, dtype="int32", make=lambda *s: c.random.integers(0, 4, s)))
    c.kernel, c.tolerance = layer.kind, 1e-5
    return c.network.add(layer, *inputs).outputs


def _shuffled(c, shape, dtype="float32"):
    """An input of this shape whose axes lie in memory in any order."""
    order = c.random.permutation(len(shape))
    x = c.input(*(shape[axis] for axis in order), dtype=dtype)
    return c.add(layers.Transpose(tuple(np.argsort(order).tolist())), x)


def elementwise(c):
    shape = [c.size(1, c.choose(5, 40)) for _ in range(c.between(0, 3))]
    dtype = c.choose("float32", "float32", "float64", "int64", "int32", "uint8", "int16")
    y = _shuffled(c, shape, dtype)
    for _ in range(c.between(1, 3)):
        other = _shuffled(c, [c.choose(size, size, 1) for size in shape], dtype)
        operation = c.choose("add", "subtract", "multiply", "maximum", "divide", "modulo")
        y = c.add(layers.Elementwise(operation), y, other)
    return y


def reduction(c):
    shape = [c.size(1, c.choose(4, 50)) for _ in range(c.between(1, 3))]
    axes = sorted({c.between(0, len(shape) - 1) for _ in range(2)})
    x, c.tolerance = _shuffled(c, shape), 1e-5
    operation = c.choose("sum", "mean", "maximum", "minimum")
    return c.epilogue(
        c.choose(
            lambda: c.add(layers.Reduce(operation, c.choose(True, False)), x, axes),
            lambda: c.add(layers.Softmax(axes[0]), x),
            lambda: c.add(layers.Normalization(axes=tuple(axes)), x),
        )()
    )


def long_rows(c):
    """Softmax, and both extremes together. Rows have NaN, infinities and ties."""

    def make(*shape):
        x = c.values(*shape) * c.choose(1, 40)
        for special in (np.nan, np.inf, -np.inf):
            x[c.random.random(shape) < 0.1 / shape[-1]] = special
        return x

    x = c.input(c.size(1, 3), c.size(9, 20), c.size(32, c.choose(200, 2500)), make=make)
    c.kernel, c.tolerance = "softmax", 1e-6
    extremes = [c.add(layers.Reduce(name), x, [2]) for name in ("minimum", "maximum")]
    return [c.epilogue(c.add(layers.Softmax(log=c.choose(True, False)), x)), *extremes]


def tiling(c):
    shape = [c.size(2, 20) for _ in range(c.between(1, 3))]
    repeats = [*(c.between(0, 3) for _ in shape[1:]), c.between(2, 4)]
    return c.add(layers.Tile(), _shuffled(c, shape, c.choose("float32", "int64", "bool")), repeats)


def movement(c):
    shape = [c.size(3, c.choose(5, 30)) for _ in range(c.between(1, 3))]
    x, axis = (
        _shuffled(c, shape, c.choose("float32", "int64", "bool")),
        c.between(0, len(shape) - 1),
    )
    indices = c.input(c.size(1, 20), dtype="int64", make=lambda *s: c.random.integers(-3, 3, s))
    pads = [c.between(0, 2) for _ in range(2 * len(shape))]
    return c.choose(
        lambda: c.add(layers.Gather(axis), x, indices),
        lambda: c.add(layers.Concat(axis), x, x),
        lambda: c.add(layers.Pad(c.choose("constant", "reflect", "edge")), x, pads),
        lambda: c.add(layers.Slice(), x, [-1], [-99], [axis], [c.choose(-1, -2)]),
        lambda: c.add(layers.Flatten(axis), x),
    )()


def upsampling(c):
    """Interpolation into an output, which is done along the last axis first."""
    x = c.input(1, c.choose(1, 3), c.size(1, 9), c.size(1, 20))
    coordinates = c.choose("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel")
    layer, c.tolerance = layers.Resize(c.choose("linear", "cubic"), coordinates, axes=(-1, 2)), 1e-5
    return c.epilogue(c.add(layer, x, c.choose(np.float32([1.7, 4]), np.array([33, 400]))))


def long_reduction(c):
    """Few results of very many terms, which are computed in parts."""
    shape = [c.size(1, 2), c.choose(1, 4, 20), c.size(130, 150), c.between(130, 140)]
    x, c.tolerance = _shuffled(c, shape), 1e-5
    if c.choose(True, False):
        return c.epilogue(c.add(layers.Normalization(axes=c.choose((2, 3), (1, 2, 3))), x))
    return c.add(layers.Reduce(c.choose("sum", "maximum")), x, np.array([1, 2, 3]))


GENERATORS = [
    long_reduction,
    upsampling,
    convolution,
    deep_product,
    residual,
    winograd,
    general_winograd,
    wide_dilation,
    depthwise,
    picture_filter,
    pooling,
    matmul,
    attention,
    long_attention,
    decoding_attention,
    attention_with_sinks_on_bytes,
    recurrent,
    elementwise,
    reduction,
    long_rows,
    tiling,
    movement,
]


def check(generator, seed, target):
    case = Case(seed)
    case.check(generator(case), target)
