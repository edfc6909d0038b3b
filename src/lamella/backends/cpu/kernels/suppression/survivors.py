"""The boxes that suppression has kept, in a grid that finds those which a new box may overlap.

Two intervals whose intersection over union exceeds t still meet when each is shrunk to its *core*,
the middle (1 - t) / (1 + t) of it, and two boxes overlap no more than their sides do. Each cell and
each row of the grid has the bounds of its boxes' cores. Only these bounds decide what is skipped,
so a box may go in any cell: choosing by its centre merely keeps them tight.

The grid starts as one cell, and is rebuilt with twice the side whenever the boxes have quadrupled.
"""

import math
from collections.abc import Iterator, Sequence

from lamella.backends.cpu.codegen.bitmasks import bitmask, set_bits
from lamella.backends.cpu.codegen.function import Variable
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import BOOL, I64, Int, Lanes, Operand, Value
from lamella.backends.cpu.kernel import Kernel
from lamella.graph import DType
from lamella.sizes import Size, minimum

_FIRST_SIDE, _LAST_SIDE = 8, 64  # The hits among a row's cells are the bits of one word.
_BOXES_PER_CELL = 8  # In a new grid.
_MARGIN = 0.99  # Cores are a little wider than they need be, to allow for rounding.
_LEAST_AREA = 2.0**-100  # Near underflow, rounding is coarser than that, so a box is its own core.


class Survivors:
    """A box is its low corner, its high corner, its area and, if `labelled`, a class.

    Boxes of different classes do not suppress each other.
    """

    def __init__(self, code: Kernel, most: Size, dtype: DType, *, labelled: bool = False) -> None:
        self.code, self._dtype, self._fields, lanes = code, dtype, 5 + labelled, code.target.lanes
        self._lanes = Lanes(lanes, lanes)
        self._boxes = code.scratch(most * self._fields, dtype)  # In order, each with its area.
        # A cell is a linked list of chunks, each with a vector for each field.
        chunks = most // lanes + minimum(most // _BOXES_PER_CELL, _LAST_SIDE**2) + 1
        self._chunks = code.scratch(chunks * self._fields * lanes, dtype)
        self._links = code.scratch(chunks, I64)
        self._newest = code.scratch(_LAST_SIDE**2, I64)  # Each cell's last chunk * lanes + lane.
        # [row, edge, column] for the cells. A last row has the bounds of the whole rows.
        self._bounds = code.scratch((_LAST_SIDE + 1) * 4 * _LAST_SIDE, dtype)
        self._count, self._side, self._chunk_count = (code.variable(0) for _ in range(3))
        self._origin, self._scale = ([self._float(0) for _ in range(2)] for _ in range(2))

    @property
    def count(self) -> Value:
        return self._count.value

    def begin(self, least_overlap: Value) -> None:
        """Forget all boxes. No threshold will be under `least_overlap`."""
        self._trim = _MARGIN * least_overlap / (1 + least_overlap)
        self._count.value = 0
        self._clear(self.code.integer(1))

    def admit(
        self, corners: Sequence[Value], overlap: Value, label: Value | None = None
    ) -> Iterator[Value]:
        """Keep a box unless it overlaps a kept one by more. If so, yield its number among those."""
        box = with_area(corners) + ([] if label is None else [label.cast(self._dtype)])
        for _ in self.code.when(self.is_clear(box, overlap)):
            yield self.add(box)

    def add(self, box: Sequence[Value]) -> Value:
        """Keep a box, and return its number."""
        code, number = self.code, self.count
        for field, value in enumerate(box):
            (self._boxes + (number * self._fields + field)).store(value)
        self._count.value += 1
        first, side = Variable(number), (2 * self._side.value).intrinsic("smax", _FIRST_SIDE)
        for _ in code.when(self.count.equals(side * side * _BOXES_PER_CELL) & (side <= _LAST_SIDE)):
            self._clear(side)
            self._fit()
            first.value = 0
        for kept in code.range(first.value, self.count):
            self._insert(self._box(kept))
        return number

    def is_clear(self, box: Sequence[Value], overlap: Value) -> Value:
        """Whether a box overlaps no kept one by more than `overlap`."""
        code, core = self.code, self.core(box)
        clear = Variable(code.constant(True, BOOL))
        for search in code.forever():
            search.unless(overlap < 1)
            for row in self._hits(_LAST_SIDE, core):
                for column in self._hits(row, core):
                    newest = (self._newest + (row * _LAST_SIDE + column)).load()
                    chunk = Variable(newest >> (self._lanes.width.bit_length() - 1))
                    for cell in code.forever():
                        cell.unless(chunk.value >= 0)
                        kept = [field.load(self._lanes) for field in self._fields_of(chunk.value)]
                        clear.value = bitmask(_clashes(kept, box, overlap)).equals(0)
                        search.unless(clear.value)
                        chunk.value = (self._links + chunk.value).load()
            search.unless(code.constant(False, BOOL))
        return clear.value

    def _hits(self, row: Int, core: Sequence[Value]) -> Iterator[Value]:
        """Loop over the columns of a row of bounds that a core meets."""
        hits = self.code.variable(0)
        for at in self.code.range(0, self._side.value, self._lanes.width):
            edges = [edge.load(self._lanes) for edge in self._edges(row, at)]
            meets = [(edges[n] <= core[2 + n]) & (edges[2 + n] >= core[n]) for n in range(2)]
            hits.value |= bitmask(meets[0] & meets[1]) << at
        yield from set_bits(hits.value)

    def _insert(self, box: Sequence[Value]) -> None:
        code, width, last = self.code, self._lanes.width, (self._side.value - 1).cast(self._dtype)
        places = zip(_centre(box), self._origin, self._scale, strict=True)
        row, column = (
            _lesser(_greater((x - origin.value) * scale.value, 0), last).cast(I64)
            for x, origin, scale in places
        )
        core = self.core(box)
        for edges in (self._edges(row, column), self._edges(_LAST_SIDE, row)):
            for n, edge in enumerate(edges):
                edge.store((_lesser if n < 2 else _greater)(core[n], edge.load()))
        newest = self._newest + (row * _LAST_SIDE + column)
        slot = Variable(newest.load() + 1)
        for _ in code.when((slot.value % width).equals(0)):
            chunk = self._chunk_count.value
            (self._links + chunk).store(slot.value // width - 1)
            for field in self._fields_of(chunk):
                field.store(
                    code.constant(math.nan, self._dtype, width)
                )  # Such a box overlaps none.
            slot.value, self._chunk_count.value = chunk * width, chunk + 1
        newest.store(slot.value)
        for field, value in zip(self._fields_of(slot.value // width), box, strict=True):
            (field + slot.value % width).store(value)

    def _clear(self, side: Value) -> None:
        code, width = self.code, self._lanes.width
        self._side.value, self._chunk_count.value = side, 0
        for row in code.range(side + 1):
            for at in code.range(0, side, width):
                for n, edge in enumerate(self._edges((row < side).select(row, _LAST_SIDE), at)):
                    edge.store(code.constant(math.inf if n < 2 else -math.inf, self._dtype, width))
        for row in code.range(side):
            for column in code.range(side):
                (self._newest + (row * _LAST_SIDE + column)).store(code.integer(-1))

    def _fit(self) -> None:
        """Spread the grid over the centres of the boxes so far."""
        lows, highs = ([self._float(x) for _ in range(2)] for x in (math.inf, -math.inf))
        for kept in self.code.range(self.count):
            for x, low, high in zip(_centre(self._box(kept)), lows, highs, strict=True):
                finite = (abs(x) < math.inf).select(x, math.nan)
                low.value, high.value = _lesser(finite, low.value), _greater(finite, high.value)
        for origin, scale, low, high in zip(self._origin, self._scale, lows, highs, strict=True):
            origin.value = low.value
            scale.value = self._side.value.cast(self._dtype) / (high.value - low.value)

    def core(self, box: Sequence[Value]) -> list[Value]:
        trim = (box[4] < _LEAST_AREA).select(0, self._trim)
        cuts = [(box[2 + n] - box[n]) * trim for n in range(2)]
        return [box[0] + cuts[0], box[1] + cuts[1], box[2] - cuts[0], box[3] - cuts[1]]

    def _box(self, number: Int) -> list[Value]:
        return [(self._boxes + (number * self._fields + n)).load() for n in range(self._fields)]

    def _fields_of(self, chunk: Value) -> list[Pointer]:
        start = self._chunks + chunk * (self._fields * self._lanes.width)
        return [start + n * self._lanes.width for n in range(self._fields)]

    def _edges(self, row: Int, column: Int) -> list[Pointer]:
        start = self._bounds + (row * (4 * _LAST_SIDE) + column)
        return [start + n * _LAST_SIDE for n in range(4)]

    def _float(self, number: float) -> Variable:
        return Variable(self.code.constant(number, self._dtype))


def with_area(corners: Sequence[Value]) -> list[Value]:
    return [*corners, (corners[2] - corners[0]) * (corners[3] - corners[1])]


def _clashes(a: Sequence[Value], b: Sequence[Value], overlap: Value) -> Value:
    """Rounded as the reference rounds, so that both decide alike. A NaN spoils its box's area."""
    sides = [_greater(_lesser(a[2 + n], b[2 + n]) - _greater(a[n], b[n]), 0) for n in range(2)]
    shared = sides[0] * sides[1]
    clashes = shared / (a[4] + b[4] - shared) > overlap
    return clashes & a[5].equals(b[5]) if len(a) > 5 else clashes


def _centre(box: Sequence[Value]) -> list[Value]:
    """Twice the centre, which serves as well."""
    return [box[n] + box[2 + n] for n in range(2)]


def _lesser(a: Value, b: Operand) -> Value:
    """One instruction, which gives `b` if either is NaN."""
    return (a < b).select(a, b)


def _greater(a: Value, b: Operand) -> Value:
    return (a > b).select(a, b)
