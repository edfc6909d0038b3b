"""Running the optimizer as the runtime does, and checking all that any rewrite must preserve."""

import numpy as np

import lamella
from lamella.graph import Output, TensorDescription, describe_layer, evaluate
from lamella.graph.specialise import specialise, unify_sizes
from lamella.optimizer import optimize
from lamella.sizes import Trace, hint
from tests.support.onnx_graph import Graph


def load(build, opset=17):
    """The network of the outputs that `build` returns, and a value for each of its inputs."""
    g = Graph(opset)
    outputs = build(g)
    return lamella.load(g.model(*(outputs if isinstance(outputs, tuple) else [outputs]))), g.feed


def optimised(network, feed, *, fusion=True):
    """A copy after both passes. Its values and descriptions are right, and it has no new guard."""
    expected = evaluate(network, list(feed.values()))
    results = lamella.compile(network, backends=["reference"], fusion=fusion).run(feed)
    for actual, wanted in zip(results.values(), expected, strict=True):
        tolerance = max(2e-5, 4 * np.finfo(wanted.dtype).eps) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual, wanted, tolerance, tolerance, strict=True)

    network, trace, named = network.copy(), Trace(), {}
    optimize(network, fusion=fusion)
    inputs = []
    for edge, x in zip(network.inputs, feed.values(), strict=True):
        for name, size in zip(edge.shape, x.shape, strict=True):
            if isinstance(name, str) and name not in named:
                named[name] = trace.variable(size)
        inputs.append(TensorDescription(tuple(named.get(s, s) for s in edge.shape), x.dtype))
    network = specialise(network, inputs).network
    unify_sizes(network, trace)
    guards = set(trace.guards)
    optimize(network, fusion=fusion)
    assert set(trace.guards) == guards
    for layer in working_layers(network):
        described = describe_layer(layer, [source.described for source in layer.sources])
        for slot, wanted in zip(layer.outputs, described, strict=True):
            assert list(map(hint, slot.described.shape)) == list(map(hint, wanted.shape))
            assert slot.described.dtype == wanted.dtype
    return network


def working_layers(network):
    return [layer for layer in network.ordered() if layer.inputs and not isinstance(layer, Output)]


def kinds(network):
    """What the layers are, in alphabetical order: "Convolution add relu"."""

    def name(layer):
        pointwise = {"Elementwise": "operation", "Activation": "kind"}
        return getattr(layer, pointwise.get(layer.type, "type"))

    return " ".join(sorted(map(name, working_layers(network))))


def remaining(build, opset=17, *, fusion=True):
    return kinds(optimised(*load(build, opset), fusion=fusion))
