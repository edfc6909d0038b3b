"""Complex tensors on the cpu back end alone, against the reference."""

import numpy as np
import pytest

import lamella
from lamella import formula as f
from lamella import layers
from lamella.graph import evaluate


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_every_layer_that_takes_them(dtype):
    network, random = lamella.Network(), np.random.default_rng(0)

    def draw(*shape):
        return (random.integers(-1, 2, (*shape, 2)) @ [1, 1j]).astype(dtype)

    def add(layer, *inputs):
        return network.add(layer, *inputs).outputs[0]

    x, real = network.add_input("x", ("n", 4), dtype), network.add_input("real", ("n", 4))
    turned = add(layers.Transpose(), x)
    equal = add(layers.Elementwise("equal"), x, draw(4))
    product = add(layers.MatMul(), real, np.eye(4, dtype="f"))
    for layer, *inputs in (
        (layers.Identity(), x),
        (layers.Reshape(), turned, [-1]),
        (layers.Concat(1), x, add(layers.Slice(), x, [3], [0], [1], [-2])),
        (layers.Tile(), x, [2, 3]),
        (layers.Pad(), x, [1, 0, 0, 2]),
        (layers.Pad(), turned, [1, 0, 0, 2], np.array(2 - 3j, dtype)),
        (layers.Gather(), turned, [3, 0, -1]),
        (layers.Scatter("nd"), turned, [[1], [1], [0], [2]], turned),
        (layers.Elementwise("where"), equal, draw(1), x),
        (layers.Formula(lambda a, b: f.where(b > 0, a, 1j)), x, product),
        (layers.Cast(dtype), add(layers.MatMul(), real, np.ones((4, 2), "f"))),
        *((layers.Cast(other), x) for other in ("complex64", "complex128", "bool", "int32")),
        (layers.Lookup(), x, draw(5)),
        (layers.NonZero(), turned),
        (layers.Unique(), x),
        (layers.Unique(1, sort=False), turned),
    ):
        for slot in network.add(layer, *inputs).outputs:
            network.add_output(f"y{len(network.outputs)}", slot)
    engine = lamella.compile(network, backends=["cpu"])
    for rows in (3, 70):
        feed = {"x": draw(rows, 4), "real": draw(rows, 4).real.astype("f")}
        pairs = zip(engine.run(feed).values(), evaluate(network, list(feed.values())), strict=True)
        for actual, expected in pairs:
            np.testing.assert_array_equal(actual, expected, strict=True)
