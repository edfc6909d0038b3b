"""Gathers and scatters."""

import numpy as np
import pytest

from lamella import InputError, ModelError, layers
from tests.support.layers import assert_same, check_layer, check_replay

X = np.arange(24).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("layer", "indices", "expected"),
    [
        (layers.Gather(1), -1, X[:, 2]),
        (layers.Gather(-1), [[0, -2], [3, 3]], X[..., [[0, 2], [3, 3]]]),
        (layers.Gather(), np.int32([]), X[:0]),
        (layers.GatherElements(2), [[[1, -1], [0, 0]]], [[[1, 3], [4, 4]]]),
        (layers.GatherND(), [[1, -1], [0, 0]], X[[1, 0], [2, 0]]),
        (layers.GatherND(), [1, 2, 3], 23),
        (layers.GatherND(1), [[2], [0]], X[[0, 1], [2, 0]]),
        (layers.GatherND(), np.zeros((2, 0), np.int64), [X, X]),
    ],
)
def test_gathers(layer, indices, expected):
    assert_same(check_layer(layer, X, indices, has_formula=True)[0], np.array(expected))


def test_gathers_replay():
    check_replay(layers.Gather(1), [X, 2], [np.zeros((5, 7, 4), np.int64), 6])
    check_replay(layers.GatherElements(1), [X, X % 3], [np.zeros((5, 7, 4), np.int64)] * 2)


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("none", 4), ("add", 10), ("mul", 24), ("min", 1), ("max", 4), ("mean", 2)],
)
@pytest.mark.parametrize(("mode", "indices"), [("element", [1, -2, 1]), ("nd", [[1], [-2], [1]])])
def test_scatters_to_one_place(mode, indices, reduction, expected):
    (y,) = check_layer(layers.Scatter(mode, reduction=reduction), [0, 1, 9], indices, [2, 3, 4])
    assert y.tolist() == [0, expected, 9]


def test_scatter_of_slices():
    (y,) = check_layer(layers.Scatter("nd"), X, [[1, 0]], [[9, 9, 9, 9]])
    assert_same(y, np.where(X // 4 == 3, 9, X))


@pytest.mark.parametrize("index", [2, -3, 2**40])
def test_an_index_out_of_range(index):
    for layer, inputs in [
        (layers.Gather(), [[index]]),
        (layers.GatherElements(), [[[[index]]]]),
        (layers.GatherND(), [[index]]),
        (layers.Scatter(), [[[[index]]], [[[0]]]]),
        (layers.Scatter("nd"), [[index, 0, 0], 0]),
    ]:
        with pytest.raises(InputError, match=f"index {index} is out of range"):
            check_layer(layer, X, *inputs)


@pytest.mark.parametrize(
    ("layer", "inputs", "message"),
    [
        (layers.Gather(3), [0], "axis 3"),
        (layers.Gather(), [0.0], "integers"),
        (layers.GatherElements(), [[0]], "rank"),
        (layers.GatherElements(), [np.zeros((1, 4, 1), int)], "no larger"),
        (layers.GatherND(), [[0, 0, 0, 0]], "address 4 axes"),
        (layers.Scatter("nd"), [[0], [1]], "the updates"),
    ],
)
def test_refusals(layer, inputs, message):
    with pytest.raises(ModelError, match=message):
        check_layer(layer, X, *inputs)
