"""Scatter's updates. Those for one element are applied in their order, by one thread."""

from collections.abc import Iterator, Sequence

from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.bitmasks import bitmask, set_bits
from lamella.backends.cpu.codegen.values import Lanes, smaller
from lamella.backends.cpu.complex_pairs import PARTS, as_pairs, part_of
from lamella.backends.cpu.kernels.formula import assign
from lamella.backends.cpu.partition import ParallelAxis
from lamella.backends.cpu.render import Scope
from lamella.backends.generating.accesses import Access, Accesses, MergedAxis, axes_of
from lamella.backends.generating.scatter import Updates
from lamella.backends.generating.views import View
from lamella.formula.expression import INDEX, Axis
from lamella.layers import Scatter
from lamella.sizes import ceil_divide, maximum, minimum, product, same

_CYCLES = 4  # For an update, or a vector of them.
_PIECE = 256  # Bytes. Threads that wrote nearer to each other would share cache lines.
_LEAST_PART, _MOST_PARTS = 4096, 16  # Updates for each part of the data, and such parts.
_MOST_COUNTED = 1 << 22  # Updates. More would be cut up just to keep tasks short.
_SCAN = 32  # Indices that are tested together.


def scatter_into_nothing(builder: CpuBuilder, layer: Scatter, inputs: Sequence[View]) -> View:
    """For empty data. Any update is out of range, so all that is left is to report one."""
    data, indices, values = inputs
    axes = axes_of(values.shape)
    place, _ = layer.destination(data.shape, indices.tensor, axes)
    assign(builder, "scatter", View.dense(values.shape, INDEX), axes, sum(place[1:], place[0]))
    return View.dense(data.shape, layer.outputs[0].described.dtype)


def apply_updates(builder: CpuBuilder, updates: Updates) -> None:
    updates = _in_pairs(updates) if updates.store.view.dtype in PARTS else updates
    accesses = Accesses([*updates.indices, updates.value], updates.store)
    loop_axes, vector = accesses.merged_axes(updates.axes), None
    if loop_axes and not any(loop_axes[-1].axes[-1] in index.axes for index in updates.indices):
        contiguous = same(updates.store.strides.get(loop_axes[-1].axes[-1], 0), 1)
        vector = loop_axes[-1] if contiguous else None

    free = [axis for axis in loop_axes if set(axis.axes).isdisjoint(updates.colliding)]

    # Nothing is hoisted: an update must read what the one before it stored.
    with builder.kernel("scatter") as code:
        top = Scope(code, accesses)
        if free:
            scopes = _along_free_axis(top, loop_axes, free[0], vector)
        elif len(loop_axes) == 1 and updates.indices:
            scopes = _in_own_part(top, loop_axes[0], updates)
        else:
            scopes = top.loops(loop_axes, None)
        for scope in scopes:
            scope.store(updates.value)


def _in_pairs(updates: Updates) -> Updates:
    (view, strides, computed), part = updates.store, Axis(INDEX, 2)
    strides = {axis: 2 * stride for axis, stride in strides.items()} | {part: 1}
    store = Access(as_pairs(view), strides, [(index, 2 * stride) for index, stride in computed])
    value = part_of(updates.value, part)
    return updates._replace(axes=(*updates.axes, part), store=store, value=value)


def _along_free_axis(
    top: Scope, axes: Sequence[MergedAxis], free: MergedAxis, vector: MergedAxis | None
) -> Iterator[Scope]:
    """Tasks share an axis along which updates cannot collide."""
    code, store, place = top.code, top.accesses.store, axes.index(free)
    assert store is not None
    piece = _PIECE // store.view.dtype.itemsize if place == len(axes) - 1 else 1
    cycles = product(axis.extent for axis in axes if axis is not free) * piece * _CYCLES
    units = ceil_divide(free.extent, piece)
    start, stop = code.units(units, cycles // (code.target.lanes if vector else 1))
    for outer in top.loops(axes[:place], None):
        if free is vector:
            window = start * piece, (stop - start) * piece
            for at, lanes in code.vectors(code.size(free.extent), window):
                yield outer.along(free, at, lanes)
        else:
            for at in code.range(start * piece, smaller(stop * piece, code.size(free.extent))):
                yield from outer.at([free], [at]).loops(axes[place + 1 :], vector)


def _in_own_part(top: Scope, axis: MergedAxis, updates: Updates) -> Iterator[Scope]:
    """Tasks share the data. Each reads all the indices, and takes the updates for its own part."""
    code, count = top.code, top.code.size(axis.extent)
    parts = maximum(minimum(axis.extent // _LEAST_PART, _MOST_PARTS), 1)
    counted = minimum(axis.extent, _MOST_COUNTED)
    scanning = ParallelAxis(1, fetch_cycles=counted * len(updates.indices) ** 2 // 2)
    _, own = code.parallel(counted * _CYCLES // parts, scanning, ParallelAxis(parts))
    length = code.size(ceil_divide(product(updates.store.view.shape), parts))
    for is_whole in code.branches(same(parts, 1) or own[1] - own[0] >= code.size(parts)):
        if is_whole:
            yield from top.loops([axis], None)
            continue
        whole = count - count % _SCAN
        for start, stop, width in ((0, whole, _SCAN), (whole, count, 1)):
            for at in code.range(start, stop, width):
                scope = top.along(axis, at, Lanes(width, width))
                terms = (scope.value(x) * code.size(stride) for x, stride in updates.store.computed)
                offsets = sum(terms, code.integer(0)).splat(width)
                is_own = (offsets >= own[0] * length) & (offsets < own[1] * length)
                for lane in set_bits(bitmask(is_own)):
                    yield top.at([axis], [at + lane])
