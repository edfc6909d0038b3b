"""Cumulative sums and products, with vectors across lines.

Each line is combined in its own order. So floats round as in NumPy and onnxruntime, and the sums of
numbers that are not negative never fall, which a tree of partial sums would not promise.

A few long lines are cut into blocks of a fixed size, which are scanned as lines of their own. A
second step adds the totals of the earlier blocks. That rounds less, and such sums still never fall.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lamella import layers
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.function import Variable, dot, unravel
from lamella.backends.cpu.codegen.operations import instruction_for
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import F16, F32, Int, Lanes, Value, larger, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.lines import as_lines
from lamella.backends.cpu.kernels.registry import kernel_for
from lamella.backends.cpu.partition import ParallelAxis
from lamella.backends.generating.views import View
from lamella.graph import DType
from lamella.layers.reduction import Accumulation
from lamella.sizes import Size, ceil_divide, maximum, minimum, product, same

_ROWS = 4  # Contiguous lines that advance together, through transposed square tiles.
_ROWS_AHEAD = 2
_LONG, _FEW_LINES = 1 << 16, 8  # Lines are cut from this length up, if there are no more of them.
_BLOCK = 4000  # With a power of two, blocks that advance together would share cache sets.
_COLUMNS, _MOST_UNITS = 16, 128  # Lines in a unit of work, and units in a task.


def _log_add_exp(a: Value, b: Value) -> Value:
    exp, log1p = instruction_for("exp", a.dtype), instruction_for("log1p", a.dtype)
    assert exp and log1p
    gap = a.equals(b).select(0, -abs(a - b))  # Equal infinities have no difference.
    return (a > b).select(a, b) + log1p(exp(gap))


# Each operation, its identity, and its cycles for a vector.
_OPERATIONS = {
    Accumulation.SUM: (operator.add, 0, 4),
    Accumulation.PRODUCT: (operator.mul, 1, 4),
    Accumulation.LOG_SUM_EXP: (_log_add_exp, -math.inf, 80),
}


class _Scan(NamedTuple):
    operation: Accumulation
    exclusive: bool
    reverse: bool
    dtype: DType  # Of the totals.

    @property
    def cycles(self) -> int:
        return _OPERATIONS[self.operation][2]

    def identity(self, code: Kernel, width: int) -> Value:
        return code.constant(_OPERATIONS[self.operation][1], self.dtype, width)

    def combine(self, a: Value, b: Value) -> Value:
        total: Value = _OPERATIONS[self.operation][0](a, b)
        return total

    def advance(self, total: Variable, x: Value) -> Value:
        """Take in the next elements, and return their outputs."""
        before = total.value
        total.value = self.combine(before, x)
        return before if self.exclusive else total.value

    def blocks(self, code: Kernel, length: Int, size: int = 1) -> Iterator[tuple[Int, int]]:
        """The start and size of each block in turn. Those after the last whole one have size 1."""
        whole = length if size == 1 else length - length % size
        for start, stop, step in [(0, whole, size), (whole, length, 1)][: 1 + (size > 1)]:
            for at in code.range(start, stop, step):
                yield (length - at - step if self.reverse else at), step


@kernel_for(layers.Cumulative)
def cumulative(builder: CpuBuilder, layer: layers.Cumulative, inputs: Sequence[View]) -> list[View]:
    x, axis = inputs[0], layer.axis([source.described for source in layer.sources])
    y = View.dense(x.shape, x.dtype, x.order)
    if not same(product(x.shape), 0):
        dtype = F32 if x.dtype == F16 else x.dtype
        scan = _Scan(Accumulation(layer.operation), layer.exclusive, layer.reverse, dtype)
        source, target = (as_lines(builder, view, axis, x.order) for view in (x, y))
        inner = source.shape[2]
        if same(inner, 1) and source.is_contiguous(1):
            _scan_rows(builder, scan, source.permuted((0, 1)), target.permuted((0, 1)))
        else:
            few = isinstance(inner, int) and inner <= 2 * _COLUMNS
            builder.write(
                "cumulative", None, _few_columns if few else _columns, scan, source, target
            )
    return [y]


def _scan_rows(builder: CpuBuilder, scan: _Scan, x: View, y: View) -> None:
    """At any size, only the first step or only the other two have work."""
    lines, length = x.shape
    cut: Size = lines * minimum(minimum(length // _LONG, _FEW_LINES // maximum(lines, 1)), 1)
    # A block's product may overflow where the line's does not, and float16 would round twice.
    if scan.operation == Accumulation.PRODUCT or x.dtype != scan.dtype:
        cut = 0
    if not same(cut, lines):
        builder.write("cumulative", None, _rows, scan, x.sliced(0, 0, lines - cut), y)
    if not same(cut, 0):
        x, y = (z.sliced(0, 0, cut) for z in (x, y))
        count, rest = length // _BLOCK, length % _BLOCK
        whole = [z.sliced(1, rest * scan.reverse, length - rest) for z in (x, y)]
        source, target = (z.split(1, count, _BLOCK) for z in whole)
        totals = View.dense((cut, count), scan.dtype)
        builder.write("cumulative_blocks", None, _rows, scan, source, target, totals)
        rests = [z.sliced(1, 0 if scan.reverse else length - rest, rest) for z in (x, y)]
        builder.write("cumulative_carry", None, _carry, scan, totals, target, rests)


def _at(code: Kernel, x: View, *place: Int) -> Pointer:
    return code.pointer(x) + dot(place, code.sizes(x.strides[: len(place)]))


def _rows(code: Kernel, scan: _Scan, x: View, y: View, totals: View | None = None) -> None:
    """The lines run along the last axis."""
    (*shape, length), lines = code.sizes(x.shape), code.size(product(x.shape[:-1]))
    units = code.units(ceil_divide(product(x.shape[:-1]), _ROWS), x.shape[-1] * scan.cycles + 10)
    shape = [larger(size, 1) for size in shape]
    for first in code.range(units[0] * _ROWS, units[1] * _ROWS, _ROWS):
        for together in code.branches(first + _ROWS <= lines):
            count = _ROWS if together else 1
            for line in [first] if together else code.range(first, lines):
                places = [unravel(line + n, shape) for n in range(count)]
                sources, targets = ([_at(code, z, *place) for place in places] for z in (x, y))
                total = Variable(scan.identity(code, count))
                for at, size in scan.blocks(code, length, count):
                    tile = _transposed(code, [(p + at).load(Lanes(size, size)) for p in sources])
                    for n in reversed(range(size)) if scan.reverse else range(size):
                        tile[n] = scan.advance(total, tile[n])
                    for target, row in zip(targets, _transposed(code, tile), strict=True):
                        (target + at).store(row)
                if totals:
                    (code.pointer(totals) + line).store(total.value)


def _carry(code: Kernel, scan: _Scan, totals: View, y: View, rests: Sequence[View]) -> None:
    """Put the earlier blocks' total into each block, and scan the rest that follows the last."""
    count, cycles = code.size(totals.shape[1]), _BLOCK * scan.cycles // 8
    lines, (start, stop) = code.parallel(
        cycles,
        ParallelAxis(totals.shape[0], fetch_cycles=totals.shape[1] * scan.cycles),
        ParallelAxis(totals.shape[1]),
    )
    for line in code.range(*lines):
        carried = Variable(scan.identity(code, 1))
        for n in code.range(stop):
            block = count - 1 - n if scan.reverse else n
            for _ in code.when(n >= start):
                for at, lanes in code.vectors(_BLOCK):
                    place = _at(code, y, line, block) + at
                    place.store(scan.combine(carried.value, place.load(lanes)), lanes)
            carried.value = scan.combine(carried.value, _at(code, totals, line, block).load())
        for _ in code.when(code.integer(stop).equals(count)):
            total, (source, target) = Variable(scan.identity(code, 1)), rests
            for at, _ in scan.blocks(code, code.size(source.shape[1])):
                own = scan.advance(total, (_at(code, source, line) + at).load())
                (_at(code, target, line) + at).store(scan.combine(carried.value, own))


def _transposed(code: Kernel, rows: Sequence[Value]) -> list[Value]:
    # LLVM finds the shuffles that move these lanes.
    return [code.vector([row.lane(n) for row in rows], len(rows)) for n in range(rows[0].width)]


def _few_columns(code: Kernel, scan: _Scan, x: View, y: View) -> None:
    """The totals stay in registers."""
    inner = int(x.shape[2])
    lanes = Lanes(1 << (inner - 1).bit_length(), inner)
    for plane in code.range(*code.units(x.shape[0], x.shape[1] * scan.cycles + 10)):
        total = Variable(scan.identity(code, lanes.width))
        for index, _ in scan.blocks(code, code.size(x.shape[1])):
            result = scan.advance(total, _at(code, x, plane, index).load(lanes))
            _at(code, y, plane, index).store(result, lanes)


def _columns(code: Kernel, scan: _Scan, x: View, y: View) -> None:
    """The totals are in scratch memory, so that a task reads long stretches of each row."""
    (outer, length, inner), width = x.shape, code.target.lanes
    planes, (start, stop) = code.parallel(
        length * scan.cycles * 2,
        ParallelAxis(outer, fetch_cycles=length * 40),
        ParallelAxis(ceil_divide(inner, _COLUMNS), _MOST_UNITS),
    )
    totals, first = code.scratch(_COLUMNS * _MOST_UNITS, scan.dtype), start * _COLUMNS
    count = smaller(stop * _COLUMNS, code.size(inner)) - first
    for plane in code.range(*planes):
        for at in code.range(0, count, width):
            (totals + at).store(scan.identity(code, width))
        for index, _ in scan.blocks(code, code.size(length)):
            source, target = (_at(code, z, plane, index) + first for z in (x, y))
            for at, lanes in code.vectors(count):
                # The hardware does not foresee the next row, if a task has only a part of each.
                (
                    source + at + _ROWS_AHEAD * code.size(x.strides[1]) * (-1) ** scan.reverse
                ).prefetch()
                (
                    target + at + _ROWS_AHEAD * code.size(y.strides[1]) * (-1) ** scan.reverse
                ).prefetch()
                total = Variable((totals + at).load(Lanes(width, width)))
                (target + at).store(scan.advance(total, (source + at).load(lanes)), lanes)
                (totals + at).store(total.value)
