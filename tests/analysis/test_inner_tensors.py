"""Any tensor can be asked for, and is right, although fusion would have removed it."""

import numpy as np
import pytest

import lamella
from tests.support.small_models import encoder, every_tensor, residual


@pytest.mark.parametrize(
    ("model", "name", "shape"),
    [
        (residual, "image", (2, 3, 12, 12)),
        pytest.param(encoder, "x", (2, 5, 8), marks=pytest.mark.slow),
    ],
)
def test_each_tensor_beside_the_output_and_all_at_once(model, name, shape):
    inputs = {name: np.random.default_rng(0).normal(size=shape).astype(np.float32)}
    expected = every_tensor(model(), inputs)
    *inner, last = expected
    assert max(len(step.layers) for step in lamella.compile(model()).steps) >= 3
    for names in (*([name, last] for name in inner), inner[:1], list(expected)):
        results = lamella.compile(model(), outputs=names).run(inputs)
        assert list(results) == names
        for name, result in results.items():
            np.testing.assert_allclose(result, expected[name], 1e-4, 2e-5, err_msg=name)
