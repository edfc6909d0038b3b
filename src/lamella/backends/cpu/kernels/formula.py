"""The loop nest around any formula, and the copies that other kernels need."""

from collections.abc import Sequence

import numpy as np

from lamella.backends.cpu.codegen.function import Odometer
from lamella.backends.cpu.render import Scope, reducing_width
from lamella.backends.cpu.schedule import LEAST_CYCLES, Schedule
from lamella.backends.strided.accesses import Access, Accesses, Run, axes_of
from lamella.backends.strided.views import View
from lamella.formula.expression import Axis, Expression, as_expression
from lamella.graph import DType
from lamella.sizes import Size, ceil_divide, hint, maximum, minimum, product, round_up, same


def assign(
    schedule: Schedule, name: str, target: View, axes: Sequence[Axis], value: Expression
) -> None:
    """Store `value` at every position of `axes` in `target`."""
    if any(same(extent, 0) for extent in target.shape):
        return
    accesses = Accesses([value], Access.of(target, axes))
    runs = accesses.runs(axes[axis] for axis in target.order)
    vector = _vector_run(accesses, runs)

    # A reduction is computed once for the positions that it does not depend on, so loops over
    # those go inside and stay within one task.
    varying = {axis for reduction in accesses.reductions for axis in reduction.axes}
    inner = [run for run in runs if accesses.reductions and run.axes[-1] not in varying]
    outer = [run for run in runs if not any(run is other for other in (*inner, vector))]
    shared_vector = vector if not any(run is vector for run in inner) else None

    with schedule.kernel(name) as k:
        width = k.target.lanes
        if shared_vector and accesses.reductions:
            width = reducing_width(k, shared_vector.extent)
        reduced = sum(product(axis.extent for axis in r.over) for r in accesses.reductions)
        cycles = (product(run.extent for run in inner) + reduced) * (1 + accesses.cost() // 3)

        def nest(scope: Scope, loops: Sequence[Run]) -> None:
            scope.hoist()
            if not loops:
                scope.store(value)
            elif loops[0] is vector:
                for start, lanes in k.vectors(k.size(loops[0].extent)):
                    nest(scope.along(loops[0], start, lanes), loops[1:])
            else:
                for position in k.range(k.size(loops[0].extent)):
                    nest(scope.at(loops[:1], [position]), loops[1:])

        # A unit of work is one position of the outer loops and one piece of the vector axis.
        extent: Size = shared_vector.extent if shared_vector else 1
        piece = round_up(ceil_divide(LEAST_CYCLES * width, maximum(cycles, 1)), max(width, 16))
        counts = [*(run.extent for run in outer), ceil_divide(extent, piece)]
        units = product(counts) * minimum(product(run.extent for run in inner), 1)
        start, stop = k.share(units, ceil_divide(minimum(extent, piece) * cycles, width) + 4)
        top, odometer = Scope(k, accesses).hoist(), Odometer(k, k.sizes(counts), start)
        for _ in k.range(start, stop):
            *positions, number = odometer.digits
            scope = top.at(outer, positions).hoist()
            if shared_vector is None:
                nest(scope, inner)
            else:
                window = None if same(counts[-1], 1) else (number * k.size(piece), k.size(piece))
                for at, lanes in k.vectors(k.size(extent), window, width):
                    nest(scope.along(shared_vector, at, lanes), inner)
            odometer.advance()


def _vector_run(accesses: Accesses, runs: Sequence[Run]) -> Run | None:
    """The run along which the target is contiguous, unless reductions vectorise better alone."""
    assert accesses.store is not None
    if not runs or not same(accesses.store.strides[runs[-1].axes[-1]], 1):
        return None
    axis = runs[-1].axes[-1]
    for reduction in accesses.reductions:
        own = Accesses([reduction])
        long = [a for a in reduction.over if own.is_contiguous(a)]
        if axis in reduction.axes and long and hint(product(a.extent for a in reduction.over)) >= 8:
            return None
    return runs[-1]


def copy(schedule: Schedule, source: View, target: View) -> None:
    axes = axes_of(target.shape)
    assign(schedule, "copy", target, axes, source.tensor[axes])


def fill(schedule: Schedule, target: View, number: float) -> None:
    assign(schedule, "fill", target, axes_of(target.shape), as_expression(number, target.dtype))


def arranged(
    schedule: Schedule, source: View, order: Sequence[int], dtype: DType | None = None
) -> View:
    """A dense copy with this order of axes. Weights are copied now, not on every run."""
    dtype = source.dtype if dtype is None else dtype
    if constant := source.constant():
        key, elements = (constant[0], tuple(order), dtype.name), constant[1].transpose(order)
        view = schedule.packed(key, elements.shape, lambda a: np.copyto(a, elements), dtype)
        return view.permuted(np.argsort(order).tolist())
    target = View.dense(source.shape, dtype, order)
    copy(schedule, source, target)
    return target


def contiguous(schedule: Schedule, view: View, axis: int = -1) -> View:
    """The view itself if it is contiguous along an axis, and otherwise a copy that is."""
    if view.is_contiguous(axis):
        return view
    axis %= view.rank
    return arranged(schedule, view, [*(other for other in range(view.rank) if other != axis), axis])
