"""Resizing, pooling along the width, col2im and Fourier transforms."""

import math

import numpy as np

from lamella import layers
from lamella.layers.resize import Coordinates
from tests.support.kernel_cases import window_of


def resize_by_tables(c):
    rank, dtype = (
        c.choose(1, 2, 3, 4, 4),
        c.choose("float32", "float32", "float64", "uint8", "int32"),
    )
    shape = [c.size(1, c.choose(4, 40 if rank < 4 else 20)) for _ in range(rank)]
    axes = c.random.permutation(rank)[: c.between(1, 3)].tolist()
    layer = layers.Resize(c.choose("linear", "cubic", "nearest"), c.choose(*Coordinates), axes=axes)
    layer.antialias, layer.exclude_outside = c.choose(True, False), c.choose(True, False)
    layer.extrapolation_value = 7.0
    x = c.input(*shape, dtype=dtype, make=lambda *s: c.random.integers(0, 256, s))
    if c.choose(True, False):
        x = c.add(layers.Transpose(c.random.permutation(rank).tolist()), x)
    if layer.mode != "nearest" and layer.antialias:
        target = np.array([c.between(1, 30) for _ in axes])
    else:
        target = c.input(len(axes), make=lambda n: c.random.choice([0.375, 0.75, 2, 2.25], n))
    ends = [c.input(2 * len(axes), make=lambda n: c.random.integers(-1, 12, n) / 10)]
    c.tolerance, c.scale = 1 / 255 if "int" in dtype else 2e-6, 256
    if not layer.crops:
        return [c.add(layer, x, target), ends[0]]
    return c.add(layer, x, target, *ends)


def _with_ties(c, dtype):
    special = (
        [np.nan, -np.inf, -0.0] if "float" in dtype else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    )
    values = np.array([*special, *[0, 1, 2, 3] * 5], dtype)
    return lambda *shape: c.random.choice(values, shape)


def _planes(c, dtype, layout="NCHW"):
    """An input of few channels, at times wider than one unit of work, and a window that fits it."""
    rank = c.choose(1, 2, 2, 3)
    window, attributes, spatial = window_of(c, rank, (15, 9, 3)[rank - 1])
    attributes["layout"], attributes["stride"][-1] = layout, c.choose(1, 1, 2, 3, 4, 7)
    spatial[-1] = c.size(30, c.choose(70, 300, 5000 if rank == 1 else 40))
    shape = layers.Layout(layout).arrange(c.size(1, 2), c.between(1, 3), spatial)
    return c.input(*shape, dtype=dtype, make=_with_ties(c, dtype)), window, attributes


def pooling_of_planes(c):
    kind, dtype = c.choose(*[("max", "float32"), ("average", "float32")] * 2, ("max", "int8"))
    x, window, attributes = _planes(c, dtype, c.choose("NCHW", "NCHW", "NHWC"))
    c.tolerance = 0 if kind == "max" else 1e-6
    y = c.add(layers.Pooling(kind, window, 0, c.choose(True, False), **attributes), x)
    return c.epilogue(y) if dtype == "float32" else y


def pooling_indices(c):
    x, window, attributes = _planes(c, c.choose("float32", "float32", "float64", "uint8", "uint32"))
    c.kernel = "pooling_indices"
    return c.add(layers.PoolingIndices(window, c.choose(True, False), **attributes), x)


def columns_to_image(c):
    window, attributes, _ = window_of(c, c.choose(1, 2, 2, 3), 4)
    attributes["layout"], attributes["stride"][-1] = "NCHW", c.choose(1, 1, 2, 3, 4, 7, 65, 10**9)
    layer, c.kernel = layers.ColumnsToImage(**attributes), "columns_to_image"
    image = [*(c.between(7, 9) for _ in window[1:]), c.between(7, 90)]
    windows = math.prod(axis.output for axis in layer.geometry((1, 1, *image), window))
    shape = c.size(1, 2), c.between(1, 3) * math.prod(window), windows
    x = c.input(*shape, dtype=c.choose("float32", "float32", "float64", "int32"))
    return c.add(layer, x, np.array(image), np.array(window))


def fourier(c):
    length = c.choose(1, 2, 13, 16, 97, 210, 400, 1009, 9000, c.size(1, 80), c.size(4000, 4200))
    dtype, c.kernel = c.choose("float32", "float32", "float64"), "fourier"
    c.tolerance = 3e-6 if dtype == "float32" else 1e-14
    inverse, one_sided = c.choose(True, False), c.choose(True, False)
    parts = 1 + inverse if one_sided else c.between(1, 2)
    if isinstance(length, int) and not inverse and c.choose(True, False):
        x = c.input(c.size(1, 2), c.size(length - 1, length + 40), parts, dtype=dtype)
        window = [c.input(length, dtype=dtype)] * c.between(0, 1)
        return c.add(layers.ShortTimeFourier(one_sided), x, c.between(1, 9), length, *window)
    batch = [c.choose(1, 3, c.size(1, 5)) for _ in range(c.between(0, 2))]
    axis = c.between(0, len(batch))
    x = c.input(*batch[:axis], length, *batch[axis:], parts, dtype=dtype)
    cut = c.between(1, 2 * (length if isinstance(length, int) else 40))
    return c.add(
        layers.Fourier(inverse, one_sided),
        x,
        axis,
        *[cut][: (inverse and one_sided) or c.between(0, 2) == 0],
    )


GENERATORS = [resize_by_tables, pooling_of_planes, pooling_indices, columns_to_image, fourier]
