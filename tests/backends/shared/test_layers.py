"""The layers that every back end must run itself, against onnxruntime."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import lamella
from tests.support.onnx_graph import Graph

BATCH, HEIGHT, LENGTH = ("batch", 2), ("height", 9), ("length", 7)
OTHER_SIZES = {"batch": 1, "height": 12, "length": 19}


def image(g, channels=6):
    return g.input(BATCH, channels, HEIGHT, 11)


def residual_block(g):
    x = image(g, 8)
    y = g.Conv(x, g.weights(8, 8, 3, 3), pads=[1] * 4)
    return g.Relu(g.batch_norm(y, 8) + x)


def attention(g):
    query, key, value = (g.input(BATCH, 2, LENGTH, 16) for _ in range(3))
    return g.Softmax(query @ key.transpose(0, 1, 3, 2) * 0.25) @ value


def gelu(g, x):
    return x * 0.5 * (g.Erf(x / 2**0.5) + 1)


def split(g):
    first, second = g.Split(image(g), [2, 4], axis=1, outputs=2)
    return g.Concat(g.Neg(second), first, axis=1)


def indices(g, *shape, below):
    return g.input(value=g.random.integers(-below, below, shape))


def masked(g):
    x, y = g.input(LENGTH, 5), g.input(5)
    return g.Where(g.And(g.Greater(x, y), g.Less(x, 1.0)), x, y * 2)


CASES = {
    "convolution": lambda g: g.Conv(
        image(g, 3), g.weights(10, 3, 3, 3), g.weights(10), strides=[2, 1], pads=[1, 0, 2, 1]
    ),
    "convolution with an epilogue": residual_block,
    "pointwise convolution": lambda g: g.Conv(image(g, 37), g.weights(70, 37, 1, 1)),
    "grouped and dilated convolution": lambda g: g.Conv(
        image(g), g.weights(4, 3, 2, 3), group=2, dilations=[2, 3]
    ),
    "depthwise convolution": lambda g: g.Clip(
        g.Conv(image(g), g.weights(6, 1, 3, 3), group=6, strides=[2, 2], pads=[1] * 4), 0.0, 6.0
    ),
    "convolution in one dimension": lambda g: g.Conv(g.input(1, 4, LENGTH), g.weights(5, 4, 3)),
    "transposed convolution": lambda g: g.ConvTranspose(
        image(g), g.weights(6, 4, 3, 3), strides=[2, 2], pads=[1] * 4
    ),
    "matmul with an epilogue": lambda g: gelu(
        g, g.input(BATCH, LENGTH, 45) @ g.weights(45, 33) + g.weights(33)
    ),
    "matmul of two inputs": lambda g: g.input(BATCH, 3, 5, LENGTH) @ g.input(3, LENGTH, 4),
    "gemm": lambda g: g.Gemm(g.input(BATCH, 20), g.weights(9, 20), g.weights(9), transB=1),
    "attention": attention,
    "max pooling": lambda g: g.MaxPool(image(g), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "global pooling": lambda g: g.Flatten(g.GlobalAveragePool(image(g))),
    "softmax": lambda g: g.Softmax(g.input(BATCH, 3, 301) * 4),
    "log softmax of a middle axis": lambda g: g.LogSoftmax(image(g), axis=1),
    "layer norm": lambda g: g.LayerNormalization(
        g.input(BATCH, LENGTH, 40), g.weights(40), g.weights(40)
    ),
    "instance norm": lambda g: g.InstanceNormalization(image(g), g.weights(6), g.weights(6)),
    "batch norm": lambda g: g.batch_norm(image(g), 6),
    "broadcasting": lambda g: g.Max(g.input(BATCH, 1, 5) * g.input(LENGTH, 1), g.weights(5)) - 1,
    "activations": lambda g: g.Tanh(g.Sigmoid(x := image(g)) + g.LeakyRelu(x) * g.HardSwish(x)),
    "comparisons": masked,
    "integers": lambda g: g.Cast(g.Div(indices(g, 4, 5, below=99), 7), to=6),
    "reductions": lambda g: g.ReduceMax(g.ReduceMean(image(g), axes=[2]), axes=[1], keepdims=0),
    "transpose and reshape": lambda g: image(g).transpose(0, 3, 1, 2).reshape(0, 22, -1),
    "split and concat": split,
    "slice and pad": lambda g: g.Pad(
        g.Slice(image(g), [1, -1], [8, 0], [2, 3], [2, -3]), [0, 1, 2, 0, 0, 0, 1, 1], 0.5
    ),
    "expand": lambda g: g.Expand(g.input(BATCH, 1, 3), [1, 4, 1]),
    "nearest resize": lambda g: g.Resize(image(g), None, [1.0, 1.0, 2.0, 3.0]),
    "linear resize": lambda g: g.Resize(image(g), None, [1.0, 1.0, 2.0, 2.0], mode="linear"),
    "gather": lambda g: g.Gather(g.weights(30, 8), indices(g, 2, 5, below=30)),
    "gather elements": lambda g: g.GatherElements(g.input(3, 6), indices(g, 3, 4, below=6), axis=1),
}


def build(case):
    """A model, a feed at each of two sizes if any is open, and the oracle."""
    g = Graph()
    model = g.model(CASES[case](g))
    other = dict(g.feed)
    for value in g.inputs:
        sizes = value.type.tensor_type.shape.dim
        if any(size.dim_param for size in sizes):
            shape = [OTHER_SIZES.get(size.dim_param, size.dim_value) for size in sizes]
            other[value.name] = g.random.standard_normal(shape, np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    return model, [g.feed, other], lambda feed: session.run(None, feed)


@pytest.mark.parametrize("case", CASES)
def test_a_layer_runs_on_the_back_end(backend, case):
    backend.check(*build(case))


def test_without_fusion(backend):
    backend.check(*build("convolution with an epilogue"), fusion=False)


def test_steps_and_their_times_name_the_layers_of_the_model(backend):
    model, feeds, oracle = build("pointwise convolution")
    engine = backend.check(model, feeds, oracle)
    assert {name for step in engine.steps for name in step.layers} == {"Conv0"}
    times = engine.profile(feeds[-1])
    assert tuple(time.step for time in times) == engine.steps
    assert sum(time.seconds for time in times) > 0


def test_an_engine_survives_pickling_and_threads(backend):
    model, feeds, oracle = build("pointwise convolution")
    engine = pickle.loads(pickle.dumps(backend.compile(model)))
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(engine.run, feeds * 3))
    for feed, result in zip(feeds * 3, results, strict=True):
        backend.assert_close(*result.values(), *oracle(feed))


@pytest.mark.parametrize("index", [30, -31, 2**40])
def test_a_gather_out_of_range_is_an_error_that_leaves_the_engine_working(backend, index):
    model, (feed, _), oracle = build("gather")
    engine = backend.compile(model)
    with pytest.raises(lamella.InputError, match="Gather0"):
        engine.run({"x0": np.full((2, 5), index)})
    backend.assert_close(*engine.run(feed).values(), *oracle(feed))
