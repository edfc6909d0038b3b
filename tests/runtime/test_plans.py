"""New input sizes: what they cost, and what is kept for them."""

import gc

import numpy as np

import lamella
from lamella.graph import evaluate
from lamella.runtime import executor, plan
from tests.support.onnx_graph import Graph
from tests.support.serving import assert_dense, dense


def living(kind):
    gc.collect()
    return sum(type(x) is kind for x in gc.get_objects())


def test_a_stream_of_image_sizes_needs_no_new_plan_or_kernel():
    g = Graph()
    x = g.input(("batch", 1), 3, ("height", 32), ("width", 32))
    y = g.Relu(g.Conv(x, g.weights(8, 3, 3, 3), pads=[1] * 4))
    y = g.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2])
    y = g.Resize(g.Conv(y, g.weights(4, 8, 1, 1)), None, [1.0, 1.0, 2.0, 2.0])
    network = lamella.load(g.model(y))
    engine, before = lamella.compile(network), living(plan.BoundPlan)
    built = engine.statistics.kernels_built
    for size in g.random.integers((1, 4, 4), (4, 60, 60), (3 * plan._MOST_SIZES, 3)):
        image = g.random.standard_normal((size[0], 3, *size[1:]), np.float32)
        (result,) = engine.run({x.name: image}).values()
        np.testing.assert_allclose(result, *evaluate(network, [image]), atol=1e-4)
    assert engine.statistics[:2] == (1, built)
    assert living(plan.BoundPlan) == before


def test_the_sizes_that_python_binds_are_bounded():
    engine, before = lamella.compile(dense()[0], backends=["reference"]), living(plan.BoundPlan)
    (spec,) = engine.inputs
    for rows in range(2, 3 * plan._MOST_SIZES):
        engine.run({spec.name: np.ones((rows, *spec.shape[1:]), np.float32)})
    assert living(plan.BoundPlan) - before == plan._MOST_SIZES


def test_plans_are_bounded_where_each_size_needs_its_own():
    class Particular(lamella.Layer):
        def describe(self, inputs):
            return [lamella.TensorDescription((int(inputs[0].shape[0]),), inputs[0].dtype)]

        def forward(self, inputs):
            return [-inputs[0]]

    network = lamella.Network()
    network.add_output("y", network.add(Particular(), network.add_input("x", (None,))))
    before, engine = living(plan.Plan), lamella.compile(network)
    sizes = range(200, 200 + 3 * plan._MOST_SIZES)
    for size in (*sizes, sizes[0]):
        assert engine.run({"x": np.ones(size, np.float32)})["y"].tolist() == [-1] * size
    assert engine.statistics.plans > len(sizes)
    assert living(plan.Plan) - before <= max(plan.MOST_PLANS, plan._MOST_SIZES)


def test_a_size_in_constant_use_is_never_bound_again(monkeypatch):
    model, weights = dense()
    engine, rows, make = lamella.compile(model), [], executor._plan
    monkeypatch.setattr(executor, "_plan", lambda *a: rows.append(len(a[2][0])) or make(*a))
    for other in range(2, 3 * plan._MOST_SIZES):
        assert_dense(engine, weights, 1)
        assert_dense(engine, weights, other)
    assert rows.count(1) == 1
