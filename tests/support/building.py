"""Networks built layer by layer, for the tests of the graph and its layers."""

import numpy as np

import lamella
from lamella import layers


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def chain(shape, *steps, dtype="float32"):
    """From "x" to "y". A step is a layer, or a tuple of one and its further inputs."""
    network = lamella.Network()
    x = network.add_input("x", shape, dtype)
    for step in steps:
        layer, *others = step if isinstance(step, tuple) else (step,)
        x = network.add(layer, x, *others)
    network.add_output("y", x)
    return network


def named(name, layer):
    layer.name = name
    return layer


def dense_relu():
    """x [n, 3] -> "dense" -> "relu" -> y, with its weights and bias."""
    weights, bias = normal(3, 4, seed=1), normal(4, seed=2)
    dense, relu = named("dense", layers.MatMul()), named("relu", layers.Activation("relu"))
    return chain(("n", 3), (dense, weights, bias), relu), weights, bias


def run(network, *inputs, backends=("reference",), **options):
    """The outputs in order, or the only one."""
    feed = {edge.name: x for edge, x in zip(network.inputs, inputs, strict=True)}
    outputs = list(lamella.compile(network, backends=backends, **options).run(feed).values())
    return outputs[0] if len(outputs) == 1 else outputs


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)
