"""Suppression, pooling of regions, and sampling."""

from functools import partial

import numpy as np

from lamella import layers


def _strided(c, *shape, make=None, dtype="float32"):
    """An input, which is often a transposed view."""
    order = c.random.permutation(len(shape)) if c.between(0, 1) else np.arange(len(shape))
    back, make = np.argsort(order), make or c.values
    x = c.input(
        *(shape[n] for n in order),
        dtype=dtype,
        make=lambda *sizes: make(*(sizes[n] for n in back)).transpose(order),
    )
    return c.add(layers.Transpose(back.tolist()), x)


def _spoiled(c, x):
    """Sometimes with a few values that are not finite."""
    rare = c.random.random(x.shape) < c.choose(0, 0, 0.02)
    return np.where(rare, c.random.choice([np.nan, np.inf, -np.inf, -0.0], x.shape), x)


def _boxes(c, *shape):
    """On a coarse lattice, so that overlaps often equal their threshold. Some are inside out."""
    low = c.random.integers(0, c.choose(10, 200), (*shape[:-1], 2))
    return _spoiled(c, np.concatenate([low, low + c.random.integers(-1, 9, low.shape)], -1))


def _scores(c, *shape):
    return _spoiled(c, c.random.integers(-8, 64, shape) / 64)


def suppression(c):
    images, count = c.size(1, 2), c.choose(c.size(0, 40), c.size(600, 2500))
    dtype = c.choose("float32", "float32", "float16", "float64")
    boxes = _strided(c, images, count, 4, make=lambda *s: _boxes(c, *s), dtype=dtype)
    scores = _strided(
        c, images, c.size(1, c.choose(1, 3)), count, make=lambda *s: _scores(c, *s), dtype=dtype
    )
    limits = [np.array(c.choose(-1, 3, 50, 2**63 - 1, 2**63 - 1))]
    limits += [np.float32(c.choose(0, 0.25, 0.5, 0.5, 1)), np.float32(c.choose(-1, 0, 0.5))]
    if c.between(0, 1):
        limits = [c.input(dtype=x.dtype, make=lambda x=x: np.array(x)) for x in limits]
    c.kernel = "suppression"
    layer = layers.NonMaxSuppression(c.choose(False, True))
    return c.add(layer, boxes, scores, *limits[: c.between(2, 3)])


def detections(c):
    images, count, classes = c.size(1, 3), c.size(1, 300), c.between(1, 11)
    strided = partial(_strided, c, dtype=c.choose("float32", "float32", "float64"))
    scores = strided(images, count, classes + 1, make=lambda *s: _scores(c, *s))
    kinds = c.choose(1, classes + 1)
    corners = strided(images, count, kinds, 4, make=lambda *s: _boxes(c, *s))
    best = layers.BestDetections(
        c.choose(None, 5, 700),
        c.choose(None, 2, 90),
        c.choose(0, 0.5),
        c.choose(0.25, 0.75),
        c.choose(None, -1, 0, 1),
        c.choose(False, True),
        c.choose(1, 0.75),
    )
    encodings = strided(images, count, c.choose(4, 6))
    anchors = strided(count, 4, make=lambda *s: c.random.uniform(1, 9, s))
    post = layers.DetectionPostProcess(
        c.choose(1, 10, 60),
        c.choose(0, 0.5),
        c.choose(0.1, 0.45),
        class_count=c.choose(None, classes + 1),
        classes_per_detection=c.between(1, 3),
        detections_per_class=c.choose(2, 100),
        regular=c.choose(False, True),
    )
    c.kernel, c.tolerance = "post_process", 1e-6
    outputs = c.network.add(post, encodings, scores, anchors).outputs
    return [c.add(best, corners, scores), *outputs]


def regions(c):
    images, count = c.between(1, 2), c.size(0, 6)
    channels, dtype = c.choose(1, 3, 20, 37, 70, 290), c.choose("float32", "float32", "float64")
    shape, last = (images, channels, c.size(1, 20), c.size(1, 30)), c.choose(False, True)
    order = (0, 2, 3, 1) if last else range(4)
    x = c.input(*(shape[n] for n in order), dtype=dtype)
    x = c.add(layers.Transpose(np.argsort(order).tolist()), x)

    def corners(count, _):
        low = c.random.uniform(-6, 25, (count, 2))
        high = low + c.random.uniform(-3, 25, low.shape)
        return np.hstack([low, high]) * c.random.choice([1] * 9 + [300], (count, 4))

    boxes = _strided(c, count, 4, make=corners, dtype=dtype)
    samples = c.input(count, dtype="int32", make=lambda n: c.random.integers(-images, images, n))
    bins, scale = (c.between(1, 7), c.between(1, 7)), c.choose(1, 0.5)
    kind, ratio = c.choose("average", "average", "max"), c.between(0, 3)
    align = layers.RoiAlign(bins, scale, kind, ratio, c.choose(False, True))
    y = c.add(c.choose(align, align, layers.RoiPooling(bins, scale)), x, boxes, samples)
    c.kernel, c.tolerance = "roi_", 1e-5
    return c.add(layers.Pooling("max", 1), y) if c.between(0, 2) == 0 else y


def deformable(c):
    rank, groups, moved = c.choose(1, 2, 2, 3), c.choose(1, 1, 2), c.choose(1, 1, 3)
    window = [c.between(1, 3) for _ in range(rank)]
    channels = groups * moved * c.choose(1, 4, 21, 100)
    dilation, stride = c.between(1, 2), c.choose(1, 1, 2)
    reach = [(w - 1) * dilation for w in window]
    layer = layers.DeformableConvolution(
        stride=stride,
        dilation=dilation,
        pre_padding=[r // 2 for r in reach],
        post_padding=[r - r // 2 for r in reach],
        groups=groups,
        offset_groups=moved,
    )
    pick, batch = c.size if stride == 1 else c.between, c.size(1, 2)
    spatial = [pick(1, (120, 13, 5)[rank - 1]) for _ in window]
    output = spatial if stride == 1 else [-(-size // stride) for size in spatial]
    taps = moved * int(np.prod(window))
    inputs = [
        _strided(c, batch, channels, *spatial),
        c.operand(groups * c.choose(1, 7, 40), channels // groups, *window),
        _strided(c, batch, taps * rank, *output, make=lambda *s: _spoiled(c, c.values(*s) * 0.75)),
        _strided(c, batch, taps, *output),
    ]
    c.kernel, c.tolerance = "deformable", 1e-6
    return c.add(layer, *inputs[: c.between(3, 4)])


def grid_sample(c):
    rank, batch = c.choose(1, 2, 2, 3), c.size(1, 2)
    mode = c.choose("nearest", "linear", "linear", "cubic" if rank < 3 else "linear")
    layer = layers.GridSample(
        mode, c.choose("zeros", "border", "reflection"), c.choose("edges", "centres")
    )
    x = _strided(c, batch, c.choose(1, 3, 11, 19), *(c.size(1, 9) for _ in range(rank)))
    points = [c.size(1, (300, 17, 6)[rank - 1]) for _ in range(rank)]
    grid = _strided(
        c, batch, *points, rank, make=lambda *s: _spoiled(c, c.random.integers(-40, 41, s) / 16)
    )
    c.kernel, c.tolerance = "grid_sample", 1e-5
    return c.add(layer, x, grid)


GENERATORS = [suppression, detections, regions, deformable, grid_sample]
