"""Operators that several formats have, composed from layers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lamella import layers
from lamella.formats.construction import ENDLESS, NUMPY_AXES, Builder, Operand
from lamella.graph import OutputSlot, constant_value
from lamella.layers import Layout, PaddingMode
from lamella.layers.rules import require
from lamella.layers.sampling import Border, GridUnits


class SliceMasks(NamedTuple):
    """For each mask of a strided slice, the entries that it marks."""

    begin: set[int]
    end: set[int]
    ellipsis: set[int]
    new_axis: set[int]
    shrink_axis: set[int]


def strided_slice(
    build: Builder, x: OutputSlot, bounds: Sequence[Operand], count: int, masks: SliceMasks
) -> OutputSlot:
    """NumPy's indexing. `bounds` are the begins, ends and strides of its `count` entries."""
    require(0 <= count <= NUMPY_AXES, f"a slice cannot have {count} entries")
    ellipsis = min(masks.ellipsis & set(range(count)), default=count)
    axis_of = {i: i if i < ellipsis else i - count for i in range(count) if i != ellipsis}
    if new := [axis for i, axis in axis_of.items() if i in masks.new_axis]:
        x = build.add(layers.Unsqueeze(), x, new)
    entries = [i for i in axis_of if i not in masks.new_axis]
    if not entries:
        return x
    begin, end, step = (
        build.vector(build.add(layers.Gather(), build.vector(v), entries)) for v in bounds
    )

    def masked(mask: set[int], marked: OutputSlot | int, other: OutputSlot) -> OutputSlot:
        flags = np.array([i in mask for i in entries])
        return build.apply("where", build.constant(flags), marked, other) if flags.any() else other

    backwards = build.apply("less", step, 0)
    start = masked(
        masks.begin - masks.shrink_axis, build.apply("where", backwards, ENDLESS, 0), begin
    )
    end = masked(masks.end, build.apply("where", backwards, -ENDLESS, ENDLESS), end)
    shrunk = [axis_of[i] for i in entries if i in masks.shrink_axis]
    if shrunk:
        last = build.apply("equal", begin, -1)
        after = build.apply("where", last, ENDLESS, build.apply("add", begin, 1))
        end, step = masked(masks.shrink_axis, after, end), masked(masks.shrink_axis, 1, step)
    y = build.add(layers.Slice(), x, start, end, [axis_of[i] for i in entries], step)
    return build.add(layers.Squeeze(), y, shrunk) if shrunk else y


def reverse(build: Builder, x: OutputSlot, axes: Sequence[int]) -> OutputSlot:
    back = [-1] * len(axes)
    return build.add(layers.Slice(), x, back, [-ENDLESS] * len(axes), axes, back) if axes else x


def range_along(build: Builder, size: OutputSlot, axis: int, rank: int) -> OutputSlot:
    """0, 1, 2 and so on up to a size, along one of `rank` axes."""
    return build.add(
        layers.Unsqueeze(), build.count_to(size), [a for a in range(rank) if a != axis]
    )


def reverse_sequence(
    build: Builder, x: OutputSlot, lengths: OutputSlot, time: int, batch: int
) -> OutputSlot:
    steps, last = build.positions(x, time), build.apply("subtract", build.vector(lengths), 1)
    mirrored = build.apply("subtract", build.along(last, x, batch), steps)
    places = build.apply("where", build.apply("less", mirrored, 0), steps, mirrored)
    return build.add(layers.GatherElements(time), x, build.filled_like(places, x))


def pad_symmetric(build: Builder, x: OutputSlot, before: list[int], after: list[int]) -> OutputSlot:
    """Mirror padding that repeats the edge."""
    require(len(before) == len(after), "each axis needs two amounts of padding")
    require(min(before + after, default=0) >= 0, "symmetric padding cannot be negative")
    for axis, (pre, post) in enumerate(zip(before, after, strict=True)):
        if pre or post:
            back = [axis], [-1]
            head = [build.add(layers.Slice(), x, [pre - 1], [-ENDLESS], *back)] if pre else []
            tail = [build.add(layers.Slice(), x, [-1], [-1 - post], *back)] if post else []
            x = build.concat(axis, *head, x, *tail)
    return x


def gather_batches(
    build: Builder, x: OutputSlot, indices: OutputSlot, axis: int, batch_axes: int
) -> OutputSlot:
    """A Gather in which the first axes of the data and the indices go together."""
    if not batch_axes:
        return build.add(layers.Gather(axis), x, indices)
    require(0 < batch_axes <= axis, f"batch_dims is {batch_axes}, which is beyond axis {axis}")
    batch, outer = build.volume(x, 0, batch_axes), build.volume(x, batch_axes, axis)
    inner, count = build.volume(x, axis + 1, None), build.volume(indices, batch_axes, None)
    places = build.reshape(indices, batch, [1], count, [1])
    places = build.add(layers.Expand(), places, build.join(batch, outer, count, inner))
    data = build.reshape(x, batch, outer, build.size(x, axis), inner)
    y = build.add(layers.GatherElements(2), data, places)
    return build.reshape(
        y, build.shape(x, 0, axis), build.shape(indices, batch_axes), build.shape(x, axis + 1)
    )


def one_hot(build: Builder, inputs: Sequence[OutputSlot], axis: int, *, wraps: bool) -> OutputSlot:
    """Inputs: indices, depth, and the values for on and off. With `wraps`, -1 is the last class."""
    indices, depth, on, off = build.cast(inputs[0], np.int64), *inputs[1:]
    depth = build.scalar(build.cast(depth, np.int64))
    if wraps:
        wrapped = build.apply("add", indices, depth)
        indices = build.apply("where", build.apply("less", indices, 0), wrapped, indices)
    indices = build.add(layers.Unsqueeze(), indices, [axis])
    hot = build.apply("equal", indices, build.along(build.count_to(depth), indices, axis))
    return build.apply("where", hot, build.scalar(on), build.scalar(off))


def shuffle_batch(
    build: Builder, x: OutputSlot, block: Sequence[int], pads: OutputSlot, *, into_space: bool
) -> OutputSlot:
    """Space to batch after padding, or batch to space and then cropping.

    `block` and `pads` (the amounts before, then those after) are for the axes between the first,
    which is the batch, and the channels.
    """
    require(all(0 < side < 2**16 for side in block), f"it has a block of {list(block)}")
    zero, axes = build.like(0, x), range(1, len(block) + 1)
    if into_space:
        y = build.add(layers.BatchToSpace(tuple(block), Layout.NHWC), x)
        return build.add(layers.Pad(), y, build.apply("negate", pads), zero, axes)
    padded = build.add(layers.Pad(), x, pads, zero, axes)
    return build.add(layers.SpaceToBatch(tuple(block), Layout.NHWC), padded)


def swap_last_axes(rank: int) -> layers.Transpose:
    return layers.Transpose((*range(rank - 2), rank - 1, rank - 2))


def prelu(build: Builder, x: OutputSlot, slope: OutputSlot) -> OutputSlot:
    value = constant_value(slope)
    if value is not None and value.size == 1 and value.dtype == np.float32:
        return build.activate("leaky_relu", x, float(value.item()))
    return build.apply("where", build.apply("less", x, 0.0), build.apply("multiply", x, slope), x)


def transposed_to_size(
    build: Builder,
    layer: layers.TransposedConvolution,
    inputs: Sequence[OutputSlot],
    sizes: OutputSlot,
    count: int,
) -> OutputSlot:
    """A transposed convolution whose `count` spatial output sizes are given as a tensor."""
    if (known := constant_value(sizes)) is not None:
        layer.output_shape = tuple(known.tolist())
        return build.add(layer, *inputs)
    upper = layer.padding_mode == PaddingMode.SAME_UPPER
    layer.padding_mode = PaddingMode.EXPLICIT_ROUND_DOWN
    layer.pre_padding = layer.post_padding = 0
    first = 1 if layer.layout == Layout.NHWC else 2
    full = build.add(layer, *inputs[:2])
    excess = build.apply("subtract", build.shape(full, first, first + count), sizes)
    total = build.apply("maximum", excess, 0)
    half = build.apply("floor_divide", total, 2)
    pre = half if upper else build.apply("subtract", total, half)
    pads = build.join(build.apply("negate", pre), build.apply("subtract", pre, excess))
    y = build.add(layers.Pad(), full, pads, build.like(0, inputs[0]), range(first, first + count))
    if len(inputs) < 3:
        return y
    return build.apply("add", y, build.reshape(inputs[2], [-1, *[1] * (count * (first - 1))]))


def split_with_rest(
    build: Builder, x: OutputSlot, lengths: OutputSlot, axis: int, count: int
) -> list[OutputSlot]:
    """A Split in which a length of -1 stands for what the others leave."""
    lengths = build.vector(lengths)
    known = constant_value(lengths)
    if known is None or (known < 0).any():
        total = build.reduce("sum", lengths)
        rest = build.apply("subtract", build.apply("subtract", build.size(x, axis), total), 1)
        lengths = build.apply("where", build.apply("less", lengths, 0), rest, lengths)
    return build.add_many(layers.Split(axis, count), x, lengths)


def bucket_of(build: Builder, x: OutputSlot, bounds: Operand, *, inclusive: bool) -> OutputSlot:
    """For each element, how many of the bounds lie below it or, if `inclusive`, not above it."""
    column = build.add(layers.Unsqueeze(), build.cast(x, np.float64), [-1])
    comparison = "greater_equal" if inclusive else "greater"
    passed = build.cast(build.apply(comparison, column, build.cast(bounds, np.float64)), np.int32)
    return build.reduce("sum", passed, [-1], keep_dims=False)


def shuffle_channels(
    build: Builder, x: OutputSlot, axis: int, split: list[int], rank: int
) -> OutputSlot:
    """`x` with one axis split in two, swapped and merged again."""
    parts = build.reshape(x, build.shape(x, 0, axis), split, build.shape(x, axis + 1))
    order = (*range(axis), axis + 1, axis, *range(axis + 2, rank + 1))
    return build.reshape(build.transpose(parts, *order), build.shape(x))


def reorganise(build: Builder, x: OutputSlot, stride: int) -> OutputSlot:
    """YOLO v2's reorg. It has the shape of a space-to-depth, but shuffles differently."""
    blocks = build.reshape(x, build.size(x, 0), [-1, stride], build.size(x, 3), [stride])
    channels = build.apply("multiply", build.size(x, 1), stride * stride)
    plane = build.apply("divide", build.shape(x, 2), stride)
    return build.reshape(build.transpose(blocks, 0, 2, 4, 1, 3), build.size(x, 0), channels, plane)


def standardise(
    build: Builder, x: OutputSlot, axes: Operand | None, epsilon: float | None
) -> OutputSlot:
    """(x - mean) / (standard deviation + epsilon). Without an epsilon, it is only centred."""
    y = build.apply("subtract", x, build.reduce("mean", x, axes))
    if epsilon is None:
        return y
    deviation = build.apply("sqrt", build.reduce("mean", build.square(y), axes))
    return build.apply("divide", y, build.apply("add", deviation, epsilon))


def spatial_lrn(
    build: Builder, x: OutputSlot, size: int, alpha: float, beta: float, bias: float
) -> OutputSlot:
    """Local response normalisation over a window in space, and not across channels."""
    pool = layers.Pooling(layers.PoolingKind.AVERAGE, size, average_count_excludes_padding=False)
    pool.pre_padding = pool.post_padding = size // 2
    energy = build.linear(build.add(pool, build.square(x)), alpha, bias)
    return build.apply("multiply", x, build.apply("power", energy, -beta))


def fake_quantize(
    build: Builder, x: OutputSlot, low: float, high: float, bits: int, *, narrow: bool
) -> OutputSlot:
    """TensorFlow's rounding to the steps of a range. A `narrow` range has one step fewer."""
    require(
        math.isfinite(high - low) and low < high and 2 <= bits <= 16,
        f"{bits} bits cannot span the range from {low} to {high}",
    )
    steps = 2**bits - 1 - narrow
    scale = (high - low) / steps
    low = -scale * min(max(math.floor(0.5 - low / scale), 0), steps)  # So that zero is a step.
    x = build.apply("subtract", build.activate("clip", x, low, low + steps * scale), low)
    level = build.apply("floor", build.activate("linear", x, 1 / scale, 0.5))
    return build.activate("linear", level, scale, low)


def crop_and_resize(
    build: Builder,
    x: OutputSlot,
    boxes: OutputSlot,
    pictures: OutputSlot | None,
    size: list[int],
    outside: float,
) -> OutputSlot:
    """Bilinear crops, with channels last. Without `pictures`, boxes are DetectionOutput's."""
    require(len(size) == 2 and all(0 < side < 2**16 for side in size), f"its crop is {size}")
    detected = pictures is None
    boxes = build.reshape(boxes, [-1, 1, 1, 7 if detected else 4])
    places, inside = [], []
    for axis, column in ((1, 4), (2, 3)) if detected else ((1, 0), (2, 1)):
        last = build.linear(build.cast(build.size(x, axis), np.float32), 1, -1)
        start, end = (build.slice(boxes, 3, c, c + 1) for c in (column, column + 2))
        count = size[axis - 1]
        steps = np.arange(count, dtype=np.float32) if count > 1 else np.full(1, 0.5, np.float32)
        span = build.apply("multiply", build.apply("subtract", end, start), last)
        step = build.apply("divide", span, float(max(count - 1, 1)))
        way = build.apply("multiply", step, build.constant(steps.reshape(-1, *[1] * (3 - axis))))
        place = build.apply("add", build.apply("multiply", start, last), way)
        places.append(build.apply("minimum", build.apply("maximum", place, 0.0), last))
        inside.append(build.apply("equal", place, places[-1]))
    rows, columns = places
    if pictures is not None:  # The pictures are sampled as one tall one.
        tops = build.apply("multiply", build.vector(pictures), build.size(x, 1))
        rows = build.apply("add", rows, build.reshape(build.cast(tops, np.float32), [-1, 1, 1, 1]))
    shape = build.join(build.size(boxes, 0), size, [1])
    grid = build.concat(3, *(build.add(layers.Expand(), part, shape) for part in (columns, rows)))
    tall = build.transpose(build.reshape(x, [1, -1], build.shape(x, 2)), 0, 3, 1, 2)
    layer = layers.GridSample(border=Border.BORDER, units=GridUnits.PIXELS)
    samples = build.add(layer, tall, build.reshape(grid, [1, -1, size[1], 2]))
    y = build.reshape(build.transpose(samples, 0, 2, 3, 1), [-1, *size], build.size(x, 3))
    return y if detected else build.apply("where", build.apply("and", *inside), y, outside)
