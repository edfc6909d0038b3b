"""The seeded kernel cases on the GPU back ends, and the cases that only those need."""

import numpy as np
import pytest

from lamella import layers
from lamella.backends.cuda.backend import CUDA
from lamella.backends.opencl.backend import OpenCL
from tests.support import kernel_cases
from tests.support.backends import needs_gpu
from tests.support.cuda_emulator import EmulatedCUDA

HALF_TOLERANCE = 2e-3


CUDAS = [
    pytest.param(EmulatedCUDA, id="emulated", marks=pytest.mark.slow),
    pytest.param(CUDA, id="hardware", marks=[pytest.mark.slow, needs_gpu]),
]
BACKENDS = [pytest.param(OpenCL, id="opencl", marks=pytest.mark.slow), *CUDAS]


class Case(kernel_cases.Case):
    def compare(self, outputs, backend, precision="fp32"):
        """Check against the reference at every size, and return the engine."""
        engine = self.compile(outputs, backends=[backend], precision=precision)
        least = HALF_TOLERANCE * (precision == "fp16")
        self.assert_agrees(engine, self.tolerance and max(self.tolerance, least))
        return engine


def picture(c):
    """A first convolution, whose few channels do not fill a vector."""
    channels, window, stride = c.choose(1, 3, 3, 4), c.choose(3, 7), c.choose(1, 2, 2, 4)
    x = c.input(c.size(1, 2), channels, c.size(7, 30), c.size(7, 30))
    layer = layers.Convolution(stride=stride, pre_padding=window // 2, post_padding=c.between(0, 3))
    return c.epilogue(c.add(layer, x, c.operand(16, channels, window, window), c.values(16)))


def multiplier(c):
    channels = c.choose(3, 8)
    layer = layers.Convolution(groups=channels, pre_padding=1)
    return c.add(layer, c.input(1, channels, c.size(3, 9), 5), c.values(2 * channels, 1, 3, 3))


def heads(c):
    """Attention whose depth the model fixes, as nearly all do."""
    batch, key_heads, depth = c.size(1, 2), c.between(1, 2), c.choose(8, 20, 32, 64)
    count, queries, keys = key_heads * c.between(1, 2), c.size(1, 80), c.size(1, 200)
    inputs = [c.input(batch, count, queries, depth), c.input(batch, key_heads, keys, depth)]
    inputs.append(c.input(batch, key_heads, keys, c.choose(depth, 5, 128)))
    if c.between(0, 2):
        shape = [c.choose(size, 1) for size in (batch, count, queries, keys)]
        numbers = [0, 1, c.choose(-np.inf, -3e38)]
        inputs.append(c.input(*shape, make=lambda *s: c.random.choice(numbers, s)))
    causal, c.tolerance = c.choose("none", "upper_left", "lower_right"), 1e-5
    layer = layers.Attention(c.choose(None, 0.3), causal, c.choose(0, 0, 5), c.choose(True, False))
    return c.add(layer, *inputs)


def long_rows(c):
    """Reductions that a team of threads shares, along memory and across it."""
    shape, c.tolerance = [c.size(1, 3), c.size(200, 700), c.choose(1, 5, 40)], 1e-5
    x = c.input(*shape)
    return c.choose(
        lambda: c.add(layers.Softmax(1, c.choose(True, False)), x),
        lambda: c.add(layers.Normalization(axes=c.choose((1,), (1, 2))), x),
        lambda: c.add(layers.Reduce(c.choose("mean", "maximum")), x, c.choose([1], [0, 1, 2])),
    )()


def scatter(c):
    reduction, rows, count = c.choose(*layers.ScatterReduction), c.size(3, 9), c.size(1, 90)
    dtype, mode = c.choose("float32", "int64", "int8"), c.choose("element", "nd")
    signs = lambda *s: c.random.choice([-1, 1], s)  # noqa: E731
    shape = (count, 3) if mode == "element" else (count, 1)
    indices = c.input(*shape, dtype="int32", make=lambda *s: c.random.integers(-3, 3, s))
    updates = c.input(count, 3, dtype=dtype, make=signs if reduction == "mul" else None)
    c.tolerance = 1e-6 * (reduction == "mean" and dtype == "float32")
    return c.add(
        layers.Scatter(mode, 0, reduction), c.input(rows, 3, dtype=dtype), indices, updates
    )


_SHARED = "convolution residual depthwise pooling matmul attention elementwise reduction movement"
GENERATORS = [getattr(kernel_cases, name) for name in _SHARED.split()]
GENERATORS += [picture, multiplier, heads, long_rows, scatter]


def check(generator, seed, backend, precision):
    case = Case(seed)
    return case.compare(generator(case), backend, precision)
