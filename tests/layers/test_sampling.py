import numpy as np
import pytest

from lamella import layers
from lamella.layers.sampling import Border
from tests.support.layers import check_layer, check_replay
from tests.support.single_node import normal


@pytest.mark.parametrize("mode", layers.Interpolation)
@pytest.mark.parametrize("border", Border)
def test_wild_coordinates_stay_within_the_data(mode, border):
    wild = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 0])
    grid = np.stack(np.meshgrid(wild, wild), axis=-1)[None]
    for x in (np.ones((1, 2, 3, 4), np.float32), np.ones((1, 2, 1, 1), np.float32)):
        (y,) = check_layer(layers.GridSample(mode, border, "centres"), x, grid, has_formula=True)
        far = y[0, :, 3:5, 3:5]
        np.testing.assert_allclose(far, border != "zeros" or x.size == 2, atol=1e-6)


def test_one_plan_serves_other_sizes():
    first, second = (
        [normal(2, 3, 4, 5), normal(2, 6, 7, 2)],
        [normal(1, 3, 1, 9), normal(1, 2, 1, 2)],
    )
    check_replay(layers.GridSample(border="reflection"), first, second)


def test_no_boxes_give_no_maps():
    for layer in (layers.RoiAlign(2), layers.RoiPooling(2)):
        (y,) = check_layer(layer, normal(1, 3, 4, 4), normal(0, 4), np.zeros(0, np.int64))
        assert y.shape == (0, 3, 2, 2)
