"""The register tile: the innermost loop of every matrix product here."""

from collections.abc import Iterator, Sequence

import numpy as np

from lamella.backends.cpu.codegen.function import Variable
from lamella.backends.cpu.codegen.values import F32, Int, Lanes, Pointer, Value, smaller
from lamella.backends.cpu.kernels.formula import copy
from lamella.backends.cpu.schedule import Kernel, Schedule
from lamella.backends.cpu.target import Target, Tile
from lamella.backends.strided.views import View
from lamella.graph import Array
from lamella.sizes import Size, ceil_divide, hint

UNROLL = 4
_CHAINS = 8  # Independent sums that keep two multiply-add units of four cycles' latency busy.


def choose_tile(target: Target, rows: Size, columns: Size) -> Tile:
    """The tile that takes the fewest cycles, counting what it computes past the edges."""

    def cycles(tile: Tile) -> float:
        whole, rest = divmod(max(hint(rows), 1), tile.rows)
        panels = hint(ceil_divide(columns, tile.vectors * target.lanes))
        total = whole * _cycles(tile) + (_cycles(Tile(rest, tile.vectors)) if rest else 0)
        return total * panels * (1 + 0.05 * target.tiles.index(tile))

    return min(target.tiles, key=cycles)


def _cycles(tile: Tile) -> float:
    """One step of the depth is bound by multiply-adds, by their latency, or by loads."""
    return max(tile.rows * tile.vectors, _CHAINS, tile.rows + tile.vectors + 2) / 2


class Sums:
    """A tile of sums in registers."""

    def __init__(self, k: Kernel, rows: int, vectors: int) -> None:
        self.k, self.width = k, vectors * k.target.lanes
        self.lanes = Lanes(k.target.lanes, k.target.lanes)
        zero = k.constant(0, F32, k.target.lanes)
        self.cells = [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def multiply(
        self,
        rows: Sequence[Pointer],
        panel: Pointer,
        depth: Int,
        *,
        step: Int = 1,
        prefetcher: "Prefetcher | None" = None,
    ) -> None:
        """Add `depth` products. A row's elements lie `step` apart, and the panel is dense."""
        k, panel, rows = self.k, panel.settled(), [row.settled() for row in rows]
        for start, length in k.blocks(depth, UNROLL):
            block, starts = panel + start * self.width, [row + start * step for row in rows]
            for d in range(length) if isinstance(length, int) else k.range(length):
                weights = [(block + d * self.width + c).load(self.lanes) for c in self.columns]
                for row, cells in zip(starts, self.cells, strict=True):
                    value = (row + d * step).load().spread(self.lanes.width)
                    for cell, weight in zip(cells, weights, strict=True):
                        cell.value = value.fma(weight, cell.value)
            if prefetcher is not None:
                prefetcher.fetch()

    @property
    def columns(self) -> range:
        return range(0, self.width, self.lanes.width)

    def __iter__(self) -> Iterator[tuple[int, int, Variable]]:
        """Each cell, after its row and its first column."""
        for row, cells in enumerate(self.cells):
            yield from ((row, c, cell) for c, cell in zip(self.columns, cells, strict=True))

    def store(self, block: Pointer, row_stride: Int) -> None:
        for row, column, cell in self:
            (block + row * row_stride + column).store(cell.value)


class Prefetcher:
    """Draws the next block of weights into the cache, spread evenly over the work on this one."""

    def __init__(self, k: Kernel, start: Pointer, width: int, passes: Int) -> None:
        """`passes` is how often each weight is used, in panels `width` wide."""
        self._start, self._offset = start, k.variable(0)
        self._step = (UNROLL * width + passes - 1) // passes

    def fetch(self) -> None:
        (self._start + self._offset.value).prefetch()
        self._offset.value += self._step


def row_tiles(k: Kernel, count: Int, rest: Int, tile: Tile) -> Iterator[tuple[Int, int, Int]]:
    """Cover `count` rows with tiles. Yield each one's first row, its height, and its real rows.

    `rest` is what whole tiles leave over, if they leave anything. When that is not known yet, the
    last tile is one of a few heights, and its spare rows must repeat a real one.
    """
    whole = count - count % tile.rows
    for first in k.range(0, whole, tile.rows):
        yield first, tile.rows, tile.rows
    if isinstance(rest, int):
        for _ in k.when(rest > 0 and whole < count):
            yield whole, rest, rest
        return
    left: Value = k.integer(count - whole)
    heights = sorted({1, min(_CHAINS // tile.vectors, tile.rows - 1), tile.rows - 1})
    for below, height in zip((0, *heights), heights, strict=False):
        for _ in k.when((left > below) & (left <= height)):
            yield whole, height, left


def row_starts(first: Pointer, stride: Int, height: int, real: Int) -> list[Pointer]:
    """The rows of a tile from `row_tiles`, where they are evenly spaced."""
    spare = not isinstance(real, int)
    return [first + (smaller(row, real - 1) if spare else row) * stride for row in range(height)]


def pack(schedule: Schedule, matrices: View, depth_axes: int, width: int) -> View:
    """[..., *depth, columns] as [..., panels, *depth, width], so that a tile reads one stream."""
    *others, columns = matrices.shape
    batch = len(others) - depth_axes
    panels, whole = ceil_divide(columns, width), columns // width
    shape = (*others[:batch], panels, *others[batch:], width)

    if constant := matrices.constant():
        key, elements = constant

        def fill(array: Array) -> None:
            for panel, into in enumerate(np.moveaxis(array, batch, 0)):
                part = elements[..., panel * width : (panel + 1) * width]
                into[..., : part.shape[-1]] = part

        return schedule.packed((key, "panels", depth_axes, width), shape, fill)

    packed = View.dense(shape, F32)
    last = len(shape) - 1
    target = packed.permuted([*range(batch), *range(batch + 1, last), batch, last])
    rest = columns - whole * width
    copy(schedule, matrices.split(-1, whole, width), target.sliced(-2, 0, whole))
    tail = matrices.sliced(-1, whole * width, rest).split(-1, 1, rest)
    copy(schedule, tail, target.sliced(-2, whole, 1).sliced(-1, 0, rest))
    return packed
