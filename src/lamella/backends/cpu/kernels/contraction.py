"""The one contraction behind MatMul and convolution.

Each output row (a pixel or a token) is the product of some runs of input elements with a matrix of
packed weights. Nothing is copied into a matrix first: the kernel works out where each run starts.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lamella.backends.cpu.codegen.function import Odometer, dot, unravel
from lamella.backends.cpu.codegen.values import (
    ADDRESS,
    BOOL,
    F32,
    I64,
    Int,
    Lanes,
    Pointer,
    Value,
    larger,
    smaller,
)
from lamella.backends.cpu.kernels.arithmetic import FLOATS, NIBBLES, Arithmetic
from lamella.backends.cpu.kernels.epilogue import Epilogue
from lamella.backends.cpu.kernels.tile import Prefetcher, Sums, choose_tile, pack, row_tiles
from lamella.backends.cpu.schedule import LEAST_CYCLES, TASKS_PER_THREAD, Kernel, Schedule
from lamella.backends.cpu.target import Tile
from lamella.backends.strided.views import View
from lamella.layers.window import WindowAxis
from lamella.sizes import Size, ceil_divide, hint, maximum, minimum, product, round_up, same

_MOST_ROWS = 384  # In one task. More would gain nothing, as its weights are reused enough.
_STAGED_COLUMNS = 64  # The least that converting a tile of rows should serve.
_LINE = 64
_LIGHT = 16  # The cost of an epilogue that is worth repeating for each register of a tile.


class Span(NamedTuple):
    """An axis through the input: its extent, and its stride in elements."""

    extent: Size
    stride: Size


class Border(NamedTuple):
    """A spatial axis along which some taps fall on padding."""

    axis: WindowAxis
    stride: Size


@dataclass
class Contraction:
    """`output[batch, row, group, column] = sum(source[batch, row, group, depth] * weights[...])`.

    `weights` is [*batch, groups, *depth, columns], with extents of 1 where a batch axis repeats
    them. With `borders`, one for each of the last row axes, the windows' taps come before `depth`.
    """

    source: View
    weights: View
    rows: Sequence[Span]
    depth: Sequence[Span]
    batch: Sequence[Span] = ()
    group_stride: Size = 0
    borders: Sequence[Border] = ()
    padding: View | None = None  # With borders: the pixel that taps outside the source read.
    arithmetic: Arithmetic = FLOATS


def contract(schedule: Schedule, name: str, problem: Contraction, epilogue: Epilogue) -> None:
    rows = product(span.extent for span in problem.rows)
    tile = choose_tile(schedule.target, rows, problem.weights.shape[-1])
    depth_axes = problem.weights.rank - len(problem.batch) - 2
    packed = pack(
        schedule,
        problem.weights,
        depth_axes,
        tile.vectors * schedule.target.lanes,
        problem.arithmetic,
    )
    with schedule.kernel(name + problem.arithmetic.name) as k:
        _Generator(k, problem, epilogue, tile, packed).emit()


class _Generator:
    def __init__(
        self,
        k: Kernel,
        problem: Contraction,
        epilogue: Epilogue,
        tile: Tile,
        packed: View,
    ) -> None:
        self.k, self.problem, self.epilogue, self.tile = k, problem, epilogue, tile
        self.packed, self.arithmetic = packed, problem.arithmetic
        self.width = tile.vectors * k.target.lanes
        self.rows = product(span.extent for span in problem.rows)
        self.row_spans = list(problem.rows) if problem.borders else _merged(problem.rows)
        self.depth = problem.depth if self.arithmetic is NIBBLES else _merged(problem.depth)
        self.taps = math.prod(border.axis.window for border in problem.borders)
        self.panel_size = product(packed.shape[-2:])
        self.groups, self.group_panels = packed.shape[len(problem.batch) :][:2]
        self.columns = problem.weights.shape[-1]
        self.output_runs = epilogue.accesses.runs(epilogue.rows[len(problem.batch) :])
        self.runs = [*epilogue.unmerged[: len(problem.batch)], *self.output_runs]
        self.table = k.scratch(self.taps * tile.rows, ADDRESS)
        self.spill = k.local(tile.rows * self.width, self.arithmetic.total)
        # Rows that are not yet operands are converted, a tile at a time, into one run each.
        self.stage = None
        if self.arithmetic.group > 1 or problem.source.dtype != F32:
            if not same(self.depth[-1].stride, 1):
                self.depth = [*self.depth, Span(1, 1)]
            length = self.taps * product(span.extent for span in self.depth)
            self.stage_stride = round_up(length, 2 * _LINE) + _LINE * 3
            self.stage = k.scratch(tile.rows * self.stage_stride, self.arithmetic.operand)

    def emit(self) -> None:
        """A task multiplies a block of rows by a block of panels that fits the level-2 cache."""
        k, problem, tile = self.k, self.problem, self.tile
        panels = self.groups * self.group_panels
        row_block, panel_block = self._block_sizes(panels)
        counts = [span.extent for span in problem.batch]
        counts += [ceil_divide(self.rows, row_block), ceil_divide(panels, panel_block)]
        k.tasks = product(counts)
        *batch, row_number, panel_number = unravel(k.task, k.sizes(counts))
        first_row, first_panel = row_number * k.size(row_block), panel_number * k.size(panel_block)
        row_count = smaller(k.size(row_block), k.size(self.rows) - first_row)
        last_panel = smaller(first_panel + k.size(panel_block), k.size(panels))

        source = k.pointer(problem.source) + dot(batch, k.sizes([s.stride for s in problem.batch]))
        repeated = self.packed.broadcast((*counts[:-2], *self.packed.shape[len(batch) :]))
        weights = k.pointer(self.packed) + dot(batch, k.sizes(repeated.strides[: len(batch)]))
        prefetcher = None
        if hint(panels * self.panel_size) * self.packed.dtype.itemsize > k.target.cache_bytes // 2:
            following = weights + last_panel * k.size(self.panel_size)
            passes = larger(row_count // tile.rows, 1)
            prefetcher = Prefetcher(k, following, int(self.packed.shape[-1]), passes)

        odometer = Odometer(k, k.sizes([span.extent for span in self.row_spans]), first_row)
        for top, height, count in row_tiles(k, row_count, k.size(self.rows) % tile.rows, tile):
            starts = self._locate_rows(source, odometer, height, count)
            for panel in k.range(first_panel, last_panel):
                group: Int = 0
                column = panel * self.width
                if not same(self.groups, 1):
                    group, number = unravel(panel, k.sizes([self.groups, self.group_panels]))
                    column = number * self.width
                first, offset = first_row + top, group * k.size(problem.group_stride)
                if height == tile.rows:
                    self._prefetch_operands(batch, first, group * k.size(self.columns) + column)
                at = weights + panel * k.size(self.panel_size)
                # A short tile waits on its own weights, and must not share the bus with others.
                ahead = prefetcher if height == tile.rows else None
                if self.stage is None:
                    sums = self._multiply(starts, height, offset, at, ahead)
                else:
                    for _ in k.when(
                        k.integer(column).equals(0) | k.integer(panel).equals(first_panel)
                    ):
                        self._stage_rows(self.stage, starts, height, offset)
                    sums = self._multiply_staged(self.stage, height, at, ahead)
                self._finish(sums, batch, first, count, group, column)

    def _multiply(
        self,
        starts: list[Pointer],
        height: int,
        offset: Int,
        panel: Pointer,
        ahead: Prefetcher | None,
    ) -> Sums:
        k, sums = self.k, Sums(self.k, height, self.tile.vectors, self.arithmetic)
        extent, stride = k.sizes(self.depth[-1])
        runs = self.taps * product(span.extent for span in self.depth[:-1])
        run_size = k.size(self.panel_size // maximum(runs, 1))
        for rows, passed in self._runs(starts, height, offset):
            sums.multiply(rows, panel + passed * run_size, extent, step=stride, prefetcher=ahead)
        return sums

    def _multiply_staged(
        self, stage: Pointer, height: int, panel: Pointer, ahead: Prefetcher | None
    ) -> Sums:
        k, sums = self.k, Sums(self.k, height, self.tile.vectors, self.arithmetic)
        rows = [stage + row * k.size(self.stage_stride) for row in range(height)]
        steps = k.size(self.packed.shape[-2])
        sums.multiply(rows, panel, steps, step=self.arithmetic.group, prefetcher=ahead)
        return sums

    def _stage_rows(self, stage: Pointer, starts: list[Pointer], height: int, offset: Int) -> None:
        """A run's last vector is stored whole, with zeros that the next run overwrites."""
        k, extent = self.k, self.k.size(self.depth[-1].extent)
        width = k.target.lanes * F32.itemsize // max(stage.dtype.itemsize, starts[0].dtype.itemsize)
        for rows, passed in self._runs(starts, height, offset):
            for start, lanes in k.vectors(extent, width=width):
                for number, row in enumerate(rows):
                    into = stage + (number * k.size(self.stage_stride) + passed * extent + start)
                    into.store(self.arithmetic.convert((row + start).load(lanes)))

    def _prefetch_operands(self, batch: Sequence[Int], first: Int, column: Int) -> None:
        if len(self.output_runs) == 1:
            for row, line in itertools.product(range(self.tile.rows), range(0, self.width, 16)):
                self.epilogue.prefetch(self.k, self.runs, [*batch, first + row], column + line)

    def _block_sizes(self, panels: Size) -> tuple[Size, Size]:
        """Rows and panels in a task. Threads divide large weights, and share small ones."""
        k, tile = self.k, self.tile
        batches = maximum(product(span.extent for span in self.problem.batch), 1)
        cycles = (
            self.rows * panels * self.panel_size // (2 * k.target.lanes * self.arithmetic.group)
        )
        tasks = ceil_divide(k.threads * TASKS_PER_THREAD, batches)
        tasks = maximum(minimum(tasks, cycles // LEAST_CYCLES), 1)
        # This block and the next, which is being fetched, share the cache with the rows.
        fitting = (
            k.target.cache_bytes // 8 // maximum(self.panel_size * self.packed.dtype.itemsize, 1)
        )
        panel_block: Size = panels
        if hint(panels) > hint(fitting) or hint(self.rows) < hint(tasks) * tile.rows:
            panel_block = minimum(fitting, panels * ceil_divide(self.rows, _MOST_ROWS) // tasks)
        panel_block = maximum(
            panel_block, 1 if self.stage is None else -(-_STAGED_COLUMNS // self.width)
        )
        row_blocks = ceil_divide(tasks, maximum(ceil_divide(panels, panel_block), 1))
        row_blocks = maximum(maximum(row_blocks, ceil_divide(self.rows, _MOST_ROWS)), 1)
        return round_up(maximum(ceil_divide(self.rows, row_blocks), 1), tile.rows), panel_block

    def _locate_rows(
        self, source: Pointer, odometer: Odometer, height: int, count: Int
    ) -> list[Pointer]:
        """Where each row's window starts. With borders, fill the table of its taps instead."""
        k, borders = self.k, self.problem.borders
        strides = k.sizes([span.stride for span in self.row_spans])
        starts = []
        for row in k.range(height) if borders else range(height):
            digits = odometer.digits
            starts.append(source + dot(digits, strides))
            if borders:
                self._locate_taps(starts[-1], digits[-len(borders) :], self.table + row, height)
            odometer.advance(1 if isinstance(count, int) else k.integer(row + 1 < count).cast(I64))
        return starts

    def _locate_taps(
        self, start: Pointer, pixel: Sequence[Int], entries: Pointer, height: int
    ) -> None:
        k, borders = self.k, self.problem.borders
        assert self.problem.padding is not None
        windows = [border.axis.window for border in borders]
        taps = itertools.product(*map(range, windows))
        for number, tap in enumerate(taps) if self.taps <= 9 else _counted(k, windows):
            inside, address = k.constant(True, BOOL), start
            for (axis, stride), output, t in zip(borders, pixel, tap, strict=True):
                shift = t * axis.dilation - k.size(axis.pre)
                place = k.integer(output * axis.stride + shift)
                inside &= place.compare("lt", k.size(axis.size), unsigned=True)
                address += shift * k.size(stride)
            chosen = inside.select(address.address, k.pointer(self.problem.padding).address)
            (entries + number * height).store(chosen)

    def _runs(
        self, starts: list[Pointer], height: int, offset: Int
    ) -> Iterator[tuple[list[Pointer], Int]]:
        """Loop over the runs along the last depth axis. Yield the rows' starts, and its number."""
        k = self.k
        if self.problem.borders:
            for tap in k.range(self.taps):
                entries = self.table + tap * height
                yield (
                    [
                        (entries + row).follow(self.problem.source.dtype) + offset
                        for row in range(height)
                    ],
                    tap,
                )
            return
        extents, strides = (k.sizes([span[n] for span in self.depth[:-1]]) for n in (0, 1))
        for number, position in _counted(k, extents):
            shift = dot(position, strides) + offset
            yield [start + shift for start in starts], number

    def _finish(
        self, sums: Sums, batch: Sequence[Int], first: Int, count: Int, group: Int, column: Int
    ) -> None:
        """Store a tile: straight from its registers if that is short, or by way of the stack."""
        k, epilogue, columns = self.k, self.epilogue, self.k.size(self.columns)
        extents, base = k.sizes([run.extent for run in self.output_runs]), group * columns

        def store(row: Int, start: Int, lanes: Lanes, value: Value) -> None:
            place = [*batch, *unravel(first + row, extents)]
            epilogue.store(k, self.runs, place, base + start, lanes, value)

        tall = len(sums.cells) == self.tile.rows and hint(self.columns) >= self.width
        light = len(extents) <= 1 and epilogue.accesses.cost() <= _LIGHT
        wide = same(self.columns % self.width, 0) or column + self.width <= columns
        for whole in k.branches(tall and wide):
            if whole and light:
                for row, offset, cell in sums:
                    store(row, column + offset, sums.lanes, cell.value)
                continue
            sums.store(self.spill, self.width)
            for number in k.range(count):
                line = self.spill + number * self.width
                vectors: Iterable[tuple[Int, Int, Lanes]]
                if whole:
                    vectors = ((column + offset, offset, sums.lanes) for offset in sums.columns)
                else:
                    vectors = (
                        (at, at - column, lanes)
                        for at, lanes in k.vectors(columns, (column, self.width))
                    )
                for start, within, lanes in vectors:
                    store(number, start, lanes, (line + within).load(sums.lanes))


def _merged(spans: Sequence[Span]) -> list[Span]:
    """The fewest spans that walk through the same elements in the same order."""
    merged: list[Span] = []
    for span in (span for span in spans if not same(span.extent, 1)):
        if merged and same(merged[-1].stride, span.extent * span.stride):
            merged[-1] = Span(merged[-1].extent * span.extent, span.stride)
        else:
            merged.append(span)
    return merged or [Span(1, 0)]


def _counted(k: Kernel, extents: Sequence[Int]) -> Iterator[tuple[Int, Sequence[Int]]]:
    """Nested loops. Yield the number of each position, and the position."""
    if not extents:
        yield 0, ()
        return
    for number, outer in _counted(k, extents[:-1]):
        for index in k.range(extents[-1]):
            yield number * extents[-1] + index, (*outer, index)
