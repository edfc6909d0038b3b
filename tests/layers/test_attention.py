import numpy as np
import pytest

from lamella import layers
from tests.support.layers import assert_same, check_layer, check_replay
from tests.support.single_node import normal


@pytest.mark.parametrize(
    ("layer", "keys", "expected"),
    [
        (layers.Attention(), 3, [1, 1]),
        (layers.Attention(causal="upper_left"), 3, [0, 0.5]),
        (layers.Attention(causal="lower_right"), 3, [0.5, 1]),
        (layers.Attention(causal="lower_right"), 1, [np.nan, 0]),
        (layers.Attention(causal="lower_right", zero_masked_rows=True), 1, [0, 0]),
        (layers.Attention(), 0, [0, 0]),
    ],
)
def test_equal_scores_average_the_visible_values(layer, keys, expected):
    values = np.arange(float(keys)).reshape(1, 1, keys, 1)
    (y,) = check_layer(layer, np.zeros((1, 1, 2, 4)), np.ones((1, 1, keys, 4)), values)
    assert_same(y.ravel(), np.array(expected, float))


def test_one_plan_serves_the_prompt_and_each_token():
    def inputs(batch, queries, keys):
        cache = normal(batch, 2, keys, 8)
        return [normal(batch, 4, queries, 8), cache, cache, normal(batch, 1, queries, keys)]

    check_replay(layers.Attention(), inputs(1, 1, 6), inputs(3, 5, 5))
