"""The block shuffles, against slices of each offset."""

import numpy as np
import pytest

from lamella import ModelError, layers
from tests.support.building import assert_close, chain, normal, run
from tests.support.layers import check_layer, check_replay


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("block", [(2,), (2, 3), (3, 1, 2)])
@pytest.mark.parametrize(
    ("pack", "spread", "axis"),
    [(layers.SpaceToBatch, layers.BatchToSpace, 0), (layers.SpaceToDepth, layers.DepthToSpace, 1)],
)
def test_each_offset_is_one_run_of_the_holding_axis(pack, spread, axis, block, layout):
    x = normal(2, 3, *(6,) * len(block))
    parts = [x[..., *map(slice, at, x.shape[2:], block)] for at in np.ndindex(block)]
    y = np.concatenate(parts, axis)
    x, y = (np.moveaxis(a, 1, -1) if layout == "NHWC" else a for a in (x, y))
    assert_close(check_layer(pack(block, layout), x, has_formula=True)[0], y)
    assert_close(check_layer(spread(block, layout), y, has_formula=True)[0], x)


def test_open_sizes_on_generated_kernels():
    check_replay(layers.BatchToSpace(2), [normal(4, 1, 2, 3)], [normal(8, 1, 5, 7)])
    network = chain(("n", 3, "h", "w"), layers.SpaceToDepth(2), layers.BatchToSpace((2, 1)))
    for x in (normal(2, 3, 4, 6), normal(4, 3, 2, 2)):
        assert_close(run(network, x, backends=["cpu"]), run(network, x))


def test_a_size_that_the_block_does_not_divide():
    with pytest.raises(ModelError, match="axis 1 has 6, not a multiple of 4"):
        layers.DepthToSpace(2).run(normal(1, 6, 2, 2))
