import numpy as np
import pytest

from lamella import ModelError, layers
from tests.support.layers import assert_same, check_layer, check_replay
from tests.support.single_node import normal

ZERO = np.float32(0)


def inputs(layer, x, *states):
    rows = layer.gate_count * 4
    return [
        x,
        normal(1, rows, 3),
        normal(1, rows, 4),
        ZERO,
        *(states or [ZERO] * layer.state_count),
    ]


@pytest.mark.parametrize("kind", layers.RecurrentKind)
@pytest.mark.parametrize("cut", [0, 2, 5])
def test_a_sequence_can_be_run_in_parts(kind, cut):
    layer, x = layers.Recurrent(kind), normal(5, 2, 3)
    whole, *last = check_layer(layer, *inputs(layer, x))
    head, *states = check_layer(layer, *inputs(layer, x[:cut]))
    tail, *states = check_layer(layer, *inputs(layer, x[cut:], *states))
    assert_same(np.concatenate([head, tail]), whole)
    assert_same(np.array(states), np.array(last))


def test_one_plan_serves_other_sizes():
    layer = layers.Recurrent("lstm")
    check_replay(layer, inputs(layer, normal(5, 1, 3)), inputs(layer, normal(1, 2, 3)))


def test_a_missing_state_is_named():
    layer = layers.Recurrent("lstm")
    with pytest.raises(ModelError, match="takes 6 inputs"):
        check_layer(layer, *inputs(layer, normal(5, 1, 3), ZERO))
