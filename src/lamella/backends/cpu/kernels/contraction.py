"""The one contraction behind MatMul and convolution.

Each output row (a pixel or a token) is the product of some runs of input elements with a matrix of
packed weights. Nothing is copied into a matrix first: the kernel works out where each run starts.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lamella.backends.cpu.codegen.function import Odometer, dot, unravel
from lamella.backends.cpu.codegen.values import ADDRESS, BOOL, F32, I64, Int, Pointer, smaller
from lamella.backends.cpu.kernels.epilogue import Epilogue
from lamella.backends.cpu.kernels.tile import Prefetcher, Sums, choose_tile, pack, row_tiles
from lamella.backends.cpu.schedule import LEAST_CYCLES, TASKS_PER_THREAD, Kernel, Schedule
from lamella.backends.cpu.target import Tile
from lamella.backends.strided.views import View
from lamella.layers.window import WindowAxis
from lamella.sizes import Size, ceil_divide, hint, maximum, minimum, product, round_up, same

_MOST_ROWS = 384  # In one task. More would gain nothing, as its weights are reused enough.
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


def contract(schedule: Schedule, name: str, problem: Contraction, epilogue: Epilogue) -> None:
    rows = product(span.extent for span in problem.rows)
    tile = choose_tile(schedule.target, rows, problem.weights.shape[-1])
    depth_axes = problem.weights.rank - len(problem.batch) - 2
    packed = pack(schedule, problem.weights, depth_axes, tile.vectors * schedule.target.lanes)
    zeros = schedule.zeros(int(problem.source.shape[-1])) if problem.borders else None
    with schedule.kernel(name) as k:
        _Generator(k, problem, epilogue, tile, packed, zeros).emit()


class _Generator:
    def __init__(
        self,
        k: Kernel,
        problem: Contraction,
        epilogue: Epilogue,
        tile: Tile,
        packed: View,
        zeros: View | None,
    ) -> None:
        self.k, self.problem, self.epilogue, self.tile = k, problem, epilogue, tile
        self.packed, self.zeros = packed, zeros
        self.width = tile.vectors * k.target.lanes
        self.rows = product(span.extent for span in problem.rows)
        self.row_spans = list(problem.rows) if problem.borders else _merged(problem.rows)
        self.depth = _merged(problem.depth)
        self.taps = math.prod(border.axis.window for border in problem.borders)
        self.panel_size = self.taps * product(span.extent for span in self.depth) * self.width
        self.groups, self.group_panels = packed.shape[len(problem.batch) :][:2]
        self.columns = problem.weights.shape[-1]
        self.output_runs = epilogue.accesses.runs(epilogue.rows[len(problem.batch) :])
        self.runs = [*epilogue.unmerged[: len(problem.batch)], *self.output_runs]
        self.table = k.scratch(self.taps * tile.rows, ADDRESS)
        self.spill = k.local(tile.rows * self.width, F32)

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
        if hint(panels * self.panel_size) * F32.itemsize > k.target.cache_bytes // 2:
            following = weights + last_panel * k.size(self.panel_size)
            prefetcher = Prefetcher(k, following, self.width, (row_count - 1) // tile.rows + 1)

        odometer = Odometer(k, k.sizes([span.extent for span in self.row_spans]), first_row)
        for offset, height, count in row_tiles(k, row_count, k.size(self.rows) % tile.rows, tile):
            starts = self._locate_rows(source, odometer, height, count)
            for panel in k.range(first_panel, last_panel):
                group: Int = 0
                column = panel * self.width
                if not same(self.groups, 1):
                    group, number = unravel(panel, k.sizes([self.groups, self.group_panels]))
                    column = number * self.width
                if height == tile.rows and len(self.output_runs) == 1:
                    for row, line in itertools.product(range(height), range(0, self.width, 16)):
                        place = [*batch, first_row + offset + row]
                        self.epilogue.prefetch(
                            k, self.runs, place, group * k.size(self.columns) + column + line
                        )
                sums = Sums(k, height, tile.vectors)
                for rows, passed in self._runs(
                    starts, height, group * k.size(problem.group_stride)
                ):
                    extent, stride = k.sizes(self.depth[-1])
                    at = weights + panel * k.size(self.panel_size) + passed * extent * self.width
                    sums.multiply(rows, at, extent, step=stride, prefetcher=prefetcher)
                self._finish(sums, batch, first_row + offset, count, group, column)

    def _block_sizes(self, panels: Size) -> tuple[Size, Size]:
        """Rows and panels in a task. Threads divide large weights, and share small ones."""
        k, tile = self.k, self.tile
        batches = maximum(product(span.extent for span in self.problem.batch), 1)
        cycles = self.rows * panels * self.panel_size // (2 * k.target.lanes)
        tasks = ceil_divide(k.threads * TASKS_PER_THREAD, batches)
        tasks = maximum(minimum(tasks, cycles // LEAST_CYCLES), 1)
        # This block and the next, which is being fetched, share the cache with the rows.
        fitting = k.target.cache_bytes // 8 // maximum(self.panel_size * F32.itemsize, 1)
        panel_block: Size = panels
        if hint(panels) > hint(fitting) or hint(self.rows) < hint(tasks) * tile.rows:
            panel_block = minimum(fitting, panels * ceil_divide(self.rows, _MOST_ROWS) // tasks)
        panel_block = maximum(panel_block, 1)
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
        assert self.zeros is not None
        windows = [border.axis.window for border in borders]
        taps = itertools.product(*map(range, windows))
        for number, tap in enumerate(taps) if self.taps <= 9 else _counted(k, windows):
            inside, address = k.constant(True, BOOL), start
            for (axis, stride), output, t in zip(borders, pixel, tap, strict=True):
                shift = t * axis.dilation - k.size(axis.pre)
                place = k.integer(output * axis.stride + shift)
                inside &= place.compare("lt", k.size(axis.size), unsigned=True)
                address += shift * k.size(stride)
            chosen = inside.select(address.address, k.pointer(self.zeros).address)
            (entries + number * height).store(chosen)

    def _runs(
        self, starts: list[Pointer], height: int, offset: Int
    ) -> Iterator[tuple[list[Pointer], Int]]:
        """Loop over the runs along the last depth axis. Yield the rows' starts, and its number."""
        k = self.k
        if self.problem.borders:
            for tap in k.range(self.taps):
                entries = self.table + tap * height
                yield [(entries + row).follow(F32) + offset for row in range(height)], tap
            return
        extents, strides = (k.sizes([span[n] for span in self.depth[:-1]]) for n in (0, 1))
        for number, position in _counted(k, extents):
            shift = dot(position, strides) + offset
            yield [start + shift for start in starts], number

    def _finish(
        self, sums: Sums, batch: Sequence[Int], first: Int, count: Int, group: Int, column: Int
    ) -> None:
        """Store a tile: straight from its registers if it is whole, or else by way of the stack."""
        k, epilogue, columns = self.k, self.epilogue, self.k.size(self.columns)
        row_runs, runs = self.output_runs, self.runs
        extents = k.sizes([run.extent for run in row_runs])
        base = group * columns

        simple = (
            isinstance(count, int) and len(row_runs) <= 1 and epilogue.accesses.cost() <= _LIGHT
        )
        whole = same(self.columns % self.width, 0) or column + self.width <= columns
        for direct in k.branches(simple and hint(self.columns) >= self.width and whole):
            if direct:
                for row, offset, cell in sums:
                    place = [*batch, *unravel(first + row, extents)]
                    epilogue.store(k, runs, place, base + column + offset, sums.lanes, cell.value)
                continue
            sums.store(self.spill, self.width)
            for number in k.range(count):
                place = [*batch, *unravel(first + number, extents)]
                for start, lanes in k.vectors(columns, (column, self.width)):
                    value = (self.spill + number * self.width + (start - column)).load(sums.lanes)
                    epilogue.store(k, runs, place, base + start, lanes, value)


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
