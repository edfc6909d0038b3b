"""The loop nest around any formula, and the copies that other kernels need."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.function import IndexCounter
from lamella.backends.cpu.codegen.narrow import register_type
from lamella.backends.cpu.codegen.values import F32, F64, unsigned
from lamella.backends.cpu.complex_pairs import in_reals
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.transposing import write_transposing
from lamella.backends.cpu.partition import LEAST_CYCLES
from lamella.backends.cpu.render import Scope, reducing_width
from lamella.backends.generating.accesses import Access, Accesses, MergedAxis, axes_of
from lamella.backends.generating.views import View
from lamella.formula import cast
from lamella.formula.expression import Axis, Expression, Load, Reduction, as_expression
from lamella.graph import DType
from lamella.sizes import Size, ceil_divide, hint, maximum, minimum, product, round_up, same

_LONG, _MANY_UNITS = 1 << 14, 16


def assign(
    builder: CpuBuilder, name: str, target: View, axes: Sequence[Axis], value: Expression
) -> None:
    """Store `value` at every position of `axes` in `target`."""
    if any(same(extent, 0) for extent in target.shape):
        return
    target, axes, value = in_reals(target, axes, value)
    if isinstance(value, Load) and value.dtype == target.dtype != register_type(value.dtype):
        bits = unsigned(value.dtype)  # A copy needs no conversion to a register's type and back.
        target, source = replace(target, dtype=bits), replace(value.source, dtype=bits)
        value = source.tensor[value.indices]
    accesses = Accesses([value], Access.of(target, axes))
    for node in accesses.reductions:
        if _is_long(builder, node, axes):
            rest = value.replaced(node, _ahead(builder, node, axes))
            return assign(builder, name, target, axes, rest)
    loop_axes = accesses.merged_axes(axes[axis] for axis in target.order)
    if write_transposing(builder, name, accesses, loop_axes, value):
        return None
    return builder.write(
        name, None, _write, accesses, loop_axes, _vector_axis(accesses, loop_axes), value
    )


def _is_long(builder: CpuBuilder, node: Reduction, axes: Sequence[Axis]) -> bool:
    """Whether a reduction has too few results to share out, and an axis to cut it along."""
    extents = [hint(axis.extent) for axis in node.over]
    if node.dtype != F32 or math.prod(extents) < _LONG or sum(n > 1 for n in extents) < 2:
        return False
    results = hint(product(axis.extent for axis in axes if axis in node.axes))
    return results < _MANY_UNITS * builder.target.lanes and node.axes <= set(axes)


def _ahead(builder: CpuBuilder, node: Reduction, axes: Sequence[Axis]) -> Expression:
    """Compute a reduction in two steps, the second of which reduces its slowest axis."""
    accesses, free = Accesses([node]), [axis for axis in axes if axis in node.axes]
    cut = next(axis for axis in accesses.slowest_first(node.over) if hint(axis.extent) > 1)
    places, rest = [cut, *free], tuple(axis for axis in node.over if axis is not cut)
    dtype = F32 if node.operation in ("minimum", "maximum") else F64
    partial, total = (View.dense(tuple(x.extent for x in y), dtype) for y in (places, free))
    first = Reduction(dtype, node.operation, rest, cast(node.body, dtype))
    assign(builder, "reduction", partial, places, first)
    second = Reduction(dtype, node.operation, (cut,), partial.tensor[places])
    assign(builder, "reduction", total, free, second)
    return cast(total.tensor[free], F32)


def _write(
    code: Kernel,
    accesses: Accesses,
    loop_axes: Sequence[MergedAxis],
    vector: MergedAxis | None,
    value: Expression,
) -> None:
    # A reduction is computed once for the positions that it does not depend on, so loops over
    # those go inside and stay within one task.
    varying = {axis for reduction in accesses.reductions for axis in reduction.axes}
    inner = [x for x in loop_axes if accesses.reductions and x.axes[-1] not in varying]
    outer = [x for x in loop_axes if not any(x is other for other in (*inner, vector))]
    # The vector axis is shared out between tasks too, unless it is one of the inner loops.
    shared_vector = vector if not any(x is vector for x in inner) else None

    width = code.target.lanes
    if shared_vector and accesses.reductions:
        width = reducing_width(code, shared_vector.extent, accesses)
    streams = 2 * (
        1 + min(len(accesses.loads), 2)
    )  # Cycles in which memory moves a vector of each.
    reduced = sum(product(axis.extent for axis in r.over) for r in accesses.reductions)
    cycles = (product(x.extent for x in inner) + reduced) * (streams + accesses.cost() // 3)

    along = [x.strides.get(vector.axes[-1], 0) for x in accesses.loads.values() if vector]
    cycles += sum(width // 2 for stride in along if hint(stride) > 1)  # Loaded lane by lane.

    def store_all(scope: Scope) -> None:
        for innermost in scope.loops(inner, vector, hoist=True):
            innermost.store(value)

    # A unit of work is one position of the outer loops and one piece of the vector axis.
    extent: Size = shared_vector.extent if shared_vector else 1
    piece = round_up(ceil_divide(LEAST_CYCLES // 2 * width, maximum(cycles, 1)), max(width, 16))
    counts = [*(x.extent for x in outer), ceil_divide(extent, piece)]
    units = product(counts) * minimum(product(x.extent for x in inner), 1)
    start, stop = code.units(units, ceil_divide(minimum(extent, piece) * cycles, width) + 4)
    top, counter = Scope(code, accesses).hoist(), IndexCounter(code, code.sizes(counts), start)
    for _ in code.range(start, stop):
        *positions, number = counter.digits
        scope = top.at(outer, positions).hoist()
        if shared_vector is None:
            store_all(scope)
        else:
            whole = same(counts[-1], 1)
            window = None if whole else (number * code.size(piece), code.size(piece))
            for at, lanes in code.vectors(code.size(extent), window, width):
                store_all(scope.along(shared_vector, at, lanes))
        counter.advance()


def _vector_axis(accesses: Accesses, loop_axes: Sequence[MergedAxis]) -> MergedAxis | None:
    """The axis along which the target is contiguous, unless reductions vectorise better alone."""
    assert accesses.store is not None
    if not loop_axes or not same(accesses.store.strides[loop_axes[-1].axes[-1]], 1):
        return None
    axis = loop_axes[-1].axes[-1]
    for reduction in accesses.reductions:
        own = Accesses([reduction])
        long = [a for a in reduction.over if own.is_contiguous(a)]
        if axis in reduction.axes and long and hint(product(a.extent for a in reduction.over)) >= 8:
            return None
    return loop_axes[-1]


def copy(builder: CpuBuilder, source: View, target: View) -> None:
    axes = axes_of(target.shape)
    assign(builder, "copy", target, axes, source.tensor[axes])


def fill(builder: CpuBuilder, target: View, number: float) -> None:
    assign(builder, "fill", target, axes_of(target.shape), as_expression(number, target.dtype))


def arranged(
    builder: CpuBuilder, source: View, order: Sequence[int], dtype: DType | None = None
) -> View:
    """A dense copy with this order of axes. Weights are copied now, not on every run."""
    dtype = source.dtype if dtype is None else dtype
    if constant := source.constant():
        key, elements = (constant[0], tuple(order), dtype.name), constant[1].transpose(order)
        view = builder.packed(key, elements.shape, lambda a: np.copyto(a, elements), dtype)
        return view.permuted(np.argsort(order).tolist())
    target = View.dense(source.shape, dtype, order)
    copy(builder, source, target)
    return target


def contiguous(builder: CpuBuilder, view: View, axis: int = -1) -> View:
    """The view itself if it is contiguous along an axis, and otherwise a copy that is."""
    if view.is_contiguous(axis):
        return view
    axis %= view.rank
    return arranged(builder, view, [*(other for other in range(view.rank) if other != axis), axis])
