"""The rewrites that apply with fusion on or off."""

import numpy as np
import pytest
from onnx import TensorProto

import lamella
from lamella import layers
from lamella.graph import Constant, Layer
from lamella.optimizer import optimize
from tests.support.rewriting import kinds, remaining

END = 2**63 - 1

# What remains of a function of x [length, 4, 4].
CASES = {
    "constants": (lambda g, x: x + g.Exp(g.weights(4) * 2), "add"),
    "constant with two outputs": (lambda g, x: x + g.Split(g.weights(8), outputs=2)[1], "add"),
    "constant that would grow": (
        lambda g, x: (x, g.Expand(g.weights(1), [400, 400])),
        "Expand",
    ),
    "dead layers": (lambda g, x: [g.Exp(g.Neg(x)), g.Relu(x)][1], "relu"),
    "identity": (lambda g, x: g.Identity(g.Relu(g.Identity(x))), "relu"),
    "cast to the same type": (lambda g, x: g.Cast(x, to=TensorProto.FLOAT), ""),
    "cast and back": (
        lambda g, x: g.Cast(g.Cast(x, to=TensorProto.FLOAT16), to=TensorProto.FLOAT),
        "Cast Cast",
    ),
    "cast up and back": (
        lambda g, x: g.Cast(g.Cast(x, to=TensorProto.DOUBLE), to=TensorProto.FLOAT),
        "",
    ),
    "reshape to the same shape": (lambda g, x: g.Reshape(x, g.Shape(x)), ""),
    "expand to the same shape": (lambda g, x: g.Expand(x, [1, 4]), ""),
    "whole slice": (lambda g, x: g.Slice(x, [0], [END], [0]), ""),
    "slice that is whole at this size only": (lambda g, x: g.Slice(x, [0], [3], [0]), "Slice"),
    "reversing slice": (lambda g, x: g.Slice(x, [-1], [-END], [1], [-1]), "Slice"),
    "empty padding": (lambda g, x: g.Pad(x, [0] * 6), ""),
    "shifting padding": (lambda g, x: g.Pad(x, [0, 0, 1, 0, 0, -1]), "Pad"),
    "concat of one": (lambda g, x: g.Concat(x, axis=0), ""),
    "transpose of a square": (lambda g, x: x.transpose(0, 2, 1), "Transpose"),
    "neutral operands": (lambda g, x: ((1 * x / 1) ** 1 - 0) * np.ones(4, np.float32), ""),
    "operands that are neutral on the other side": (lambda g, x: 1 / (0 - x), "divide subtract"),
    "ones that broadcast": (lambda g, x: x * np.ones((1, 1, 1, 1), np.float32), "multiply"),
    "adding zero, which clears a sign": (lambda g, x: 1 / (x * 0 + 0), "add divide multiply"),
    "equal layers": (lambda g, x: g.Relu(x + 2) * g.Relu(x + 2), "add multiply relu"),
    "other attributes": (
        lambda g, x: (g.Softmax(x, axis=1), g.Softmax(x, axis=2)),
        "Softmax Softmax",
    ),
    "other order": (lambda g, x: (x - 2, 2 - x), "subtract subtract"),
    "zeros of either sign": (lambda g, x: (x / 0.0, x / -0.0), "divide divide"),
    "reshapes": (lambda g, x: g.Unsqueeze(g.Flatten(x), [0]).reshape(-1, 2), "Reshape"),
    "reshapes that cancel": (lambda g, x: x.reshape(-1).reshape(-1, 4, 4), ""),
    "reshapes with a second reader": (
        lambda g, x: (flat := x.reshape(-1), flat.reshape(-1, 2)),
        "Reshape Reshape",
    ),
    "transposes": (lambda g, x: g.Transpose(x.transpose(1, 2, 0)).transpose(1, 0, 2), "Transpose"),
    "transposes that cancel": (lambda g, x: x.transpose(1, 2, 0).transpose(2, 0, 1), ""),
}


@pytest.mark.parametrize("fusion", [True, False])
@pytest.mark.parametrize(("build", "expected"), CASES.values(), ids=CASES)
def test_what_remains(build, expected, fusion):
    assert remaining(lambda g: build(g, g.input(("length", 3), 4, 4)), fusion=fusion) == expected


def test_large_constants_merge_only_if_every_element_agrees():
    network = lamella.Network()
    x, zeros = network.add_input("x", (5000,)), np.zeros(5000, np.float32)
    almost = zeros.copy()
    almost[1] = 1
    for index, value in enumerate([zeros, almost, zeros, almost]):
        network.add_output(f"y{index}", network.add(layers.Elementwise("maximum"), x, value))
    optimize(network)
    assert sorted(layer.value.sum() for layer in network if isinstance(layer, Constant)) == [0, 1]
    assert kinds(network) == "maximum maximum"


def test_random_layers_are_neither_folded_nor_merged():
    class Noise(Layer):
        deterministic = False

    network = lamella.Network()
    size = network.add_constant([3])
    for name in "ab":
        network.add_output(name, network.add(Noise(), size))
    optimize(network)
    assert kinds(network) == "Noise Noise"
