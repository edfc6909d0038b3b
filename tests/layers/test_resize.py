import itertools

import numpy as np
import pytest

from lamella import layers
from lamella.formula.expression import INDEX, Axis, Load, Tensor
from lamella.graph import TensorDescription
from lamella.layers.resize import Coordinates, Rounding
from tests.support.layers import check_layer, check_replay
from tests.support.single_node import normal

X = normal(2, 3, 5, 7)
TARGETS = [np.float32([1, 1, 2, 0.6]), np.float32([1, 1, np.pi, 0.2]), np.array([2, 3, 1, 10])]
REGION = np.float32([0, 0, 0.1, -0.3, 1, 1, np.e / 2, 0.8])
STYLES = [
    *({"rounding": rounding} for rounding in Rounding),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": True},
]


@pytest.mark.parametrize(("coordinates", "style"), list(itertools.product(Coordinates, STYLES)))
def test_formula_agrees_with_forward(coordinates, style):
    layer = layers.Resize(coordinates=coordinates, extrapolation_value=7.0, **style)
    region = [REGION] if coordinates == Coordinates.TF_CROP_AND_RESIZE else []
    for target in TARGETS:
        check_layer(layer, X, target, *region, has_formula=True)


@pytest.mark.parametrize("coordinates", [c for c in Coordinates if "crop" not in c])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_one_plan_serves_other_sizes(coordinates, mode):
    layer, other = layers.Resize(mode, coordinates), normal(1, 3, 9, 4)
    check_replay(layer, [X, TARGETS[0]], [other, TARGETS[0]])
    check_replay(layer, [X, [2, 3, 8, 7]], [other, [1, 3, 1, 11]])


def test_untouched_axes_keep_their_index():
    described = [TensorDescription.of(value) for value in (X, TARGETS[0])]
    (y,) = layers.Resize("linear").formula([Tensor.stored(X, X.shape, X.dtype)], described)
    axes = [Axis(INDEX, size) for size in y.shape]
    loads = [node for node in y[axes].walk() if isinstance(node, Load)]
    assert [load.indices[:2] for load in loads] == [tuple(axes[:2])] * 4


def test_a_scale_means_the_fraction_that_it_was_rounded_from():
    layer = layers.Resize(coordinates="asymmetric", rounding="floor")
    (y,) = check_layer(layer, np.arange(20), np.float32([0.6]))
    assert y.tolist() == [index * 5 // 3 for index in range(12)]


def test_integers_are_rounded_and_saturate():
    (y,) = check_layer(layers.Resize("cubic"), np.uint8([0, 0, 255, 255]), [8], has_formula=False)
    assert y.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


def test_empty_tensors_pass():
    assert check_layer(layers.Resize("linear"), X[:0], TARGETS[0])[0].shape == (0, 3, 10, 4)
    assert check_layer(layers.Resize(), X[:, :, :0], TARGETS[0])[0].shape == (2, 3, 0, 4)
