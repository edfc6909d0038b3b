"""Scatter in a built network, on both back ends, against a loop over its updates."""

import operator

import numpy as np
import pytest

import lamella
from lamella import InputError, ModelError
from lamella.layers import Scatter
from tests.support.building import assert_close, normal, run

COMBINE = {"none": lambda a, b: b, "add": operator.add, "mul": operator.mul}
COMBINE |= {"min": np.minimum, "max": np.maximum}


def network_of(layer, *arrays):
    network = lamella.Network()
    inputs = [network.add_input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)]
    network.add_output("y", network.add(layer, *inputs))
    return network


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("mode", "reduction", "index_type"),
    [
        ("element", "none", "int32"),
        ("element", "add", "int64"),
        ("element", "min", "int32"),
        ("nd", "none", "int64"),
        ("nd", "mul", "int32"),
        ("nd", "max", "int64"),
    ],
)
def test_negative_and_repeated_indices(backend, mode, reduction, index_type):
    data, shape = normal(3, 3, 4), (2, 5, 4) if mode == "element" else (12, 2)
    indices = np.random.default_rng(0).integers(-3, 3, shape).astype(index_type)
    updates = normal(*shape, seed=1) if mode == "element" else normal(12, 4, seed=1)
    expected = data.copy()
    for j in np.ndindex(shape if mode == "element" else shape[:-1]):
        k = (j[0], indices[j], j[2]) if mode == "element" else tuple(indices[j])
        expected[k] = COMBINE[reduction](expected[k], updates[j])

    layer = Scatter()
    network = network_of(layer, data, indices, updates)
    assert (layer.mode, layer.axis, layer.reduction) == ("element", 0, "none")
    layer.mode, layer.axis, layer.reduction = mode, -2 if mode == "element" else 99, reduction
    assert_close(run(network, data, indices, updates, backends=[backend]), expected)
    for wrong in (3, -4):
        indices.flat[-1] = wrong
        with pytest.raises(InputError, match=f"{wrong} is out of range"):
            run(network, data, indices, updates, backends=[backend])


@pytest.mark.parametrize(
    ("layer", "shapes", "types", "message"),
    [
        (Scatter(), [(3,), (2,), (2,)], "fhf", "int32 or int64"),
        (Scatter(), [(3,), (2,), (2,)], "fff", "must be integers"),
        (Scatter(), [(3,), (2,), (2,)], "fid", "of one type"),
        (Scatter(), [(3, 3), (2,), (2,)], "fif", "the data's rank"),
        (Scatter(), [(3,), (2,), (3,)], "fif", "the updates must have"),
        (Scatter(axis=1), [(3,), (2,), (2,)], "fif", "axis 1 does not exist"),
        (Scatter("nd"), [(), (0,), ()], "fif", "at least one axis"),
        (Scatter("nd"), [(3,), (), ()], "fif", "need more than 0 axes"),
        (Scatter("nd"), [(3,), (1, 2), (1,)], "fif", "address 2 axes"),
        (Scatter("nd"), [(3, 4), (2, 1), (2,)], "fif", r"shape \[2, 4\]"),
    ],
)
def test_the_rules_of_rank_and_type(layer, shapes, types, message):
    with pytest.raises(ModelError, match=f"'scatter'.*{message}"):
        network_of(layer, *map(np.zeros, shapes, types)).validate()
