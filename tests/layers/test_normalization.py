import numpy as np
import pytest

from lamella import layers
from tests.support.layers import assert_same, check_layer, check_replay
from tests.support.single_node import normal

VECTOR = np.linspace(0.5, 2, 6, dtype=np.float32)
PER_CHANNEL = [
    (layers.BatchNormalization(0.1), [VECTOR, -VECTOR, VECTOR[::-1], VECTOR]),
    (layers.InstanceNormalization(), [VECTOR, -VECTOR]),
    (layers.GroupNormalization(2), [VECTOR, -VECTOR]),
    (layers.GroupNormalization(6), [VECTOR, -VECTOR]),
    (layers.LocalResponseNormalization(3, alpha=0.5), []),
    (layers.LocalResponseNormalization(4, alpha=0.5), []),
]
CASES = [
    *PER_CHANNEL,
    (layers.Normalization(), []),
    (layers.Normalization("rms", (1, 3)), [VECTOR[:, None, None]]),
    (layers.Normalization(axes=(-1, -2)), [normal(3, 1, 1, 1, 1), VECTOR[:1]]),
    (layers.Softmax(), []),
    (layers.Softmax(1, log=True), []),
]


@pytest.mark.parametrize(("layer", "others"), CASES)
def test_formula_and_shape_rule_agree_with_forward(layer, others):
    for x in (normal(2, 6, 3, 5), normal(2, 6, 3, 5, dtype=np.float16), normal(2, 6, 0, 5)):
        check_layer(layer, x, *others, has_formula=True)
    check_replay(layer, [normal(2, 6, 3, 5), *others], [normal(1, 6, 4, 1), *others])


@pytest.mark.parametrize(("layer", "others"), PER_CHANNEL)
def test_channels_last_is_the_same_computation(layer, others):
    x, last = normal(2, 6, 3, 5), layer.clone()
    last.layout = "NHWC"
    (y,) = check_layer(last, np.moveaxis(x, 1, -1), *others)
    assert_same(np.moveaxis(y, -1, 1), check_layer(layer, x, *others)[0])


def test_an_even_response_window_reaches_further_up():
    layer = layers.LocalResponseNormalization(2, alpha=2.0, beta=1.0, bias=0.0)
    assert_same(check_layer(layer, [[1.0, 2.0, 3.0]])[0], np.array([[1 / 5, 2 / 13, 3 / 9]]))


def test_variance_survives_a_large_mean():
    x = np.array([-1, 1, -1, 1], np.float32)
    assert_same(check_layer(layers.Normalization(epsilon=0.0), x + 30000)[0], x)


def test_softmax_of_extreme_rows():
    x = np.array([[1e4, 1e4], [0, -np.inf], [-np.inf, -np.inf]], np.float32)
    expected = np.array([[0.5, 0.5], [1, 0], [np.nan, np.nan]], np.float32)
    assert_same(check_layer(layers.Softmax(), x)[0], expected)
    assert_same(np.exp(check_layer(layers.Softmax(log=True), x)[0]), expected)


def test_log_softmax_keeps_a_tiny_logarithm():
    (y,) = check_layer(layers.Softmax(log=True), np.array([0, -30], np.float32))
    np.testing.assert_allclose(y[0], -np.exp(-30), rtol=1e-6)
