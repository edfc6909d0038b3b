"""Pins survive the rewrites, and keep apart what would otherwise be merged."""

import pytest

from tests.support.rewriting import load, optimised, working_layers


def pinned(build, pins):
    network, feed = load(build)
    for name, backend in pins.items():
        network.layer(name).backend = backend
    return sorted((x.type, x.backend or "") for x in working_layers(optimised(network, feed)))


def scaled(g):
    return g.Mul(g.Conv(g.input(1, 2, 3, 3), g.weights(2, 2, 1, 1), name="a"), [2.0], name="b")


def twins(g):
    x = g.input(2, 3)
    return g.Tanh(x, name="a"), g.Tanh(x, name="b")


@pytest.mark.parametrize(
    ("build", "pins", "expected"),
    [
        (scaled, {"a": "reference", "b": "reference"}, [("Convolution", "reference")]),
        (scaled, {"a": "reference"}, [("Convolution", "reference"), ("Elementwise", "")]),
        (scaled, {"b": "reference"}, [("Convolution", ""), ("Elementwise", "reference")]),
        (twins, {"a": "reference", "b": "reference"}, [("Activation", "reference")]),
        (twins, {"a": "cpu"}, [("Activation", ""), ("Activation", "cpu")]),
    ],
)
def test_only_layers_with_one_pin_merge(build, pins, expected):
    assert pinned(build, pins) == expected
