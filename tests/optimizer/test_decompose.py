import numpy as np
import pytest

import lamella
from lamella import Network, TensorDescription, layers
from lamella.graph import Constant, SizeConstant, evaluate
from lamella.graph.specialise import specialise
from lamella.optimizer import transposed_convolution
from lamella.optimizer.decompose import decompose
from lamella.sizes import Replay, Trace
from tests.support.layers import assert_same
from tests.support.single_node import normal


def network_of(layer, *constants):
    network = Network()
    network.add_output("y", network.add(layer, network.add_input("x", None), *constants))
    return network


def traced(network, shape, in_place=False):
    """The decomposed network, with the batch and the spatial sizes open."""
    trace, layout = Trace(), network.outputs[0].sources[0].layer.layout
    batch, channels, spatial = layout.separate(shape)
    shape = layout.arrange(trace.variable(batch), channels, [*map(trace.variable, spatial)])
    plan = specialise(network, [TensorDescription(shape, np.dtype(np.float32))]).network
    guards = list(trace.guards.values())
    decompose(plan, joins_in_place=in_place)
    assert not any(
        isinstance(x, layers.TransposedConvolution | layers.GroupNormalization) for x in plan
    )
    return plan, Replay([], guards), Replay([], trace.guards.values())


def check(network, planned, *shapes, in_place=False):
    """A plan made at one shape is right at the others, if the whole layer's plan would be."""
    plan, old_guards, guards = traced(network, planned, in_place)
    for shape in (planned, *shapes):
        batch, _, spatial = network.outputs[0].sources[0].layer.layout.separate(shape)
        variables = [batch, *spatial]
        if old_guards(variables) is None:
            continue
        assert guards(variables) is not None
        bound = plan.copy()
        for layer in (layer for layer in bound if isinstance(layer, SizeConstant)):
            sizes = Replay(layer.value.tolist()).values(variables)
            layer.outputs[0].redirect(bound.add(Constant(np.array(sizes))).outputs[0])
            bound.remove(layer)
        x = normal(*shape)
        x.flat[x.size // 2 :: 50] = np.nan  # It must reach only the outputs that depend on it.
        assert_same(evaluate(bound, [x])[0], evaluate(network, [x])[0], 1e-4)


@pytest.mark.parametrize("seed", range(100))
def test_transposed_convolutions(seed, monkeypatch):
    random, in_place = np.random.default_rng(seed), seed >= 55
    rank, groups, depth, filters = random.integers(1, 4, 4).tolist()
    groups = 1 if in_place else groups
    monkeypatch.setattr(transposed_convolution, "_LEAST_FILTERS", 1)

    def each(low, high):
        return tuple(random.integers(low, high + 1, rank).tolist())

    layer = layers.TransposedConvolution(
        groups=groups,
        stride=each(1, 3),
        dilation=each(1, 3),
        pre_padding=each(0, 3),
        post_padding=each(0, 3),
        output_padding=each(0, 2),
        output_shape=each(4, 12) if seed % 4 == 0 else None,
        padding_mode=random.choice(["explicit_round_down"] * 3 + ["same_upper", "same_lower"]),
        layout=random.choice(["NCHW", "NHWC"]),
    )
    bias = [normal(groups * filters)] * (seed % 3 > 0)
    network = network_of(layer, normal(groups * depth, filters, *each(1, 4)), *bias)
    sizes = ((1, each(7, 8)), (2, each(1, 6)), (0, each(3, 6)), (1, each(8, 9)))
    shapes = (layer.layout.arrange(n, groups * depth, spatial) for n, spatial in sizes)
    check(network, *shapes, in_place=in_place)


@pytest.mark.parametrize(("window", "convolutions"), [(2, 2), (3, 4)])
def test_the_cpu_interleaves_phases_with_no_copy(window, convolutions):
    layer = layers.TransposedConvolution(stride=(2, 2), output_padding=(window - 2,) * 2)
    network, x = network_of(layer, normal(16, 32, window, window)), normal(2, 16, 9, 11)
    engine = lamella.compile(network, backends=["cpu"])
    assert_same(engine.run({"x": x})["y"], evaluate(network, [x])[0], 1e-4)
    kernels = [step.kernel.split(".")[0] for step in engine.steps]
    assert kernels == ["copy", *["convolution"] * convolutions, "copy"]  # For the edges' layout.


def test_a_window_as_large_as_the_stride_wastes_nothing():
    network = network_of(layers.TransposedConvolution(stride=2), normal(4, 3, 2, 2))
    plan, _, _ = traced(network, (1, 4, 5, 6))
    (convolution,) = (layer for layer in plan if isinstance(layer, layers.Convolution))
    assert convolution.sources[1].described.shape == (12, 4, 1, 1)
    assert not any(isinstance(layer, layers.Slice | layers.Pad) for layer in plan)


@pytest.mark.parametrize("layout", layers.Layout)
@pytest.mark.parametrize("groups", [1, 3, 6])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_group_normalization(layout, groups, rank):
    network = network_of(layers.GroupNormalization(groups, 0.01, layout), normal(6), -normal(6))
    check(network, *(layout.arrange(n, 6, [size] * rank) for n, size in ((1, 4), (3, 1), (0, 5))))


def test_layers_without_descriptions_are_left():
    network = Network()
    x, weights = (network.add_input(name, (1, 1, 3)) for name in "xw")
    network.add(layers.TransposedConvolution(), x, weights)
    network.add(layers.TransposedConvolution(), x, normal(1, 1, 3))
    decompose(network)
    assert sum(isinstance(layer, layers.TransposedConvolution) for layer in network) == 2


def test_a_very_long_sum_is_cut_into_kernels_and_keeps_its_order():
    network = Network()
    x, terms = normal(8), list(normal(500, 8))
    total = network.add(layers.Elementwise("add"), network.add_input("x", (8,)), *terms)
    network.add_output("y", total)
    engine = lamella.compile(network)
    assert len(engine.steps) > 1
    np.testing.assert_array_equal(engine.run({"x": x})["y"], sum(terms, x))


def test_a_resize_whose_axes_are_an_array_is_split():
    network = network_of(layers.Resize("linear", axes=np.array([3, -2])), np.float32([2, 3]))
    x = normal(1, 2, 8, 8)
    engine = lamella.compile(network, backends=["cpu"])
    np.testing.assert_allclose(engine.run({"x": x})["y"], evaluate(network, [x])[0], atol=1e-5)
    assert len(engine.steps) == 2
