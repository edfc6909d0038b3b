"""The back ends that the shared suite runs on. A new back end adds its rows to `ROWS`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

import lamella
from lamella.backends import CUDA
from tests.support.cuda_emulator import EmulatedCUDA

needs_gpu = pytest.mark.skipif(CUDA().unavailable() is not None, reason="needs an NVIDIA GPU")


@dataclass(frozen=True)
class Row:
    """One back end in one configuration."""

    id: str
    name: str  # As its steps spell it.
    make: Callable | None = None  # Builds the back end's object, if its name will not do.
    precision: str = "fp32"
    tolerance: float = 2e-5  # As a share of the largest output.
    marks: tuple = (pytest.mark.slow,)

    def compile(self, model, *, fallback=False, **options):
        """An engine on this back end alone or, with `fallback`, followed by the reference."""
        backends = [self.name if self.make is None else self.make()]
        backends += ["reference"] * (fallback and self.name != "reference")
        return lamella.compile(model, backends=backends, precision=self.precision, **options)

    def check(self, model, feeds, oracle, **options):
        """Every step is this back end's, and on each feed the results are the oracle's."""
        engine = self.compile(model, **options)
        for feed in feeds:
            results = list(engine.run(feed).values())
            assert {step.backend for step in engine.steps} == {self.name}, engine.steps
            for actual, expected in zip(results, oracle(feed), strict=True):
                self.assert_close(actual, expected)
        return engine

    def assert_close(self, actual, expected):
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected, strict=True)
            return
        slack = self.tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=slack, strict=True)


ROWS = [
    Row("reference", "reference", marks=()),
    Row("cpu", "cpu", marks=()),
    Row("opencl", "opencl"),
    Row("halide", "halide"),
    Row("openvino", "openvino"),
    Row("cuda_emulated", "cuda", EmulatedCUDA),
    Row("cuda_emulated_fp16", "cuda", EmulatedCUDA, "fp16", 4e-3),
    Row("cuda_hardware", "cuda", marks=(pytest.mark.slow, needs_gpu)),
    Row("cuda_hardware_fp16", "cuda", None, "fp16", 4e-3, (pytest.mark.slow, needs_gpu)),
]


def parameters(rows):
    return [pytest.param(row, id=row.id, marks=row.marks) for row in rows]
