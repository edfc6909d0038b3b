"""bfloat16, small floats and small integers on the cpu back end alone, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import lamella
from lamella import layers

FLOATS = ["bfloat16", "float4_e2m1fn", "float8_e4m3fn", "float8_e4m3fnuz"]
FLOATS += ["float8_e5m2", "float8_e5m2fnuz"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
BF16 = np.dtype(ml_dtypes.bfloat16)


def run(layer, *arrays, backend="cpu"):
    network, feed = lamella.Network(), {f"x{n}": x for n, x in enumerate(arrays)}
    inputs = [network.add_input(name, x.shape, x.dtype) for name, x in feed.items()]
    network.add_output("y", network.add(layer, *inputs).outputs[0])
    return lamella.compile(network, backends=[backend]).run(feed)["y"]


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def every_value(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype).bits
    return np.arange(2**bits).astype(f"u{dtype.itemsize}").view(dtype)


def around_ties():
    """Floats of every exponent, at and beside each tie of the narrow formats."""
    upper = np.arange(1 << 17, dtype=np.uint32) << 15
    return np.concatenate([upper - 1, upper, upper + 1]).view(np.float32)


@pytest.mark.parametrize("name", [*FLOATS, "float8_e8m0fnu", *INTEGERS])
def test_every_value_widens_exactly(name):
    x = every_value(name)
    assert_same(run(layers.Cast("float32"), x), x.astype(np.float32))


@pytest.mark.parametrize("name", FLOATS + INTEGERS)
def test_narrowing_rounds_and_overflows_as_ml_dtypes_does(name):
    x, dtype = around_ties(), every_value(name).dtype
    x = x[np.abs(x) < 1000] if name in INTEGERS else x
    with np.errstate(all="ignore"):
        expected = x.astype(dtype)
    assert_same(run(layers.Cast(dtype, saturate=False), x), expected)


@pytest.mark.parametrize(
    ("rounding", "saturate"), [("up", True), ("down", True), ("nearest", False)]
)
def test_casts_to_powers_of_two(rounding, saturate):
    layer, x = layers.Cast(ml_dtypes.float8_e8m0fnu, saturate, rounding), around_ties()
    assert_same(run(layer, x), run(layer.clone(), x, backend="reference"))


def test_a_copy_keeps_every_bit():
    x = every_value("bfloat16").reshape(256, 256)
    np.testing.assert_array_equal(run(layers.Transpose(), x).view(np.uint16), x.view(np.uint16).T)


def test_each_elementwise_operation_rounds():
    a, b = np.random.default_rng(0).normal(size=(2, 100)).astype(BF16)
    assert_same(run(layers.Formula(lambda a, b: a * b + a), a, b), a * b + a)


def test_other_layers_round_only_their_results():
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 20, 20)).astype(BF16)
    assert_same(
        run(layers.MatMul(), a, b), (a.astype(int) @ b.astype(int)).astype("f").astype(BF16)
    )


def test_a_scatter_averages_them_as_floats():
    data, updates = np.array([[0.5, 3], [1, 0]], BF16)
    y = run(layers.Scatter(reduction="mean"), data, np.array([0, 0]), updates)
    assert_same(y, np.array([0.5, 3], BF16))


@pytest.mark.parametrize("name", ["int4", "float8_e4m3fn"])
def test_quantised_products(name):
    a, b = np.random.default_rng(0).integers(-7, 8, (2, 9, 9))
    y = run(layers.QuantizedMatMul(), *(x.astype(every_value(name).dtype) for x in (a, b)))
    np.testing.assert_array_equal(y, a @ b)
