import numpy as np
import pytest

import lamella
from tests.support.onnx_graph import Graph


@pytest.mark.parametrize(("start", "step", "traced"), [(0, 1, True), (2, 3, True), (0.5, 2, False)])
def test_counting_to_a_size_in_floats_needs_one_plan(start, step, traced):
    g = Graph()
    limit = g.Cast(g.Size(g.input(("length", 5))), to=1)
    engine = lamella.compile(g.model(g.Range(float(start), limit, float(step))))
    for length in (5, 1, 12, 300):
        (y,) = engine.run({"x0": np.zeros(length, "f")}).values()
        np.testing.assert_array_equal(y, np.arange(start, length, step, "f"), strict=True)
    assert (engine.statistics.plans == 1) == traced
