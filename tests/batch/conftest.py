"""A folder with a model, and arrays whose results are known."""

import numpy as np
import onnx
import pytest

from tests.support.small_models import parse


class Job:
    """Item n holds the number n, and the model doubles it."""

    def __init__(self, folder):
        self.model, self.inputs, self.out = folder / "double.onnx", folder / "in", folder / "out"
        onnx.save(parse("(float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }"), self.model)
        self.inputs.mkdir()
        self.arguments = self.model, self.inputs, self.out

    def fill(self, count):
        for number in range(count):
            np.save(self.inputs / f"{number}.npy", np.full((1, 4), number, np.float32))

    def results(self):
        """The value of each result, by its name."""
        found = {}
        for path in self.out.rglob("*.npz"):
            with np.load(path) as arrays:
                found[path.relative_to(self.out).as_posix()] = arrays["y"].mean()
        return found

    def check(self, count):
        assert self.results() == {f"{number}.npy.npz": 2 * number for number in range(count)}


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
