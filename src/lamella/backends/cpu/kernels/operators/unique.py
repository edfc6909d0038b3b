"""Unique: sort the slices, so that equal ones are neighbours, and then list each group of them.

Without an axis, each element is a slice of its own.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lamella import formula as f
from lamella import layers
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.bitmasks import bitmask, trailing_zeros
from lamella.backends.cpu.codegen.function import Variable
from lamella.backends.cpu.codegen.operations import holds
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import I32, I64, SCALAR, Int, Lanes, Value, smaller
from lamella.backends.cpu.complex_pairs import PARTS, as_pairs
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.formula import arranged, assign
from lamella.backends.cpu.kernels.lines import as_bits
from lamella.backends.cpu.kernels.registry import kernel_for
from lamella.backends.cpu.kernels.sample_sort import SampleSort
from lamella.backends.cpu.kernels.sorting import MOST_ITEMS, Sorter, key_of, key_type
from lamella.backends.cpu.partition import ParallelAxis
from lamella.backends.generating.accesses import axes_of
from lamella.backends.generating.views import BoundedView, View
from lamella.graph import Shape
from lamella.sizes import ceil_divide, maximum, minimum, product, same

_BLOCK = 2048  # Sorted slices in a unit of the work of listing them.


class _Groups(NamedTuple):
    """The slices in sorted order."""

    places: View
    # At the first slice of each group, how many leading columns its slices are known to share.
    # At the others, -1.
    shared: View


def _fits(layer: layers.Unique) -> bool:
    x = layer.sources[0].described
    return (holds(x.dtype) or x.dtype in PARTS) and product(x.shape) <= MOST_ITEMS


@kernel_for(layers.Unique, takes=_fits, any_type=True)
def unique(builder: CpuBuilder, layer: layers.Unique, inputs: Sequence[View]) -> list[View]:
    (x,) = inputs
    axis = 0 if layer.axis is None else layer.axis % x.rank
    shape = (product(x.shape),) if layer.axis is None else x.shape
    order = sorted(range(x.rank), key=lambda other: other != axis)
    count, outer, inner = shape[axis], product(shape[:axis]), product(shape[axis + 1 :])
    x = x if x.is_dense(order) else arranged(builder, x, order)
    x = replace(x, shape=(count, outer * inner), strides=(outer * inner, 1))
    keys = _complex_keys(builder, x) if x.dtype in PARTS else x

    groups = _Groups(View.dense((count,), I32), View.dense((count,), I32))
    sort = SampleSort.of(1, count, key_type(keys.dtype), has_keys=minimum(keys.shape[1], 1))
    builder.write("unique_sort", None, _sort, keys, groups, sort)
    values, *lists = (
        BoundedView.up_to(*form) for form in [(shape, x.dtype), *[((count,), I64)] * 3]
    )
    rooms, extents = [y.room for y in lists], [y.extents for y in lists]
    numbers = None if layer.sort else View.dense((count,), I32)
    if numbers:
        builder.write("unique_order", None, _renumber, groups, numbers)
    wants_inverse = bool(layer.outputs[2].readers)
    builder.write("unique_list", None, _list, groups, rooms, extents, numbers, wants_inverse)
    source, target = (as_pairs(z) if z.dtype in PARTS else z for z in (x, values.room))
    parts = source, rooms[0], extents[0], target, values.extents
    builder.write("unique", None, _gather, *parts, shape, axis)
    return [values, *lists]


def _complex_keys(builder: CpuBuilder, x: View) -> View:
    """Two columns for each element. A NaN in either part makes both NaN."""
    pairs = as_pairs(x)
    keys, axes = View.dense(pairs.shape, pairs.dtype), axes_of(pairs.shape)
    number = x.tensor[axes[:2]]
    value = f.where(f.equal(number, number), pairs.tensor[axes], math.nan)
    assign(builder, "formula", keys, axes, value)
    return keys.buffer_as((x.shape[0], 2 * x.shape[1]))


def _sort(code: Kernel, x: View, groups: _Groups, sort: SampleSort) -> None:
    """Split the first unfinished group by the first column in which it varies, until none is left.

    This is a radix sort from the most significant column, so its time is linear in the input.
    Each task has the slices whose first column lies in its range.
    """
    width, (source, places, shared) = code.size(x.shape[1]), map(code.pointer, (x, *groups))

    def split(sorter: Sorter, start: Int, size: Int, column: Int) -> None:
        items = sorter.sort(size)
        previous = Variable(~items.keys.load())
        for n in code.range(size):
            key = (items.keys + n).load()
            (places + start + n).store((items.places + n).load())
            (shared + start + n).store(key.differs(previous.value).select(column + 1, -1))
            previous.value = key

    first_column = replace(x, shape=(1, x.shape[0]), strides=(0, x.strides[0]))
    for share in sort.shares(code, first_column, key_of):
        if same(x.shape[1], 1):
            for n, place in share.places():
                share.sorter.items.put(n, share.key_at(place), place)
            for _ in code.when(share.size > 0):
                split(share.sorter, share.first, share.size, 0)
            continue
        for n, place in share.places():
            (places + share.first + n).store(place)
            (shared + share.first + n).store(code.integer(n).equals(0).select(0, -1))
        start, stop = Variable(share.first), share.first + share.size
        for leave in code.forever():
            leave.unless(start.value < stop)
            first = start.value
            size = _end_of_group(code, shared, first, stop) - first
            known = size.equals(1).select(width, (shared + first).load().cast(I64))
            column = _varying_column(code, source, width, places + first, size, known)
            for varies in code.branches(column < width):
                if not varies:
                    start.value = first + size
                    continue
                for n in code.range(size):
                    place = (places + first + n).load().cast(I64)
                    key = key_of((source + place * width + column).load())
                    share.sorter.items.put(n, key, place)
                split(share.sorter, first, size, column)


def _end_of_group(code: Kernel, shared: Pointer, start: Int, limit: Int) -> Value:
    """Where the next group starts, or else `limit`."""
    stop = code.variable(start)
    for leave in code.forever():
        stop.value += 1
        leave.unless(stop.value < limit)
        leave.unless((shared + stop.value).load() < 0)
    return stop.value


def _varying_column(
    code: Kernel, x: Pointer, width: Int, places: Pointer, count: Value, start: Value
) -> Value:
    """The first column from `start` in which the slices at `places` differ, or else `width`."""
    column, step = code.variable(start), code.target.lanes

    def differences(lanes: Lanes) -> Value:
        def keys(n: Int) -> Value:
            return key_of((x + (places + n).load().cast(I64) * width + column.value).load(lanes))

        first, found = keys(0), code.variable(0)
        for n in code.range(1, count):
            found.value |= bitmask(keys(n).differs(first))
        return found.value

    for leave in code.forever():
        leave.unless(column.value < width)
        found, size = code.variable(0), (column.value + step <= width).select(step, 1)
        for whole in code.branches(size > 1):
            found.value = differences(Lanes(step, step) if whole else SCALAR)
        column.value += found.value.equals(0).select(size, trailing_zeros(found.value))
        leave.unless(found.value.equals(0))
    return column.value


def _renumber(code: Kernel, groups: _Groups, renumbering: View) -> None:
    """At the place where each group first occurs, store how many groups occur before it."""
    count, (places, shared) = code.size(groups.places.shape[0]), map(code.pointer, groups)
    numbers, earlier = code.pointer(renumbering), Variable(code.constant(0, I32))
    for n in code.range(count):
        (numbers + (places + n).load().cast(I64)).store((shared + n).load() >= 0)
    for n in code.range(count):
        is_first = (numbers + n).load()
        (numbers + n).store(earlier.value)
        earlier.value += is_first


def _list(
    code: Kernel,
    groups: _Groups,
    lists: Sequence[View],
    extents: Sequence[View],
    renumbering: View | None,
    wants_inverse: bool,
) -> None:
    """Store where each group first occurs, the group of each slice, and the size of each group.

    With a `renumbering`, the groups come in the order in which they first occur. A task has the
    groups that start in its blocks, and counts those before them.
    """
    slices = groups.places.shape[0]
    count, (places, shared) = code.size(slices), map(code.pointer, groups)
    firsts, inverse, sizes = map(code.pointer, lists)
    _, blocks = code.parallel(
        10 * minimum(slices, _BLOCK),
        ParallelAxis(1, fetch_cycles=slices // 8),
        ParallelAxis(maximum(ceil_divide(slices, _BLOCK), 1)),
    )
    begin, end = (code.integer(smaller(block * _BLOCK, count)) for block in blocks)
    earlier = Variable(code.constant(0, I32, code.target.lanes))
    for at in code.range(0, begin, code.target.lanes):
        earlier.value += ((shared + at).load(Lanes(*[code.target.lanes] * 2)) >= 0).cast(I32)
    found = Variable(earlier.value.reduce_lanes(operator.add).cast(I64))
    start = Variable(_end_of_group(code, shared, begin - 1, end))
    for leave in code.forever():
        leave.unless(start.value < end)
        first = (places + start.value).load().cast(I64)
        stop, number = _end_of_group(code, shared, start.value, count), found.value
        if renumbering:
            number = (code.pointer(renumbering) + first).load().cast(I64)
        (firsts + number).store(first)
        (sizes + number).store(stop - start.value)
        for n in code.range(start.value, stop) if wants_inverse else ():
            (inverse + (places + n).load().cast(I64)).store(number)
        start.value, found.value = stop, found.value + 1
    for _ in code.when(end.equals(count)):
        for view, extent in zip(extents, (found.value, count, found.value), strict=True):
            code.pointer(view).store(code.integer(extent))


def _gather(
    code: Kernel,
    x: View,
    firsts: View,
    found: View,
    y: View,
    extents: View,
    shape: Shape,
    axis: int,
) -> None:
    """Copy the first slice of each group. A third axis of `x` has the parts of complex numbers."""
    outer, inner = code.sizes((product(shape[:axis]), product((*shape[axis + 1 :], *x.shape[2:]))))
    start, stop = code.units(maximum(shape[axis], 1), 4 + x.shape[1] // 2)
    count = code.pointer(found).load()
    for _ in code.when(code.integer(start).equals(0)):
        for n, size in enumerate(code.sizes(shape)):
            (code.pointer(extents) + n).store(count if n == axis else code.integer(size))
    for plane in code.range(outer):
        for group in code.range(start, smaller(stop, count)):
            first = (code.pointer(firsts) + group).load()
            source = code.pointer(as_bits(x)) + (first * outer + plane) * inner
            target = code.pointer(as_bits(y)) + (plane * count + group) * inner
            for at, lanes in code.vectors(inner):
                (target + at).store((source + at).load(lanes), lanes)
