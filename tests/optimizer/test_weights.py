"""The rewrites that change a contraction: scales, padding, flattened rows and siblings."""

import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.optimizer import optimize
from tests.support.rewriting import kinds, load, optimised, remaining


def conv(g, x, filters=4, window=3, **attributes):
    depth = 4 // attributes.get("group", 1)
    return g.Conv(x, g.weights(filters, depth, window, window), g.weights(filters), **attributes)


def transposed(g, x):
    return g.ConvTranspose(x, g.weights(4, 3, 2, 2), group=2, strides=[2, 2])


def pad(g, x, *rest, **attributes):
    return g.Pad(x, [0, 0, 1, 2, 0, 0, 0, 1], *rest, **attributes)


# What remains of a function of x [batch, 4, 6, 6].
IMAGES = {
    "batch norm after": (lambda g, x: g.batch_norm(conv(g, x), 4), "Convolution"),
    "chain after": (
        lambda g, x: g.Neg(
            2 - conv(g, x, 6, group=2) / g.positive(6, 1, 1) - g.weights(1, 6, 1, 1)
        ),
        "Convolution",
    ),
    "after a transposed one": (
        lambda g, x: g.batch_norm(transposed(g, x), 6),
        "TransposedConvolution",
    ),
    "scale along the width": (lambda g, x: conv(g, x) * g.weights(4), "Convolution multiply"),
    "scale that adds an axis": (
        lambda g, x: conv(g, x) * g.weights(1, 1, 4, 1, 1),
        "Convolution multiply",
    ),
    "scale that adds channels": (
        lambda g, x: conv(g, x, 1) * g.weights(3, 1, 1),
        "Convolution multiply",
    ),
    "dividing a constant": (lambda g, x: 1 / (conv(g, x) + 50), "Convolution divide"),
    "infinite scale": (lambda g, x: conv(g, x) / 0, "Convolution divide"),
    "overflowing scale": (
        lambda g, x: g.Conv(g.Abs(x * 1e-30), g.weights(4, 4, 1, 1) * 1e30) * 1e30,
        "Convolution abs multiply multiply",
    ),
    "second reader": (lambda g, x: (y := conv(g, x), y * 2), "Convolution multiply"),
    "weights at run time": (
        lambda g, x: g.Conv(x, g.input(4, 4, 1, 1)) * 2,
        "Convolution multiply",
    ),
    "batch norm before": (lambda g, x: conv(g, g.batch_norm(x, 4), 6, group=2), "Convolution"),
    "scale before padding": (
        lambda g, x: conv(g, (x + 1) * g.weights(4, 1, 1), pads=[1] * 4),
        "Convolution add",
    ),
    "shift before same padding": (
        lambda g, x: conv(g, x + 1, auto_pad="SAME_UPPER"),
        "Convolution add",
    ),
    "large shift before": (
        lambda g, x: conv(g, g.Abs(x + 1e4) - 1e4),
        "Convolution abs add subtract",
    ),
    "before a transposed one": (
        lambda g, x: transposed(g, (x + 1) * g.weights(4, 1, 1)),
        "TransposedConvolution add",
    ),
    "scale before that adds channels": (
        lambda g, x: conv(g, g.input(1, 1, 5, 5) * g.weights(4, 1, 1)),
        "Convolution multiply",
    ),
    "batch norm alone": (lambda g, x: g.batch_norm(x, 4), "add multiply"),
    "batch norm at run time": (
        lambda g, x: g.BatchNormalization(x, g.weights(4), g.input(4), g.weights(4), g.positive(4)),
        "BatchNormalization",
    ),
    "zero padding": (lambda g, x: conv(g, pad(g, x), pads=[1] * 4, strides=[2, 2]), "Convolution"),
    "padding of some axes": (lambda g, x: conv(g, g.Pad(x, [1, 2], 0.0, [-1])), "Convolution"),
    "shift before zero padding": (lambda g, x: conv(g, pad(g, x + 1)), "Convolution add"),
    "padding with ones": (lambda g, x: conv(g, pad(g, x, 1.0)), "Convolution Pad"),
    "reflection": (lambda g, x: conv(g, pad(g, x, mode="reflect")), "Convolution Pad"),
    "cropping": (lambda g, x: conv(g, g.Pad(x, [-1, 0], None, [2])), "Convolution Pad"),
    "padded batch": (lambda g, x: conv(g, g.Pad(x, [1, 0], None, [0])), "Convolution Pad"),
    "padding before same padding": (
        lambda g, x: conv(g, pad(g, x), auto_pad="SAME_LOWER", strides=[2, 2]),
        "Convolution Pad",
    ),
    "siblings": (
        lambda g, x: (conv(g, x, 3, 1), g.Conv(x, g.weights(5, 4, 1, 1))),
        "Convolution Split",
    ),
    "siblings of other strides": (
        lambda g, x: (conv(g, x, 3, 1), conv(g, x, 3, 1, strides=[2, 2])),
        "Convolution Convolution",
    ),
    "grouped siblings": (
        lambda g, x: (conv(g, x, 4, 1, group=2), conv(g, x, 4, 1, group=2)),
        "Convolution Convolution",
    ),
}


def dense(g, x, width=4):
    return x @ g.weights(4, width) + g.weights(width)


def flattened(g, x, inner, width=4):
    shape = g.Concat(g.Shape(x, end=-1), [width], axis=0)
    return g.Reshape(inner(x.reshape(-1, 4)), shape)


# What remains of a function of x [batch, 4, 4].
ROWS = {
    "bias and scale": (lambda g, x: dense(g, x) * g.weights(1, 1, 4), "MatMul"),
    "bias for each row": (lambda g, x: dense(g, x) + g.weights(4, 1), "MatMul add"),
    "batch norm of a matrix": (
        lambda g, x: g.batch_norm(g.Gemm(g.Flatten(x), g.weights(5, 16), transB=1), 5),
        "Flatten MatMul",
    ),
    "batch norm of another axis": (
        lambda g, x: g.batch_norm(dense(g, x), 4),
        "MatMul add multiply",
    ),
    "bias that adds an axis": (
        lambda g, x: g.input(4) @ g.weights(4, 3) + g.weights(1, 3),
        "MatMul add",
    ),
    "scale and shift before": (lambda g, x: dense(g, x * g.weights(4) - g.weights(4)), "MatMul"),
    "integers": (lambda g, x: g.Div(g.input(value=[[1, 2]]) @ [[3], [4]], 2), "MatMul divide"),
    "halves": (
        lambda g, x: g.Mul(g.Cast(x, to=10) @ np.eye(4, dtype="f2"), np.float16(1e-3)),
        "Cast MatMul multiply",
    ),
    "flattened": (lambda g, x: g.Relu(flattened(g, x, lambda r: dense(g, r, 6), 6)), "MatMul relu"),
    "flattened twice over": (
        lambda g, x: flattened(g, x, lambda r: dense(g, g.Tanh(dense(g, r)))),
        "MatMul MatMul tanh",
    ),
    "flattened softmax": (lambda g, x: flattened(g, x, lambda r: g.Softmax(r, axis=1)), "Softmax"),
    "flattened, with a sum over the rows": (
        lambda g, x: flattened(g, x, lambda r: g.Softmax(dense(g, r), axis=0)),
        "MatMul Reshape Reshape Softmax",
    ),
    "flattened, with columns regrouped": (
        lambda g, x: dense(g, x.reshape(-1, 4)).reshape(-1, 8),
        "MatMul Reshape Reshape",
    ),
    "siblings": (
        lambda g, x: (dense(g, x), dense(g, x, 3) * 2, x @ g.weights(4, 1)),
        "MatMul Split",
    ),
    "siblings with epilogues": (
        lambda g, x: g.Relu(dense(g, x)) * dense(g, x),
        "MatMul MatMul multiply relu",
    ),
    "siblings, one with an epilogue": (
        lambda g, x: (dense(g, x), g.Relu(dense(g, x)), dense(g, x)),
        "MatMul MatMul Split relu",
    ),
}


@pytest.mark.parametrize(("build", "expected"), IMAGES.values(), ids=IMAGES)
def test_convolutions(build, expected):
    assert remaining(lambda g: build(g, g.input(("batch", 2), 4, 6, 6)), 18) == expected


@pytest.mark.parametrize(("build", "expected"), ROWS.values(), ids=ROWS)
def test_dense_layers(build, expected):
    assert remaining(lambda g: build(g, g.input(("batch", 2), 4, 4))) == expected


def test_channels_last():
    random, network = np.random.default_rng(0), lamella.Network()
    x = network.add_input("x", (1, 5, 5, 4))
    weights, *vectors = (random.random(s, np.float32) + 0.5 for s in [(4, 4, 3, 3), *[4] * 5])
    y = network.add(layers.Pad(), x, [0, 1, 1, 0] * 2)
    y = network.add(layers.Convolution(layout="NHWC"), y, weights)
    y = network.add(layers.BatchNormalization(layout="NHWC"), y, *vectors[:4])
    y = network.add(layers.Elementwise("multiply"), y, vectors[4])
    network.add_output("y", network.add(layers.Activation("linear", 0.5, 2), y))
    feed = {"x": random.random((1, 5, 5, 4), np.float32)}
    assert kinds(optimised(network, feed)) == "Convolution"


@pytest.mark.parametrize(
    ("table", "name"),
    [
        (IMAGES, "batch norm after"),
        (IMAGES, "batch norm before"),
        (IMAGES, "zero padding"),
        (IMAGES, "siblings"),
        (ROWS, "batch norm of a matrix"),
        (ROWS, "siblings"),
    ],
)
def test_new_weights_are_made_before_shapes_are_known(table, name):
    build, expected = table[name]
    network, _ = load(lambda g: build(g, g.input(2, 4, *((6, 6) if table is IMAGES else (4,)))))
    unfused = network.copy()
    optimize(network)
    optimize(unfused, fusion=False)
    assert kinds(network) == expected != kinds(unfused)
