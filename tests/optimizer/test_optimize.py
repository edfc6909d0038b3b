"""What holds for the optimizer as a whole."""

import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.graph import Constant, TensorDescription, terminals
from lamella.graph.specialise import specialise
from lamella.optimizer import optimize
from tests.support.counting import work
from tests.support.rewriting import load, optimised, working_layers


def normalised_convolution(g):
    padded = g.Pad(g.input(1, 2, 4, 4), [0, 0, 1, 1] * 2, name="pad")
    y = g.Conv(padded, g.weights(3, 2, 3, 3), name="conv")
    return g.BatchNormalization(y, *(g.positive(3) for _ in range(4)), name="norm")


def test_a_replacement_remembers_the_layers_that_it_stands_for():
    (layer,) = working_layers(optimised(*load(normalised_convolution)))
    assert layer.origins == (("conv", "Conv"), ("pad", "Pad"), ("norm", "BatchNormalization"))


def test_rewrites_are_numbered_and_refusals_give_reasons(monkeypatch, capsys):
    def build(g):
        reflected = g.Pad(normalised_convolution(g), [0, 0, 1, 1] * 2, mode="reflect")
        return g.Conv(reflected, g.weights(1, 3, 3, 3), name="last")

    monkeypatch.setenv("LAMELLA_DEBUG", "2")
    optimize(load(build)[0])
    assert capsys.readouterr().err.splitlines() == [
        "lamella: rewrite 1: fold_padding at layer 'conv' (Conv)",
        "lamella:   fold_padding declined layer 'last' (Conv): the padding is not zeros",
        "lamella: rewrite 2: fold_scale_after at layer 'conv' (Conv)",
    ]


def test_weights_are_neither_copied_nor_hashed_without_need(monkeypatch):
    def build(g):
        hidden = g.Relu(g.input(2, 100) @ g.weights(100, 100) + g.weights(100))
        return hidden @ g.Transpose(g.weights(100, 100))

    def matrices(network):
        return [x.value for x in network if isinstance(x, Constant) and x.value.ndim == 2]

    network, _ = load(build)
    before = matrices(network)
    monkeypatch.setattr(terminals, "digest_of", lambda _: pytest.fail("a weight was hashed"))
    optimize(network)
    assert [any(np.shares_memory(x, y) for y in before) for x in matrices(network)] == [True] * 2


INVALID = {
    "statistics of another length": lambda g, x: g.batch_norm(g.Conv(x, g.weights(3, 2, 1, 1)), 4),
    "bias of another length": lambda g, x: g.Conv(x, g.weights(3, 2, 1, 1), g.weights(2)) * 2,
    "groups that do not divide": lambda g, x: g.Conv(x, g.weights(3, 1, 1, 1), group=2) * 2,
    "scale of another type": lambda g, x: g.Conv(x, g.weights(3, 2, 1, 1)) * np.array([2]),
    "too few widths": lambda g, x: g.Conv(g.Pad(x, [1, 1]), g.weights(3, 2, 1, 1)),
    "constants that do not broadcast": lambda g, x: x + (g.weights(2) + g.weights(3)),
    "siblings of other depths": lambda g, x: (x @ g.weights(4, 2), x @ g.weights(5, 2)),
}


@pytest.mark.parametrize("build", INVALID.values(), ids=INVALID)
def test_an_invalid_network_is_left_for_planning_to_refuse(build):
    network, _ = load(lambda g: build(g, g.input(1, 2, 4, 4)))
    optimize(network)
    with pytest.raises(lamella.ModelError):
        lamella.compile(network, backends=["reference"])


SQUARE = np.eye(2, dtype=np.float32)

# Each returns the next tensor, from the first and the latest.
LINKS = {
    "identities": lambda n, first, x: n.add(layers.Identity(), x),
    "scales": lambda n, first, x: n.add(layers.Elementwise("multiply"), x, np.float32(-1)),
    "transposes": lambda n, first, x: n.add(layers.Transpose(), x),
    "reshapes": lambda n, first, x: n.add(layers.Reshape(), n.add(layers.Flatten(0), x), [2, 2]),
    "flattened products": lambda n, first, x: n.add(
        layers.Reshape(), n.add(layers.MatMul(), n.add(layers.Flatten(-1), x), SQUARE), [1, 2, 2]
    ),
    "duplicates": lambda n, first, x: n.add(
        layers.Elementwise("add"), x, n.add(layers.Activation("tanh"), first)
    ),
    "siblings": lambda n, first, x: n.add(
        layers.Concat(0), x, n.add(layers.MatMul(), first, SQUARE * len(n))
    ),
}


def work_to_optimise(link, length):
    network = lamella.Network()
    first = network.add_input("x", (2, 2))
    x = network.add(layers.MatMul(), first, SQUARE)
    for _ in range(length):
        x = link(network, first, x)
    network.add_output("y", x)
    described = specialise(network, [TensorDescription((2, 2), SQUARE.dtype)]).network
    return work(optimize, network)[0] + work(optimize, described)[0]


@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_work_is_linear_in_the_number_of_layers(link):
    assert work_to_optimise(link, 400) < 4.4 * work_to_optimise(link, 100)


def test_a_chain_of_ten_thousand_layers():
    network = lamella.Network()
    first = network.add_input("x", (2, 2))
    x = network.add(layers.MatMul(), first, SQUARE)
    for _ in range(10_001):
        x = LINKS["scales"](network, first, x)
    network.add_output("y", x)
    optimize(network)
    (layer,) = working_layers(network)
    np.testing.assert_array_equal(layer.sources[1].layer.value, -SQUARE)
