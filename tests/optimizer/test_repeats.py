"""Identical blocks are searched once, and each ends as it would if it were searched itself."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest

import lamella
from lamella import layers, optimizer
from lamella.graph import evaluate
from lamella.optimizer.rewrite import Rewrite
from tests.support.single_node import normal


def stack(blocks, odd=None, unlike=None):
    """Residual blocks with a SiLU to recognise, a scale to fold and a gate that they all read."""
    network = lamella.Network()
    x, gate = (network.add_input(name, (3, 8)) for name in ("x", "gate"))

    def apply(operation, *inputs):
        return network.add(layers.Elementwise(operation), *inputs)

    for block in range(blocks):
        random = np.random.default_rng(block)
        weights, scale = (random.normal(0, 0.1, n).astype(np.float32) for n in ((8, 8), 8))
        if block == odd:  # Folding would overflow.
            weights, scale = weights * np.float32(1e38), scale * np.float32(1e3)
        y = apply("multiply", network.add(layers.MatMul(), x, weights), scale)
        kind = "tanh" if block == unlike else "sigmoid"
        y = apply("multiply", y, network.add(layers.Activation(kind), y))
        x = apply("add", x, apply("multiply", y, gate))
    network.add_output("y", x)
    return network


def wiring(network):
    return [(x.type, x.name, [source.name for source in x.sources]) for x in network]


@pytest.mark.parametrize(
    "changes", [{}, {"odd": 11}, {"odd": 12}, {"odd": 40}, {"unlike": 11}, {"unlike": 40}], ids=str
)
def test_blocks_end_as_if_each_were_searched(changes):
    network, searched = stack(80, **changes), stack(80, **changes)
    inputs = [normal(3, 8), normal(3, 8)]
    (expected,) = evaluate(network, inputs)
    optimizer.optimize(network)
    with mock.patch.object(optimizer, "roles_in", return_value={}):
        optimizer.optimize(searched)
    assert wiring(network) == wiring(searched)
    assert Counter(x.type for x in network)["Elementwise"] == 2 * 80 + len(changes)
    np.testing.assert_allclose(*evaluate(network, inputs), expected, rtol=1e-4, atol=1e-5)


def test_more_blocks_need_no_more_searching():
    def searches(blocks):
        function, anchors = optimizer.recognise_gelu
        spy = mock.Mock(side_effect=function)
        with mock.patch.object(optimizer, "recognise_gelu", Rewrite(spy, anchors)):
            optimizer.optimize(stack(blocks))
        return spy.call_count

    assert 0 < searches(60) == searches(120)
