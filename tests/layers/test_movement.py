"""The layers that reshape, move, join and pad, against plain NumPy."""

import itertools

import numpy as np
import pytest

from lamella import ModelError, layers
from tests.support.layers import assert_same, check_layer, check_replay

ENDLESS = 2**63 - 1
NONE = np.int64([])


def count(*shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


# A layer, the inputs after x, and the meaning. x is [n, 3, w].
CASES = [
    (layers.Identity(), lambda x: [], lambda x: x),
    (layers.Reshape(), lambda x: [[0, -1]], lambda x: x.reshape(len(x), -1)),
    (layers.Reshape(), lambda x: [[-1, 1, len(x)]], lambda x: x.reshape(-1, 1, len(x))),
    (layers.Flatten(-1), lambda x: [], lambda x: x.reshape(-1, x.shape[-1])),
    (layers.Flatten(0), lambda x: [], lambda x: x.reshape(1, -1)),
    (layers.Unsqueeze(), lambda x: [[-1, 1]], lambda x: x[:, None, ..., None]),
    (layers.Transpose(), lambda x: [], lambda x: x.T),
    (layers.Transpose((1, 2, 0)), lambda x: [], lambda x: x.transpose(1, 2, 0)),
    (layers.Relabel("i...j", "j...i"), lambda x: [], lambda x: x.T),
    (layers.Slice(), lambda x: [[1], [ENDLESS], [-1], [2]], lambda x: x[..., 1::2]),
    (layers.Slice(), lambda x: [[-1], [-ENDLESS], [2], [-3]], lambda x: x[..., ::-3]),
    (layers.Slice(), lambda x: [[0, 1], [len(x) - 1, 9]], lambda x: x[:-1, 1:]),
    (layers.Expand(), lambda x: [[2, 1, 1, 1]], lambda x: np.stack((x, x))),
    (layers.Tile(), lambda x: [[1, 2, 3]], lambda x: np.tile(x, (1, 2, 3))),
    (layers.Concat(-1), lambda x: [x, x[..., :0], -x], lambda x: np.concatenate((x, x, -x), -1)),
    (layers.Split(1, 2), lambda x: [], lambda x: [x[:, :2], x[:, 2:]]),
    (layers.Split(0, 2), lambda x: [[1, len(x) - 1]], lambda x: [x[:1], x[1:]]),
    (layers.Pad(), lambda x: [[1, -1], 7, [2]], lambda x: np.insert(x[..., :-1], 0, 7, 2)),
    (layers.Pad("reflect"), lambda x: [[1] * 6], lambda x: np.pad(x, 1, "reflect")),
    (layers.Shape(-2), lambda x: [], lambda x: np.array(x.shape[1:])),
]


@pytest.mark.parametrize(("layer", "rest", "meaning"), CASES)
def test_meaning_and_replay(layer, rest, meaning):
    x, other = count(2, 3, 4), count(5, 3, 9)
    expected = meaning(x)
    outputs = check_layer(layer, x, *rest(x), has_formula=True)
    for pair in zip(outputs, expected if isinstance(expected, list) else [expected], strict=True):
        assert_same(*pair)
    check_replay(layer, [x, *rest(x)], [other, *rest(other)])


@pytest.mark.parametrize(
    ("layer", "inputs", "shape"),
    [
        (layers.Reshape(), [count(1, 1), NONE], ()),
        (layers.Reshape(), [count(0, 3, 2), [0, -1]], (0, 6)),
        (layers.Reshape(allow_zero=True), [count(3, 0), [0, 5]], (0, 5)),
        (layers.Squeeze(), [count(1, 2, 1)], (2,)),
        (layers.Squeeze(), [count(1, 2, 1), NONE], (1, 2, 1)),
        (layers.Transpose(), [count()], ()),
        (layers.Expand(), [count(), [0, 2]], (0, 2)),
        (layers.Tile(), [count(2, 0), [0, 2]], (0, 0)),
        (layers.Slice(), [count(0), [-1], [-ENDLESS], [0], [-1]], (0,)),
        (layers.Slice(), [count(4), [1], [4], [0], [ENDLESS]], (1,)),
        (layers.Pad(), [count(0, 2), [1, 0, 1, 0]], (2, 2)),
        (layers.Pad(), [count(2), [-3, 4]], (3,)),
        (layers.Relabel("iji", "ji"), [count(3, 2, 3)], (2, 3)),
        (layers.Range(), [5, 5, 1], (0,)),
        (layers.Range(), [10, 3, -3], (3,)),
        (layers.Range(), np.float16([0, 1, 0.3]), (4,)),
    ],
)
def test_edges(layer, inputs, shape):
    assert check_layer(layer, *inputs)[0].shape == shape


def test_range_replays():
    check_replay(layers.Range(), [2, 9, 2], [3, 20, 2])


def test_slices_are_pythons():
    x = count(5)
    for start, end, step in itertools.product(range(-5, 7), range(-7, 7), (-2, -1, 1, 3)):
        (y,) = check_layer(layers.Slice(), x, [start], [end], [0], [step])
        assert y.tolist() == x[start:end:step].tolist()


@pytest.mark.parametrize("mode", list(layers.PadMode))
def test_pads_wider_than_the_input(mode):
    for size, pre, post in itertools.product((1, 2, 4), (0, 1, 7), (0, 3, 9)):
        (y,) = check_layer(layers.Pad(mode), count(size), [pre, post])
        assert_same(y, np.pad(count(size), (pre, post), str(mode)))


@pytest.mark.parametrize(
    ("layer", "inputs", "message"),
    [
        (layers.Reshape(), [count(6), [4, -1]], "6 elements cannot"),
        (layers.Reshape(), [count(6), [-1, -1]], "only one"),
        (layers.Reshape(), [count(6), [6, 0]], "missing"),
        (layers.Reshape(), [count(6), [6.0]], "integers"),
        (layers.Squeeze(), [count(2), [0]], "not 1"),
        (layers.Unsqueeze(), [count(2), [0, 0]], "twice"),
        (layers.Transpose((0, 0)), [count(2, 2)], "not a permutation"),
        (layers.Slice(), [count(2), [0], [1], [0], [0]], "step"),
        (layers.Slice(), [count(2), [0, 0], [1]], "one length"),
        (layers.Expand(), [count(2), [3]], "broadcast"),
        (layers.Tile(), [count(2), [-1]], "from 0 up"),
        (layers.Concat(0), [count(2, 2), count(2, 3)], "input 1"),
        (layers.Concat(0), [count(2), np.ones(2)], "one type"),
        (layers.Split(0, 2), [count(4), [1, 2]], "does not split"),
        (layers.Pad(), [count(2), [-2, -1]], "crop more"),
        (layers.Pad("edge"), [count(0), [1, 0]], "nothing to repeat"),
        (layers.Range(), [0, 5, 0], "step"),
    ],
)
def test_refusals(layer, inputs, message):
    with pytest.raises(ModelError, match=message):
        check_layer(layer, *inputs)
