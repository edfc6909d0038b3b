"""Every primitive operation of formulas against its NumPy meaning, at awkward values."""

import numpy as np
import pytest

import lamella
from lamella import formula as f
from lamella.backends.halide.operations import lacks
from lamella.formula.evaluate import evaluate
from lamella.formula.expression import Tensor, apply
from lamella.formula.operations import OPERATIONS
from lamella.graph import TensorDescription

pytestmark = pytest.mark.slow


class Table(lamella.Layer):
    """Row `n` is operation `n` of the two inputs. All rows are one kernel, to compile only once."""

    def __init__(self, names):
        self.names = names

    def describe(self, inputs):
        return [TensorDescription((len(self.names), *inputs[0].shape), inputs[0].dtype)]

    def formula(self, inputs, described):
        def element(indices):
            operands = [x[indices[1:]] for x in inputs]
            value = operands[0]
            for row, name in enumerate(self.names):
                result = f.cast(apply(name, *operands[: OPERATIONS[name].arity]), value.dtype)
                value = f.where(f.equal(indices[0], row), result, value)
            return value

        return [Tensor((len(self.names), *inputs[0].shape), inputs[0].dtype, element)]


def awkward(dtype):
    if dtype.kind == "f":
        sizes = [0, 1e-4, 0.2, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7.3, 30, 88, 200, 6e4, np.inf]
        return np.array([np.nan, *sizes, *(-size for size in sizes[1:])], dtype)
    limits, small = np.iinfo(dtype), np.array([0, 1, 2, 3, 7, 8, 63, 64, -1, -2, -7]).astype(dtype)
    return np.array([limits.min, limits.max, *small], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "int8", "uint16"])
def test_operations(dtype):
    dtype = np.dtype(dtype)
    names = [
        name
        for name, operation in OPERATIONS.items()
        if dtype.kind.replace("u", "i") in operation.kinds
        and operation.arity < 3
        and not lacks(name, dtype, on_device=False)
    ]
    a, b = (x.ravel() for x in np.meshgrid(awkward(dtype), awkward(dtype)))
    if dtype.kind == "i":  # The quotient of this pair does not exist.
        b = np.where((a == np.iinfo(dtype).min) & (b == -1), dtype.type(1), b)
    network, layer = lamella.Network(), Table(names)
    inputs = [network.add_input(name, a.shape, dtype) for name in "ab"]
    network.add_output("y", network.add(layer, *inputs))
    actual = lamella.compile(network, backends=["halide"]).run({"a": a, "b": b})["y"]
    expected = evaluate(*layer.formula([Tensor.stored(x, x.shape, dtype) for x in (a, b)], None))
    for name, row, wanted in zip(names, actual, expected, strict=True):
        if dtype.kind == "f":
            slack = {2: 2e-3, 4: 3e-6, 8: 1e-13}[dtype.itemsize]
            floor = 5e-7 if name.startswith("erf") else np.finfo(dtype).tiny * 10
            np.testing.assert_allclose(row, wanted, rtol=slack, atol=floor, err_msg=name)
        else:
            overflows = (b.astype(np.int64) > 127) & (abs(a) > 1) & (name == "power")
            np.testing.assert_array_equal(row[~overflows], wanted[~overflows], err_msg=name)


def test_a_long_sum_loses_no_terms():
    network = lamella.Network()
    x = network.add_input("x", ("length",))
    network.add_output("y", network.add(lamella.layers.Reduce("sum"), x))
    engine = lamella.compile(network, backends=["halide"])
    values = np.full(1 << 21, 0.1, np.float32)
    assert engine.run({"x": values})["y"] == pytest.approx(values.sum(dtype=np.float64), rel=1e-6)
    values[5] = np.inf
    assert engine.run({"x": values})["y"] == np.inf


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_deep_chain_that_reuses_its_values_compiles(dtype):
    network = lamella.Network()
    y = x = network.add_input("x", (16,), dtype)
    for _ in range(20):
        y = network.add(lamella.layers.Elementwise("multiply"), y, y)
        y = network.add(lamella.layers.Elementwise("minimum"), y, x)
    network.add_output("y", y)
    values = np.arange(-3, 13).astype(dtype)
    result = lamella.compile(network, backends=["halide"]).run({"x": values})["y"]
    np.testing.assert_array_equal(result, values)


def test_a_double_is_rounded_to_a_half_only_once():
    network = lamella.Network()
    x = network.add_input("x", ("length",), "float64")
    network.add_output("y", network.add(lamella.layers.Cast(np.float16), x))
    tie = 1 + 2.0**-11
    values = np.array([tie, tie + 2.0**-40, tie - 2.0**-40, -tie - 2.0**-40, 0, np.inf, np.nan])
    result = lamella.compile(network, backends=["halide"]).run({"x": values})["y"]
    np.testing.assert_array_equal(result, values.astype(np.float16), strict=True)
