"""Activations and normalisations that are spelled out."""

import math

import numpy as np
import pytest

from tests.support.rewriting import remaining

ROOT, TANH_SCALE = math.sqrt(2), math.sqrt(2 / math.pi)


def mean(g, x, axes=(-1,), **attributes):
    return g.ReduceMean(x, axes=axes, **attributes)


def centred(g, x, axes=(-1,)):
    return x - mean(g, x, axes)


def rms(g, x, axes=(-1,)):
    return x / g.Sqrt(mean(g, x**2, axes) + 1e-5)


def group_norm(g, x, *shape):
    normal = g.InstanceNormalization(x.reshape(*shape), g.positive(2), g.weights(2))
    return g.Reshape(normal, g.Shape(x))


# Functions of x [batch, 4, 4].
RECOGNISED = {
    "GELU, half last": (lambda g, x: x * (g.Erf(x / ROOT) + 1) * 0.5, "gelu"),
    "GELU, half first": (lambda g, x: (0.5 * x) * (1 + g.Erf(x * (1 / ROOT))), "gelu"),
    "GELU, half inside": (lambda g, x: x * (0.5 * g.Erf(x / ROOT) + 0.5), "gelu"),
    "GELU, multiplied out": (lambda g, x: (half := x / 2) + half * g.Erf(x / ROOT), "gelu"),
    "GELU with another factor": (lambda g, x: x * (g.Erf(x / ROOT) + 1) * 0.51, "gelu multiply"),
    "GELU of a sum": (
        lambda g, x: (y := x * 2 + 1) * (g.Erf(y / ROOT) + 1) * 0.5,
        "add gelu multiply",
    ),
    "GELU between dense layers": (
        lambda g, x: ((y := x @ g.weights(4, 4)) * (g.Erf(y / ROOT) + 1) * 0.5) @ g.weights(4, 4),
        "MatMul MatMul gelu",
    ),
    "tanh GELU with a power": (
        lambda g, x: 0.5 * x * (1 + g.Tanh(TANH_SCALE * (x + 0.044715 * x**3))),
        "gelu_tanh",
    ),
    "tanh GELU whose half a dense layer could take": (
        lambda g, x: (x * (1 + g.Tanh(TANH_SCALE * (x + 0.044715 * x**3))) * 0.5) @ g.weights(4, 4),
        "MatMul gelu_tanh",
    ),
    "GELU with constants of rank one before a dense layer": (
        lambda g, x: (x * (g.Erf(x / np.float32([ROOT])) + 1) * 0.5) @ g.weights(4, 4),
        "MatMul gelu",
    ),
    "tanh GELU with an integer exponent": (
        lambda g, x: 0.5 * x * (1 + g.Tanh(TANH_SCALE * (x + 0.044715 * g.Pow(x, 3)))),
        "gelu_tanh",
    ),
    "tanh GELU with products": (
        lambda g, x: 0.5 * x * (1 + g.Tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
        "gelu_tanh",
    ),
    "SiLU": (lambda g, x: g.Sigmoid(x) * x, "silu"),
    "SiLU with a slope": (lambda g, x: x * g.Sigmoid(1.702 * x), "silu"),
    "layer norm": (
        lambda g, x: rms(g, centred(g, x)) * g.weights(4) + g.weights(4),
        "Normalization",
    ),
    "layer norm that centres twice": (
        lambda g, x: centred(g, x) / g.Sqrt(1e-5 + mean(g, centred(g, x) ** 2)),
        "Normalization",
    ),
    "layer norm of two axes": (
        lambda g, x: rms(g, centred(g, x, (1, 2)), (-1, -2)),
        "Normalization",
    ),
    "layer norm of channels": (
        lambda g, x: g.weights(4, 1) * rms(g, centred(g, x, (1,)), (1,)),
        "Normalization",
    ),
    "RMS by a reciprocal": (
        lambda g, x: g.weights(4) * (x * g.Reciprocal(g.Sqrt(mean(g, x * x) + 1e-6))),
        "Normalization",
    ),
    "RMS with an integer exponent": (
        lambda g, x: x / g.Sqrt(mean(g, g.Pow(x, 2)) + 1e-6),
        "Normalization",
    ),
    "RMS by a quotient": (lambda g, x: x * (1 / g.Sqrt(mean(g, x**2) + 1e-6)), "Normalization"),
    "RMS by a power": (lambda g, x: (mean(g, x**2) + 0.5) ** -0.5 * x, "Normalization"),
    "centring along another axis": (
        lambda g, x: rms(g, centred(g, x, (1,))),
        "Normalization Reduce subtract",
    ),
    "centred values that are an output": (
        lambda g, x: (y := centred(g, x), rms(g, y)),
        "Normalization Reduce subtract",
    ),
    "a scale that broadcasts": (
        lambda g, x: rms(g, x) * g.weights(2, 1, 1, 4),
        "Normalization multiply",
    ),
    "group norm": (
        lambda g, x: group_norm(g, x, 0, 2, -1) * g.weights(4, 1) + g.weights(4, 1),
        "GroupNormalization",
    ),
    "group norm, scaled along another axis": (
        lambda g, x: group_norm(g, x, 0, 2, -1) * g.weights(4),
        "GroupNormalization multiply",
    ),
}

NEAR_MISSES = {
    "GELU with a rough root": lambda g, x: x * (g.Erf(x / 1.414) + 1) * 0.5,
    "GELU with another offset": lambda g, x: x * (g.Erf(x / ROOT) + 1.01) * 0.5,
    "GELU of two tensors": lambda g, x: g.Abs(x) * (g.Erf(x / ROOT) + 1) * 0.5,
    "GELU whose erf is an output": lambda g, x: (y := g.Erf(x / ROOT), x * (y + 1) * 0.5),
    "GELU whose argument is an output": lambda g, x: (y := x / ROOT, x * (g.Erf(y) + 1) * 0.5),
    "GELU that adds an axis": lambda g, x: (
        x * (g.Erf(x / ROOT) + np.ones((1, 1, 1, 1), np.float32)) * 0.5
    ),
    "tanh GELU with a square": lambda g, x: (
        0.5 * x * (1 + g.Tanh(TANH_SCALE * (x + 0.044715 * x**2)))
    ),
    "a gate of another tensor": lambda g, x: x * g.Sigmoid(g.Abs(x)),
    "a shifted gate": lambda g, x: x * g.Sigmoid(x + 1),
    "epsilon outside the root": lambda g, x: x / (g.Sqrt(mean(g, x**2)) + 0.1),
    "epsilon for each row": lambda g, x: x / g.Sqrt(mean(g, x**2) + g.positive(4, 1)),
    "no root": lambda g, x: x / (mean(g, x**2) + 0.1),
    "times the root": lambda g, x: x * g.Sqrt(mean(g, x**2) + 0.1),
    "a fourth power": lambda g, x: x / g.Sqrt(mean(g, x**4) + 0.1),
    "another numerator": lambda g, x: x / g.Sqrt(mean(g, centred(g, x) ** 2) + 0.1),
    "a mean that drops its axis": lambda g, x: (
        (y := g.input(4, 4)) / g.Sqrt(mean(g, y**2, keepdims=0) + 0.1)
    ),
    "a variance that is an output": lambda g, x: (y := mean(g, x**2), x / g.Sqrt(y + 0.1)),
    "groups across samples": lambda g, x: group_norm(g, x, 1, 2, -1),
}


def on_input(build):
    return lambda g: build(g, g.input(("batch", 3), 4, 4))


@pytest.mark.parametrize(("build", "expected"), RECOGNISED.values(), ids=RECOGNISED)
def test_recognised(build, expected):
    assert remaining(on_input(build)) == expected
    assert remaining(on_input(build), fusion=False) != expected


@pytest.mark.parametrize("build", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses_are_left_alone(build):
    assert remaining(on_input(build)) == remaining(on_input(build), fusion=False)
