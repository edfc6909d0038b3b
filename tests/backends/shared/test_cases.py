"""Faults that users of other engines have met, each on every back end with fusion on and off."""

import functools
import platform

import numpy as np
import pytest
from onnx import TensorProto, helper

import lamella
from tests.support.onnx_graph import Graph

INT64_MIN = -(2**63)


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def build(request, exact_backend):
    return functools.partial(exact_backend.compile, fallback=True, fusion=request.param)


@pytest.fixture
def run(build):
    def run(g, *outputs):
        results = list(build(g.model(*outputs)).run(g.feed).values())
        return results[0] if len(outputs) == 1 else results

    return run


def floats(values, *shape):
    array = np.array(values, np.float32)
    return array.reshape(shape) if shape else array


def ones(*shape):
    return np.ones(shape, np.float32)


def assert_close(actual, expected):
    expected = np.asarray(expected, np.float32)
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5, strict=True)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def unfused_reference(g, *outputs):
    engine = lamella.compile(g.model(*outputs), backends=["reference"], fusion=False)
    return list(engine.run(g.feed).values())


def test_max_pool_drops_a_window_that_starts_in_the_end_padding(run):
    g = Graph(22)
    x = g.input(1, 3, 5, 5)
    y = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    padded = np.pad(g.feed[x.name], [(0, 0), (0, 0), (1, 0), (1, 0)], constant_values=-np.inf)
    assert_equal(run(g, y), padded.reshape(1, 3, 3, 2, 3, 2).max(axis=(3, 5)))


def test_average_pool_counts_asymmetric_padding(run):
    g = Graph()
    x = g.input(value=ones(1, 1, 2, 2))
    y = g.AveragePool(x, kernel_shape=[2, 2], pads=[0, 0, 1, 1], count_include_pad=1)
    assert_close(run(g, y), [[[[1, 0.5], [0.5, 0.25]]]])


def test_average_pool_does_not_count_what_rounding_up_adds(run):
    g = Graph(19)
    x = g.input(value=floats(range(1, 10), 1, 1, 9))
    y = g.AveragePool(
        x, kernel_shape=[7], strides=[3], pads=[0, 3], ceil_mode=1, count_include_pad=1
    )
    assert_close(run(g, y), [[[4, 39 / 7, 4]]])


def test_same_padding_takes_dilation_into_account(run):
    g = Graph()
    x, w = g.input(1, 2, 8, 8), g.weights(3, 2, 3, 3)
    (expected,) = unfused_reference(g, g.Conv(x, w, dilations=[2, 2], pads=[2] * 4))
    assert expected.shape == (1, 3, 8, 8)
    assert_close(run(g, g.Conv(x, w, dilations=[2, 2], auto_pad="SAME_UPPER")), expected)


def test_scatter_elements_adds_repeated_indices(run):
    g = Graph()
    data = g.input(value=np.zeros((1, 3, 5), np.float32))
    indices = g.input(value=[[[0, 1, 2], [0, 1, 1]]])
    updates = g.input(value=floats(range(1, 7), 1, 2, 3))
    y = g.ScatterElements(data, indices, updates, axis=1, reduction="add")
    assert_close(run(g, y), [[[5, 0, 0, 0, 0], [0, 7, 6, 0, 0], [0, 0, 3, 0, 0]]])


def test_scatter_nd_loses_no_update_on_many_threads(build):
    g = Graph()
    data = g.input(value=np.zeros((4, 8), np.float32))
    indices = g.input(value=np.arange(4096).reshape(-1, 1) % 4)
    y = g.ScatterND(data, indices, g.input(value=ones(4096, 8)), reduction="add")
    engine = build(g.model(y), threads=8)
    for _ in range(20):
        assert_equal(engine.run(g.feed)[y.name], 1024 * ones(4, 8))


def test_linear_resize_with_pytorch_half_pixel(run):
    g = Graph()
    x = g.input(value=floats(range(4), 1, 1, 4))
    mode = {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"}
    y = g.Resize(x, None, [1.0, 1.0, 2.0], **mode)
    assert_close(run(g, y), [[[0, 0.25, 0.75, 1.25, 1.75, 2.25, 2.75, 3]]])


def test_slice_backwards_to_the_least_integer(run):
    g = Graph()
    y = g.Slice(g.input(value=floats([1, 2, 3, 4])), [-1], [INT64_MIN], [0], [-1])
    assert_close(run(g, y), [4, 3, 2, 1])


def test_slice_backwards_clamps_its_starts(run):
    g, x = Graph(), floats(range(50), 5, 10)
    result = run(g, g.Slice(g.input(value=x), [5, 10], [0, 1], [0, 1], [-1, -3]))
    assert_close(result[0], [49, 46, 43])
    assert_equal(result, x[4:0:-1, 9:1:-3])


@pytest.mark.parametrize("size", [5, ("length", 5)], ids=["fixed", "open"])
def test_ranks_are_never_padded(run, size):
    g = Graph()
    x = g.input(size)
    vector, scalar = run(g, g.Identity(x), g.Gather(g.Shape(x), 0))
    assert_equal(vector, g.feed[x.name])
    assert_equal(scalar, np.array(5))


def test_maximum_of_nothing(run):
    g = Graph(20)
    assert_equal(run(g, g.ReduceMax(g.input(0, 4))), floats([[-np.inf]]))


ON_EMPTY_BATCH = {
    "convolution": (lambda g, x: g.Conv(x, g.weights(5, 4, 3, 3)), (0, 5, 4, 4)),
    "depthwise": (lambda g, x: g.Conv(x, g.weights(4, 1, 3, 3), group=4), (0, 4, 4, 4)),
    "transposed": (lambda g, x: g.ConvTranspose(x, g.weights(4, 2, 2, 2)), (0, 2, 7, 7)),
    "pooling": (lambda g, x: g.MaxPool(x, kernel_shape=[2, 2]), (0, 4, 5, 5)),
    "global pooling": (lambda g, x: g.GlobalAveragePool(x), (0, 4, 1, 1)),
    "batch norm": (lambda g, x: g.Relu(g.batch_norm(x, 4)), (0, 4, 6, 6)),
    "layer norm": (lambda g, x: g.LayerNormalization(x, g.weights(6)), (0, 4, 6, 6)),
    "dense": (lambda g, x: g.Flatten(x) @ g.weights(144, 3), (0, 3)),
    "attention": (lambda g, x: g.Softmax(x @ x.transpose(0, 1, 3, 2)) @ x, (0, 4, 6, 6)),
    "resize": (lambda g, x: g.Resize(x, None, [1.0, 1.0, 2.0, 2.0]), (0, 4, 12, 12)),
    "gather": (lambda g, x: g.Gather(x, [1, 0], axis=2), (0, 4, 2, 6)),
    "concat": (lambda g, x: g.Concat(x, x, axis=1), (0, 8, 6, 6)),
    "pad": (lambda g, x: g.Pad(x, [0, 0, 1, 1] * 2), (0, 4, 8, 8)),
}


@pytest.mark.parametrize("batch", [0, ("batch", 0)], ids=["fixed", "open"])
def test_empty_tensors_pass_through_layers(run, batch):
    g = Graph(20)
    x = g.input(batch, 4, 6, 6)
    results = run(g, *(layer(g, x) for layer, _ in ON_EMPTY_BATCH.values()))
    assert [y.shape for y in results] == [shape for _, shape in ON_EMPTY_BATCH.values()]


def test_a_product_over_no_depth_is_zero(run):
    g = Graph()
    assert_equal(run(g, g.input(2, 0) @ g.input(0, 3)), np.zeros((2, 3), np.float32))


def test_grouped_transposed_convolution(run):
    g = Graph()
    x, w = g.input(1, 3, 4, 4), g.random.standard_normal((3, 1, 4, 4), np.float32)
    full = np.zeros((1, 3, 10, 10), np.float32)
    for i, j in np.ndindex(4, 4):
        full[..., 2 * i : 2 * i + 4, 2 * j : 2 * j + 4] += (
            g.feed[x.name][..., i, j, None, None] * w[:, 0]
        )
    y = g.ConvTranspose(x, w, group=3, strides=[2, 2], pads=[1] * 4)
    assert_close(run(g, y), full[..., 1:-1, 1:-1])


def test_dilated_depthwise_convolution(run):
    g = Graph()
    x = g.input(value=ones(1, 4, 5, 5))
    y = run(g, g.Conv(x, ones(4, 1, 3, 3) / 9, ones(4), group=4, dilations=[2, 2], pads=[2] * 4))
    assert_close(y[0, :, 2, 2], [2] * 4)
    assert_close(y[0, :, ::4, ::4], np.full((4, 2, 2), 13 / 9))


def batch_norm(g, x, scale, bias=0.0):
    return g.BatchNormalization(x, [scale], [bias], [0.0], [1.0], epsilon=0.0)


def test_a_second_reader_sees_the_convolution_unscaled(run):
    g = Graph()
    c = g.Conv(g.input(value=floats([-2, 3], 1, 1, 1, 2)), ones(1, 1, 1, 1))
    assert_close(run(g, batch_norm(g, c, 10.0) + g.Relu(c)), [[[[-20, 33]]]])


def test_batch_norm_is_not_folded_across_an_activation(run):
    g = Graph()
    c = g.Conv(g.input(value=floats([-2, 3], 1, 1, 1, 2)), ones(1, 1, 1, 1))
    assert_close(run(g, batch_norm(g, g.Relu(c), -1.0, 0.5)), [[[[0.5, -2.5]]]])


@pytest.mark.parametrize("inputs", [1, 2])
def test_folding_does_not_change_a_shared_weight(run, inputs):
    g = Graph()
    xs, w = [g.input(value=ones(1, 1, 1, 1)) for _ in range(inputs)], g.constant(ones(1, 1, 1, 1))
    results = run(g, batch_norm(g, g.Conv(xs[0], w), 2.0), batch_norm(g, g.Conv(xs[-1], w), 3.0))
    assert_close(np.ravel(results), [2, 3])


def test_relu_survives_before_signed_quantisation(run):
    g = Graph()
    quantised = g.QuantizeLinear(g.Relu(g.input(value=[-1.0, 0.0, 1.0])), 0.5, np.int8(0))
    assert_close(run(g, g.DequantizeLinear(quantised, 0.5, np.int8(0))), [0, 0, 1])


@pytest.mark.parametrize("capped", [False, True], ids=["native", "avx2"])
def test_integer_products_do_not_saturate(run, monkeypatch, capped):
    if capped:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            pytest.skip("AVX2 needs an x86 processor")
        monkeypatch.setenv("LAMELLA_CPU", "avx2")
    g = Graph()
    x = g.input(value=np.full((1, 64), 255, np.uint8))
    y = g.MatMulInteger(x, np.full((64, 16), 127, np.int8))
    assert_equal(run(g, y), np.full((1, 16), 2_072_640, np.int32))


def test_an_engine_keeps_nothing_from_earlier_sizes(build):
    g = Graph()
    xs = [g.input(("batch", 1), 3, ("height", 6), 6) for _ in range(2)]
    branches = (g.batch_norm(g.Conv(x, g.weights(4, 3, 3, 3), pads=[1] * 4), 4) for x in xs)
    y = g.Concat(*branches, axis=1)
    engine = build(g.model(y))
    for batch, height in [(1, 6), (2, 6), (1, 6), (1, 9)]:
        g.feed = {x.name: g.random.standard_normal((batch, 3, height, 6), np.float32) for x in xs}
        result = engine.run(g.feed)[y.name]
        assert_equal(result, build(g.model(y)).run(g.feed)[y.name])
        assert_close(result, unfused_reference(g, y)[0])


def unaligned(x):
    array = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    array[...] = x
    return array


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, 1, 3, 2),
    "Fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, :, ::-1],
    "strided": lambda x: np.repeat(x, 2, axis=3)[..., ::2],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    "read-only": read_only,
    "unaligned": unaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


def test_inputs_may_have_any_memory_layout(build):
    g = Graph()
    x = g.input(2, 3, 5, 5)
    engine = build(g.model(g.Conv(x, g.weights(4, 3, 3, 3)), x * 2, x @ g.weights(5, 2)))
    for name, arrange in LAYOUTS.items():
        array = arrange(g.feed[x.name])
        plain = engine.run({x.name: np.array(array, np.float32, order="C")})
        for output, result in engine.run({x.name: array}).items():
            np.testing.assert_array_equal(result, plain[output], err_msg=name)


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("reader", ["output", "layer"])
def test_a_tensor_inside_a_fusable_chain_keeps_its_value(run, place, reader):
    g, x = Graph(), floats([-2, 3], 1, 1, 1, 2)
    chain = [g.Conv(g.input(value=x), 2 * ones(1, 1, 1, 1))]
    chain.append(batch_norm(g, chain[-1], 3.0, 1.0))
    chain.append(chain[-1] + 4)
    chain.append(g.Relu(chain[-1]))
    expected = [2 * x, 6 * x + 1, 6 * x + 5, np.maximum(6 * x + 5, 0)]
    inner = chain[place] if reader == "output" else g.Neg(chain[place])
    last, seen = run(g, chain[-1] * 2, inner)
    assert_close(last, 2 * expected[-1])
    assert_close(seen, expected[place] if reader == "output" else -expected[place])


def test_a_result_is_unchanged_by_the_next_run(build):
    g = Graph()
    x = g.input(1, 2, 4, 4)
    engine = build(g.model(g.Relu(g.Conv(x, g.weights(3, 2, 1, 1))), g.Identity(x)))
    first = engine.run(g.feed)
    kept = {name: result.copy() for name, result in first.items()}
    g.feed[x.name] += 1
    second = engine.run(g.feed)
    for name, result in first.items():
        assert_equal(result, kept[name])
        assert not np.array_equal(result, second[name])


@pytest.mark.parametrize(("opset", "axes"), [(11, (1, 2, 3)), (13, 3)])
def test_the_default_softmax_axis_follows_the_opset(run, opset, axes):
    g = Graph(opset)
    x = g.input(2, 3, 4, 5)
    powers = np.exp(g.feed[x.name])
    assert_close(run(g, g.Softmax(x)), powers / powers.sum(axes, keepdims=True))


@pytest.mark.parametrize("folded", [True, False], ids=["folded", "at run time"])
def test_large_integers_stay_exact(run, folded):
    g, values = Graph(), np.array([2**53, 2**40])
    x = g.constant(values) if folded else g.input(value=values)
    assert_equal(run(g, g.Add(x, 1)), np.array([2**53 + 1, 2**40 + 1]))


@pytest.mark.parametrize(
    ("inner", "output"),
    [(None, None), (None, [7, 7]), ([9], [2, 3]), ([1, 1, 1], ["n"])],
    ids=["undeclared", "stale output", "stale inner", "both stale"],
)
def test_declared_shapes_past_the_inputs_are_hints(build, inner, output):
    g = Graph()
    x = g.input(2, 3)
    hidden = g.Relu(x)
    y = hidden + 1
    model = g.proto(y)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(y.name, TensorProto.FLOAT, output))
    if inner is not None:
        stale = helper.make_tensor_value_info(hidden.name, TensorProto.FLOAT, inner)
        model.graph.value_info.append(stale)
    result = build(model.SerializeToString()).run(g.feed)[y.name]
    assert_close(result, np.maximum(g.feed[x.name], 0) + 1)
