"""Reductions, running totals and rankings, against plain NumPy."""

import numpy as np
import pytest

from lamella import ModelError, layers
from tests.support.layers import assert_same, check_layer, check_replay

X = np.random.default_rng(0).integers(-3, 4, (2, 3, 4)).astype(np.float32)
LARGER = np.zeros((5, 3, 9), np.float32)
MEANINGS = {
    "sum": np.sum,
    "mean": np.mean,
    "product": np.prod,
    "minimum": np.min,
    "maximum": np.max,
}


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("axes", [None, (), (1,), (-1, 0)])
@pytest.mark.parametrize("operation", MEANINGS)
def test_reduce(operation, axes, keep):
    layer, rest = layers.Reduce(operation, keep), [] if axes is None else [np.int64(axes)]
    (y,) = check_layer(layer, X, *rest, has_formula=True)
    assert_same(y, np.asarray(MEANINGS[operation](X, axes, keepdims=keep)))
    check_replay(layer, [X, *rest], [LARGER, *rest])


@pytest.mark.parametrize(
    ("operation", "x", "expected"),
    [
        ("maximum", np.float32([]), -np.inf),
        ("minimum", np.int32([]), 2**31 - 1),
        ("product", np.float32([]), 1),
        ("mean", np.float32([]), np.nan),
        ("mean", np.int32([-(2**31), -(2**31) + 1]), -(2**31) + 1),
        ("mean", np.full(4000, 100, np.float16), 100),
        ("maximum", np.float32([1, np.nan, 2]), np.nan),
        ("maximum", np.array([False, True]), True),
        ("product", np.int64([2**40, 3]), 3 * 2**40),
        ("sum", np.float32(3), 3),
    ],
)
def test_reduce_edges(operation, x, expected):
    (y,) = check_layer(layers.Reduce(operation, keep_dims=False), x)
    assert_same(y, np.array(expected, x.dtype))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (layers.Cumulative(), [2, 5, 9]),
        (layers.Cumulative(exclusive=True), [0, 2, 5]),
        (layers.Cumulative(reverse=True), [9, 7, 4]),
        (layers.Cumulative("product", exclusive=True, reverse=True), [12, 4, 1]),
        (layers.Cumulative("log_sum_exp"), np.log(np.cumsum(np.exp([2, 3, 4])))),
    ],
)
def test_cumulative(layer, expected):
    assert_same(check_layer(layer, np.float32([[2, 3, 4]]), -1)[0], np.float32([expected]))
    check_replay(layer, [X, 2], [LARGER, 2])


@pytest.mark.parametrize(
    ("largest", "last"), [(a, b) for a in (True, False) for b in (True, False)]
)
def test_arg_extreme(largest, last):
    x = np.float32([[1, 5, 1, 5], [0, np.nan, 9, np.nan]])
    layer = layers.ArgExtreme(1, largest, keep_dims=False, last=last)
    assert check_layer(layer, x, has_formula=True)[0].tolist() == [largest + 2 * last, 1 + 2 * last]
    check_replay(layer, [X], [LARGER])


def test_top_k_keeps_ties_in_order_and_extreme_integers_exact():
    x = np.int64([5, -(2**63), 5, 7])
    assert [y.tolist() for y in check_layer(layers.TopK(), x, [3])] == [[7, 5, 5], [3, 0, 2]]
    assert check_layer(layers.TopK(largest=False), x, [2])[1].tolist() == [1, 0]
    check_replay(layers.TopK(), [X, [2]], [LARGER, [7]])


@pytest.mark.parametrize(
    ("layer", "inputs", "message"),
    [
        (layers.Reduce("sum"), [X, [3]], "axis 3"),
        (layers.Reduce("sum"), [X > 0], "bool"),
        (layers.ArgExtreme(), [X[:0]], "empty"),
        (layers.TopK(), [X, [5]], "k is 5"),
        (layers.Cumulative(), [X, [0, 1]], "one number"),
    ],
)
def test_refusals(layer, inputs, message):
    with pytest.raises(ModelError, match=message):
        check_layer(layer, *inputs)
