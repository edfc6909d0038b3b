"""The vector functions' stated accuracy, against float64, and the conversions of halves."""

import math

import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.backends.cpu.backend import Cpu
from lamella.formula.expression import apply
from tests.support import native

each_target = pytest.mark.parametrize("target", native.runnable_targets(), ids=lambda t: t.name)


def run(layer, x, target):
    network = lamella.Network()
    network.add_output("y", network.add(layer, network.add_input("x", x.shape, x.dtype)))
    return lamella.compile(network, backends=[Cpu(target)]).run({"x": x})["y"]


def function(name):
    return layers.Formula(lambda x: apply(name, x))


def samples(low, high):
    sizes = np.geomspace(1e-30, max(high, -low), 40_000)
    x = np.concatenate([np.linspace(low, high, 80_000), sizes, -sizes])
    return x[(x >= low) & (x <= high)].astype(np.float32)


@each_target
@pytest.mark.parametrize(
    ("name", "exact", "low", "high", "places"),
    [
        ("exp", np.exp, -86, 88.7, 2),
        ("expm1", np.expm1, -30, 88, 4),
        ("log", np.log, 1e-37, 3e38, 3),
        ("log1p", np.log1p, -0.999, 1e6, 4),
        ("tanh", np.tanh, -12, 12, 6),
        ("erf", np.vectorize(math.erf), -6, 6, 7),
    ],
)
def test_error_in_units_of_the_last_place(name, exact, low, high, places, target):
    x = samples(low, high)
    wanted = exact(x.astype(np.float64))
    errors = np.abs(run(function(name), x, target) - wanted) / np.spacing(np.float32(abs(wanted)))
    assert errors.max() <= places


@each_target
def test_erfc(target):
    x = samples(-6, 6)
    wanted = np.vectorize(math.erfc)(x.astype(np.float64))
    errors = np.abs(run(function("erfc"), x, target) - wanted)
    assert errors.max() <= 2e-6
    assert (errors / wanted)[wanted > 1e-5].max() <= 1e-3


@each_target
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh"])
def test_special_values_are_numpys(name, target):
    x = np.array([np.nan, np.inf, -np.inf, 0, -1, -2, 1e38, -1e38], np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(function(name), x, target), getattr(np, name)(x), 1e-6)


@each_target
def test_every_half_and_every_midpoint_converts_as_in_numpy(target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        floats = halves.astype(np.float32)
        np.testing.assert_array_equal(run(layers.Cast("float32"), halves, target), floats)
        middles = (floats[1:] + floats[:-1]) / 2
        x = np.concatenate([floats, middles, middles * 1.000001, np.float32([65519, 65520, 1e9])])
        np.testing.assert_array_equal(run(layers.Cast("float16"), x, target), x.astype(np.float16))
