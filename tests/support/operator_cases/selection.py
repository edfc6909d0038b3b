"""NonZero, TopK, ArgExtreme, Unique, Cumulative, Scatter and NGramCount."""

import numpy as np

from lamella import layers

NUMBERS = ("float32", "float32", "float64", "float16", "int8", "uint8", "int32", "uint32", "int64")


def tensor(c, shape, dtype, make):
    """An input that is sometimes read through a transpose."""
    if len(shape) < 2 or c.between(0, 2):
        return c.input(*shape, dtype=dtype, make=make)
    order = c.random.permutation(len(shape)).tolist()
    x = c.input(*(shape[axis] for axis in order), dtype=dtype, make=make)
    return c.add(layers.Transpose(np.argsort(order).tolist()), x)


def nonzero(c):
    rank, share = c.between(1, 3), c.choose(0.01, 0.5, 1)
    shape = [c.size(c.choose(0, 1, 1), (20_000, 150, 30)[rank - 1]) for _ in range(rank)]
    x = tensor(c, shape, c.choose("bool", *NUMBERS), lambda *s: c.random.random(s) < share)
    c.kernel = "nonzero"
    return c.add(layers.NonZero(), x)


def awkward(c, dtype):
    """A maker of values with many ties or with none, in any order, and with the type's extremes."""
    dtype, distinct = np.dtype(dtype), c.choose(1, 3, 100, 10**6)
    if dtype.kind == "f":
        extremes = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], dtype)
    else:
        extremes = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    share, direction = c.choose(0, 0.01, 0.9), c.choose(0, 0, 1, -1)

    def make(*shape):
        x = c.random.integers(distinct, size=shape) - distinct // 2
        x = (x / 16 if dtype.kind == "f" else x).astype(dtype)
        x = np.where(c.random.random(shape) < share, c.random.choice(extremes, shape), x)
        return np.sort(x, None)[::direction].reshape(shape) if direction else x

    return make


def lines(c, least):
    """A shape, and an axis of it with `least` elements or more."""
    longest, other = c.choose((20, 40), (100, 40), (3000, 5), (140_000, 1))
    shape = [c.size(1, other) for _ in range(c.between(0, 2))]
    axis = c.between(0, len(shape))
    shape.insert(axis, c.size(least, least + longest))
    return shape, axis


def top_k(c):
    k, dtype = c.choose(1, 2, 8, 9, 70, 400), c.choose(*NUMBERS)
    shape, axis = lines(c, k) if k < 70 else ([c.size(1, 3), c.size(k, c.choose(k, 90_000))], 1)
    x = tensor(c, shape, dtype, awkward(c, dtype))
    return list(c.network.add(layers.TopK(axis, c.choose(True, False)), x, [k]).outputs)


def whole_sort(c):
    dtype, shape = c.choose(*NUMBERS), [c.size(1, 3), c.size(c.choose(1, 4096), 20_000)]
    x = tensor(c, shape, dtype, awkward(c, dtype))
    k = c.add(layers.Gather(), c.add(layers.Shape(), x), [1])
    k = [shape[1] * 3 // 4] if isinstance(shape[1], int) else k
    return list(c.network.add(layers.TopK(1, c.choose(True, False)), x, k).outputs)


def arg_extreme(c):
    (shape, axis), dtype = lines(c, 1), c.choose(*NUMBERS)
    layer = layers.ArgExtreme(axis, *(c.choose(True, False) for _ in range(3)))
    c.kernel = "arg_extreme"
    return c.add(layer, tensor(c, shape, dtype, awkward(c, dtype)))


def unique(c):
    dtype, shape = c.choose(*NUMBERS), [c.size(1, 12) for _ in range(c.between(0, 2))]
    axis = c.between(0, len(shape))
    shape.insert(axis, c.size(0, c.choose(20, 700, 9000)))
    layer = layers.Unique(c.choose(None, axis, axis), c.choose(True, False))
    c.kernel = "unique"
    return list(c.network.add(layer, tensor(c, shape, dtype, awkward(c, dtype))).outputs)


def cumulative(c):
    operation = c.choose("sum", "sum", "product", "log_sum_exp")
    dtype = c.choose("float32", "float64") if operation == "log_sum_exp" else c.choose(*NUMBERS)
    shape = [c.size(c.choose(0, 1, 1), c.choose(9, 70)) for _ in range(c.between(1, 3))]
    if c.between(0, 2) == 0 and operation == "sum" and dtype != "float16":
        shape = [c.size(1, 2), c.size(60_000, 90_000)]
    c.tolerance = 1e-6 * (operation == "log_sum_exp")
    c.kernel = None if 0 in shape else "cumulative"
    choices = (-1, 1, 1, 2) if operation == "product" and "int" in dtype else (-1, 1)
    x = tensor(c, shape, dtype, lambda *sizes: c.random.choice(choices, sizes))
    layer = layers.Cumulative(operation, c.choose(True, False), c.choose(True, False))
    return c.add(layer, x, np.int64(c.between(-len(shape), len(shape) - 1)))


def scatter(c):
    """Many updates, which often collide."""
    dtype, mode = c.choose("float32", "int8", "int64", "complex64"), c.choose("element", "nd")
    reduction = "none" if dtype == "complex64" else c.choose("none", "none", "add", "max")
    count, size = c.size(c.choose(1, 8192), 20_000), c.choose(5, 30_000)
    before, after = c.choose(([], []), ([], []), ([c.size(1, 3)], []), ([], [c.choose(3, 150)]))
    count = c.size(1, 900) if after else count
    shape = (*before, count, *after) if mode == "element" else (count, 1 + len(before))
    low, high = (-size, size) if mode == "element" or not before else (-1, 1)
    indices = c.input(*shape, dtype="int64", make=lambda *s: c.random.integers(low, high, s))
    updates = c.input(*(shape if mode == "element" else (count, *after)), dtype=dtype)
    data, c.kernel = c.input(*before, size, *after, dtype=dtype), "scatter"
    return c.add(layers.Scatter(mode, len(before), reduction), data, indices, updates)


def n_grams(c):
    dtype, shape = c.choose("int8", "int32", "uint64"), [c.size(1, 3), c.size(0, 60)]
    draws = (c.random.integers(-1, 4, c.between(0, 3)).tolist() for _ in range(c.choose(1, 40)))
    layer, c.kernel = (
        layers.NGramCount([(300,), *map(tuple, draws)], c.choose(0, 2, 999)),
        "n_grams",
    )
    return c.add(layer, tensor(c, shape[c.between(0, 1) :], dtype, c.values))


GENERATORS = [nonzero, top_k, whole_sort, arg_extreme, unique, cumulative, scatter, n_grams]
