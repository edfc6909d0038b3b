"""Switch and Merge."""

import numpy as np
import pytest

import lamella
from lamella import ModelError, layers
from lamella.graph import evaluate
from tests.support.building import assert_close, normal

X = normal(2, 3)


def branching(predicate):
    """y is -x if the predicate is false, and otherwise x + 1, which passes a Debug."""
    network = lamella.Network()
    x = network.add_input("x", ("n", 3))
    network.add(layers.Switch(), x, predicate(network, x), name="switch")
    low = network.add(layers.Elementwise("negate"), network.tensor("switch.false"), name="low")
    high = network.add(layers.Elementwise("add"), network.tensor("switch.true"), np.float32(1))
    high = network.add(layers.Debug(), high)
    network.add_output("y", network.add(layers.Merge(), low, high, name="merge"))
    return network


@pytest.mark.parametrize("dtype", ["bool", "int32", "float32"])
def test_an_input_chooses_and_the_dead_path_does_not_run(dtype, capsys):
    network = branching(lambda network, x: network.add_input("p", (), dtype))
    network.add_output("low", network.layer("low"))
    engine = lamella.compile(network)
    for truth in (1, 0, 1):
        p = np.array(truth, dtype)
        for y, low in (engine.run({"x": X, "p": p}).values(), evaluate(network, [X, p])):
            assert_close(y, X + 1 if truth else -X)
            assert (low is None) == truth
        assert len(capsys.readouterr().out.splitlines()) == 2 * truth


def test_a_computed_predicate_and_nested_branches_need_no_slow_back_end():
    def positive(network, x):
        total = network.add(layers.Reduce("sum"), x)
        return network.add(layers.Elementwise("greater"), total, np.float32(0))

    network = branching(positive)
    network.remove("debug", bypass=True)
    inner = network.add(layers.Switch(), network.layer("low"), network.add_input("p", (), "bool"))
    doubled = network.add(layers.Elementwise("multiply"), inner.outputs[1], np.float32(2))
    network.connect(network.add(layers.Merge(), inner.outputs[0], doubled), "merge.0")
    engine, x = lamella.compile(network, backends=["cpu"]), abs(X)
    for sign, p, expected in ((1, True, x + 1), (-1, True, 2 * x), (-1, False, x)):
        assert_close(engine.run({"x": sign * x, "p": np.array(p)})["y"], expected)


def test_a_constant_predicate_leaves_only_its_path():
    engine = lamella.compile(branching(lambda *_: np.array([False])), backends=["reference"])
    assert [step.layers for step in engine.steps] == [("low",)]


def test_validation_sees_both_paths():
    network = branching(lambda network, x: network.add_input("p", (), "bool"))
    assert network.describe({"x": (5, 3)})[network.tensor("y")].shape == (5, 3)
    network.insert(layers.Flatten(0), after="low")
    with pytest.raises(ModelError, match=r"'merge'.*every input must have the shape"):
        network.validate({"x": (5, 3)})
    with pytest.raises(ModelError, match="the predicate must be one"):
        branching(lambda network, x: x).validate()


def test_they_run_alone():
    dead, alive = layers.Switch().run(X, True)
    assert dead is None
    assert_close(layers.Merge().run(dead, alive)[0], X)
    assert layers.Merge().run(None, None) == [None]
