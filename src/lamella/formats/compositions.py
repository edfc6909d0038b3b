"""Operators of TensorFlow's family that several formats have, composed from layers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lamella import layers
from lamella.formats.construction import ENDLESS, Builder, Operand
from lamella.graph import OutputSlot, constant_value
from lamella.layers import Layout, PaddingMode, ReduceOperation
from lamella.layers.rules import require

MOST_AXES = 64  # In a NumPy array.


class SliceMasks(NamedTuple):
    """For each mask of a strided slice, the entries that it marks."""

    begin: set[int]
    end: set[int]
    ellipsis: set[int]
    new_axis: set[int]
    shrink: set[int]


def strided_slice(
    build: Builder, x: OutputSlot, bounds: Sequence[Operand], count: int, masks: SliceMasks
) -> OutputSlot:
    """NumPy's indexing. `bounds` are the begins, ends and strides of its `count` entries."""
    require(0 <= count <= MOST_AXES, f"a slice cannot have {count} entries")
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
    start = masked(masks.begin - masks.shrink, build.apply("where", backwards, ENDLESS, 0), begin)
    end = masked(masks.end, build.apply("where", backwards, -ENDLESS, ENDLESS), end)
    shrunk = [axis_of[i] for i in entries if i in masks.shrink]
    if shrunk:
        last = build.apply("equal", begin, -1)
        after = build.apply("where", last, ENDLESS, build.apply("add", begin, 1))
        end, step = masked(masks.shrink, after, end), masked(masks.shrink, 1, step)
    y = build.add(layers.Slice(), x, start, end, [axis_of[i] for i in entries], step)
    return build.add(layers.Squeeze(), y, shrunk) if shrunk else y


def reverse(build: Builder, x: OutputSlot, axes: Sequence[int]) -> OutputSlot:
    back = [-1] * len(axes)
    return build.add(layers.Slice(), x, back, [-ENDLESS] * len(axes), axes, back) if axes else x


def positions(build: Builder, size: OutputSlot, axis: int, rank: int) -> OutputSlot:
    """0, 1, 2 and so on up to a size, along one of `rank` axes."""
    require(-rank <= axis < rank, f"axis {axis} does not exist in a tensor of rank {rank}")
    others = [a for a in range(rank) if a != axis % rank]
    return build.add(layers.Unsqueeze(), build.add(layers.Range(), 0, size, 1), others)


def reverse_sequence(
    build: Builder, x: OutputSlot, lengths: OutputSlot, time: int, batch: int, rank: int
) -> OutputSlot:
    steps = positions(build, build.size(x, time), time, rank)
    others = [axis for axis in range(rank) if axis != batch % rank]
    last = build.add(layers.Unsqueeze(), build.apply("subtract", build.vector(lengths), 1), others)
    mirrored = build.apply("subtract", last, steps)
    places = build.apply("where", build.apply("less", mirrored, 0), steps, mirrored)
    places = build.add(layers.Expand(), places, build.shape(x))
    return build.add(layers.GatherElements(time), x, places)


def pad_symmetric(build: Builder, x: OutputSlot, before: list[int], after: list[int]) -> OutputSlot:
    """Mirror padding that repeats the edge."""
    require(len(before) == len(after), "each axis needs two amounts of padding")
    require(min(before + after, default=0) >= 0, "symmetric padding cannot be negative")
    for axis, (pre, post) in enumerate(zip(before, after, strict=True)):
        if pre or post:
            head = (
                build.add(layers.Slice(), x, [pre - 1], [-ENDLESS], [axis], [-1]) if pre else None
            )
            tail = build.add(layers.Slice(), x, [-1], [-1 - post], [axis], [-1]) if post else None
            x = build.add(layers.Concat(axis), *filter(None, (head, x, tail)))
    return x


def gather_batches(
    build: Builder, x: OutputSlot, indices: OutputSlot, axis: int, batch_axes: int
) -> OutputSlot:
    """A Gather in which the first axes of the data and the indices go together."""
    if not batch_axes:
        return build.add(layers.Gather(axis), x, indices)
    require(0 < batch_axes <= axis, f"batch_dims is {batch_axes}, which is beyond axis {axis}")

    def volume(tensor: OutputSlot, start: int, end: int | None) -> OutputSlot:
        return build.add(layers.Reduce(ReduceOperation.PRODUCT), build.shape(tensor, start, end))

    batch, outer = volume(x, 0, batch_axes), volume(x, batch_axes, axis)
    inner, count = volume(x, axis + 1, None), volume(indices, batch_axes, None)
    places = build.reshape(indices, batch, [1], count, [1])
    places = build.add(layers.Expand(), places, build.join(batch, outer, count, inner))
    data = build.reshape(x, batch, outer, build.size(x, axis), inner)
    y = build.add(layers.GatherElements(2), data, places)
    return build.reshape(
        y, build.shape(x, 0, axis), build.shape(indices, batch_axes), build.shape(x, axis + 1)
    )


def one_hot(build: Builder, inputs: Sequence[OutputSlot], axis: int, rank: int) -> OutputSlot:
    """Inputs: indices, depth, and the values for on and off. `rank` is the output's."""
    indices, depth, on, off = inputs
    classes = positions(build, build.vector(depth), axis, rank)
    indices = build.add(layers.Unsqueeze(), build.cast(indices, np.int64), [axis])
    hot = build.apply("equal", indices, classes)
    return build.apply("where", hot, build.scalar(on), build.scalar(off))


def _blocks(build: Builder, x: OutputSlot, blocks: Sequence[int], first: int) -> list[Operand]:
    """The sizes of the axes from `first` on, each split into a count of blocks and a block."""
    parts: list[Operand] = []
    for axis, block in enumerate(blocks, first):
        parts += [build.apply("floor_divide", build.size(x, axis), block), [block]]
    return parts


def _require_blocks(blocks: Sequence[int]) -> int:
    valid = 0 < len(blocks) <= 8 and all(0 < block < 2**7 for block in blocks)
    require(valid, f"the block must be 1 to 8 sizes from 1 to 127, but is {list(blocks)}")
    return int(np.prod(blocks))


def _shuffle(
    build: Builder,
    x: OutputSlot,
    parts: Sequence[Operand],
    order: Sequence[int],
    shape: Sequence[Operand],
) -> OutputSlot:
    moved = build.add(layers.Transpose(tuple(order)), build.reshape(x, *parts))
    return build.reshape(moved, *shape)


def space_to_depth(
    build: Builder, x: OutputSlot, blocks: Sequence[int], layout: Layout, blocks_first: bool = True
) -> OutputSlot:
    area, last = _require_blocks(blocks), layout == Layout.NHWC
    batch, depth = build.size(x, 0), build.size(x, -1 if last else 1)
    split = _blocks(build, x, blocks, 1 if last else 2)
    parts = layout.arrange(batch, depth, split)
    _, channel, spatial = layout.separate(range(len(parts)))
    outer, inner = spatial[::2], spatial[1::2]
    merged = (*inner, channel) if blocks_first else (channel, *inner)
    order = (0, *outer, *merged) if last else (0, *merged, *outer)
    shape = layout.arrange(batch, build.apply("multiply", depth, area), split[::2])
    return _shuffle(build, x, parts, order, shape)


def depth_to_space(
    build: Builder, x: OutputSlot, blocks: Sequence[int], layout: Layout, blocks_first: bool = True
) -> OutputSlot:
    area, last, count = _require_blocks(blocks), layout == Layout.NHWC, len(blocks)
    batch, channels, sizes = layout.separate([build.size(x, a) for a in range(count + 2)])
    depth = build.apply("floor_divide", channels, area)
    split: list[Operand] = [blocks, depth] if blocks_first else [depth, blocks]
    parts = [batch, *sizes, *split] if last else [batch, *split, *sizes]
    first_size, first_split = (1, count + 1) if last else (count + 2, 1)
    first_block, channel = first_split + (not blocks_first), first_split + count * blocks_first
    spatial = [axis for i in range(count) for axis in (first_size + i, first_block + i)]
    grown = [build.apply("multiply", *pair) for pair in zip(sizes, blocks, strict=True)]
    order = layout.arrange(0, channel, spatial)
    return _shuffle(build, x, parts, order, layout.arrange(batch, depth, grown))


def space_to_batch(
    build: Builder, x: OutputSlot, blocks: Sequence[int], pads: OutputSlot, rank: int
) -> OutputSlot:
    """`blocks` and `pads` (those before, then those after) are for the axes from 1 on."""
    area, count = _require_blocks(blocks), len(blocks)
    x = build.add(layers.Pad(), x, pads, build.like(0, x), range(1, count + 1))
    batch, split, rest = build.size(x, 0), _blocks(build, x, blocks, 1), build.shape(x, count + 1)
    end = 2 * count + 1
    order = (*range(2, end, 2), 0, *range(1, end, 2), *range(end, rank + count))
    shape = [build.apply("multiply", batch, area), *split[::2], rest]
    return _shuffle(build, x, [batch, *split, rest], order, shape)


def batch_to_space(
    build: Builder, x: OutputSlot, blocks: Sequence[int], crops: OutputSlot, rank: int
) -> OutputSlot:
    """The inverse of `space_to_batch`."""
    area, count = _require_blocks(blocks), len(blocks)
    batch = build.apply("floor_divide", build.size(x, 0), area)
    pairs = [axis for i in range(count) for axis in (count + 1 + i, i)]
    order = (count, *pairs, *range(2 * count + 1, rank + count))
    grown = build.apply("multiply", build.shape(x, 1, count + 1), build.constant(blocks))
    parts: list[Operand] = [blocks, batch, build.shape(x, 1)]
    y = _shuffle(build, x, parts, order, [batch, grown, build.shape(x, count + 1)])
    pads = build.apply("negate", crops)
    return build.add(layers.Pad(), y, pads, build.like(0, x), range(1, count + 1))


def swap_last_axes(rank: int) -> layers.Transpose:
    return layers.Transpose((*range(rank - 2), rank - 1, rank - 2))


def prelu(build: Builder, x: OutputSlot, slope: OutputSlot) -> OutputSlot:
    value = constant_value(slope)
    if value is not None and value.size == 1 and value.dtype == np.float32:
        return build.activate("leaky_relu", x, float(value.item()))
    return build.apply("where", build.apply("less", x, 0), build.apply("multiply", x, slope), x)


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
    layer.padding_mode, layer.pre_padding, layer.post_padding = (
        PaddingMode.EXPLICIT_ROUND_DOWN,
        0,
        0,
    )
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
        total = build.add(layers.Reduce(ReduceOperation.SUM), lengths)
        rest = build.apply("subtract", build.apply("subtract", build.size(x, axis), total), 1)
        lengths = build.apply("where", build.apply("less", lengths, 0), rest, lengths)
    return build.add_many(layers.Split(axis, count), x, lengths)


def scatter_rows(
    build: Builder,
    x: OutputSlot,
    places: OutputSlot,
    updates: OutputSlot,
    reduction: layers.ScatterReduction = layers.ScatterReduction.NONE,
) -> OutputSlot:
    """Write `updates` to those entries along the first axis that `places` lists."""
    indices = build.add(layers.Unsqueeze(), places, [-1])
    return build.add(layers.Scatter(layers.ScatterMode.ND, 0, reduction), x, indices, updates)
