"""Quantised arithmetic between transposes: where it moves, and where it must not."""

import numpy as np
import pytest

from tests.support.rewriting import remaining

LAST, FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
STEP = np.float32(0.125)


def residuals(g, scale, order):
    """Each sum is read by the next one too, so that no transpose can be hoisted."""

    def total(a, b):
        return g.QuantizeLinear(
            g.DequantizeLinear(a, scale, axis=3) + g.DequantizeLinear(b, STEP), STEP * 2
        )

    a, b = (g.input(value=g.random.integers(0, 256, (2, 3, 3, 3), np.uint8)) for _ in range(2))
    first = total(a.transpose(*LAST), b.transpose(*order))
    return first.transpose(*FIRST), total(first, a.transpose(*LAST)).transpose(*FIRST)


@pytest.mark.parametrize(
    ("scale", "order", "transposes"),
    [(STEP, LAST, 0), (np.float32([0.5, 1, 2]), LAST, 4), (STEP, (0, 3, 2, 1), 4)],
)
def test_transposes_cancel_across_sums(scale, order, transposes):
    assert remaining(lambda g: residuals(g, scale, order)).count("Transpose") == transposes
