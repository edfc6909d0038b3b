"""Small models that ask for too much. Each is refused before it is allocated."""

import pickle
import tracemalloc

import numpy as np
import onnx
import pytest

import lamella
from lamella import Limits
from tests.support.agreement import parse
from tests.support.onnx_graph import Graph
from tests.support.serving import assert_dense, dense


def filled(g):
    return g.ConstantOfShape([10**5] * 3) + g.input(1)


def wrapping(g):
    """Its bytes are a multiple of 2**64."""
    return g.Expand(g.input(1), [2**31, 2**31, 4])


def empty_but_vast(g):
    return g.Softmax(g.Expand(g.input(0, 1, 1), [1, 2**62, 2**62]))


def doubling(g):
    y = g.weights(8)
    for _ in range(60):
        y = g.Concat(y, y, axis=0)
    return y + g.input(1)


def squaring(g):
    y = g.input(2)
    for _ in range(60):
        y = (y.reshape(-1, 1) * y).reshape(-1)
    return y


def axes(g):
    y = g.input(value=[[0]])
    for _ in range(10):
        y = g.Gather(y, y)
    return y


def windows(g):
    return g.MaxPool(g.input(1, 1, 1), kernel_shape=[2**30], pads=[2**30 - 1] * 2)


def sparse():
    g = Graph()
    model = g.proto(g.input(1))
    values, indices = (onnx.numpy_helper.from_array(np.array([1]), name) for name in "vi")
    model.graph.sparse_initializer.add(values=values, indices=indices, dims=[2**20] * 2)
    return model.SerializeToString()


def calls(depth, each):
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    bodies = [
        " ".join(f"t{n + 1} = local.F{level + 1}(t{n})" for n in range(each))
        for level in range(depth)
    ]
    functions = (
        f"{header} F{level} (t0) => (t{each}) {{ {body} }}"
        for level, body in enumerate([*bodies, f"t{each} = Neg(t0)"])
    )
    return parse("g (float[2] x) => (float[2] y) { y = local.F0(x) }" + "\n".join(functions))


def built(make):
    g = Graph()
    return g.model(make(g))


BOMBS = {
    "filled": (lambda: built(filled), "tensor_bytes"),
    "wrapping": (lambda: built(wrapping), "tensor_bytes"),
    "empty but vast": (lambda: built(empty_but_vast), "tensor_bytes"),
    "doubling": (lambda: built(doubling), "tensor_bytes"),
    "squaring": (lambda: built(squaring), "tensor_bytes"),
    "axes": (lambda: built(axes), "axes, but the most is 32"),
    "windows": (lambda: built(windows), "operations"),
    "sparse": (sparse, "tensor_bytes"),
    "wide calls": (lambda: calls(15, 10), "layers"),
    "deep calls": (lambda: calls(200, 1), "nesting"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_the_default_limits_refuse_before_allocating(name):
    make, message = BOMBS[name]
    model = make()
    lamella.compile(lamella.load(dense()[0]))  # For the imports, which a stored program skips.
    tracemalloc.start()
    try:
        with pytest.raises(lamella.ModelError, match=message):
            lamella.compile(model)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_tensors_that_are_alive_together_count_together():
    g = Graph()
    x = g.Expand(g.input(1), [1000])
    model = g.model(g.Concat(*(g.Softmax(x + number) for number in range(10)), axis=0))
    with pytest.raises(lamella.ModelError, match="memory_bytes"):
        lamella.compile(model, limits=Limits(memory_bytes=60_000))
    lamella.compile(model, backends=["reference"], limits=Limits(memory_bytes=100_000))


def test_sizes_cannot_overflow_whatever_the_limits():
    limits = Limits(tensor_bytes=2**200, memory_bytes=2**200, operations=2**200)
    with pytest.raises(lamella.ModelError, match="the limit is"):
        lamella.compile(built(wrapping), limits=limits)


@pytest.mark.parametrize("entry", [lamella.load, lamella.compile])
@pytest.mark.parametrize(
    ("limit", "enough"), [("tensor_bytes", 5000), ("memory_bytes", 50_000), ("layers", 5)]
)
def test_limits_can_be_lowered_and_raised(entry, limit, enough):
    model = dense()[0]
    entry(model, limits=Limits(**{limit: enough}))
    with pytest.raises(lamella.ModelError, match=rf"the limit is 4; .*Limits\({limit}="):
        entry(model, limits=Limits(**{limit: 4}))


def test_nesting_can_be_raised():
    engine = lamella.compile(calls(30, 1), limits=Limits(nesting=31))
    assert engine.run({"x": [1.0, 2.0]})["y"].tolist() == [-1, -2]


def test_a_network_built_by_hand_is_held_to_the_limits():
    with pytest.raises(lamella.ModelError, match="at least 5 layers"):
        lamella.compile(lamella.load(dense()[0]), limits=Limits(layers=4))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("limit", ["tensor_bytes", "memory_bytes", "operations"])
def test_each_input_size_is_held_to_the_limits(backend, limit):
    model, weights = dense()
    engine = lamella.compile(model, backends=[backend], limits=Limits(**{limit: 100_000}))
    for twin in (engine, pickle.loads(pickle.dumps(engine))):
        with pytest.raises(lamella.InputError, match=limit):
            assert_dense(twin, weights, 10_000)
        assert_dense(twin, weights)


def test_a_size_that_comes_from_data_is_held_to_the_limits():
    g = Graph()
    engine = lamella.compile(g.model(g.ConstantOfShape(g.Cast(g.input(value=[3.0]), to=7))))
    assert next(iter(engine.run(g.feed).values())).shape == (3,)
    with pytest.raises(lamella.InputError, match="tensor_bytes"):
        engine.run({"x0": [1e15]})


def test_what_may_not_be_folded_is_left_to_the_run():
    g = Graph()
    model = g.model(g.input(1000) + g.Neg(g.constant(np.ones(1000, np.float32))))
    for most, runs in ((4000, ["Add1"]), (3999, ["Neg0", "Add1"])):
        engine = lamella.compile(model, backends=["reference"], limits=Limits(folded_bytes=most))
        assert [step.layers[0] for step in engine.steps] == runs
        np.testing.assert_array_equal(*engine.run(g.feed).values(), g.feed["x0"] - 1)


LOOPS = """
g (int64 n, float[100] x) => (float[?, 100] y) { y = Loop(n, "") <body =
    outer (int64 i, bool c) => (bool d, float[100] row) {
        d = Identity(c)
        row = Loop(n, "", x) <body = inner (int64 j, bool e, float[100] v) => (bool f, float[100] w)
            { f = Identity(e) w = Neg(v) }>
    }> }
"""


@pytest.mark.parametrize(("limit", "most"), [("loop_trips", 30), ("tensor_bytes", 3000)])
def test_loops_are_held_to_the_limits_in_each_run(limit, most):
    engine = lamella.compile(parse(LOOPS), limits=Limits(**{limit: most}))
    x = np.ones(100, np.float32)
    for _ in range(2):
        assert engine.run({"n": 5, "x": x})["y"].tolist() == [[-1] * 100] * 5
        with pytest.raises(lamella.LamellaError, match=limit):
            engine.run({"n": 6, "x": x})


@pytest.mark.parametrize("value", [-1, 1.5, "1GB", None, float("inf")])
def test_a_bad_limit_is_explained(value):
    with pytest.raises(lamella.InputError, match="the limit layers is"):
        Limits(layers=value)
