"""The one loop nest behind MatMul and convolution.

Each output row (a pixel or a token) is the product of an input row with a matrix of weights, which
is packed in *panels* as wide as a register tile. A task takes a block of rows and a block of panels
that fits the level-2 cache:

    for each tile of rows:
        for each panel:
            sum the products in registers, apply the epilogue, and store
"""

import itertools
from collections.abc import Sequence

from lamella.backends.cpu.codegen.function import dot, unravel
from lamella.backends.cpu.codegen.values import Int, Lanes, Value, larger, smaller
from lamella.backends.cpu.kernels.epilogue import Epilogue
from lamella.backends.cpu.kernels.packing import pack
from lamella.backends.cpu.kernels.problem import Contraction
from lamella.backends.cpu.kernels.rows import rows_of
from lamella.backends.cpu.kernels.tile import Prefetcher, Sums, choose_tile, row_tiles
from lamella.backends.cpu.schedule import LEAST_CYCLES, TASKS_PER_THREAD, Kernel, Schedule
from lamella.backends.cpu.target import Tile
from lamella.backends.strided.views import View
from lamella.sizes import Size, ceil_divide, hint, maximum, minimum, product, round_up, same

_MOST_ROWS = 384  # In one task. More would gain nothing, as its weights are reused enough.
_LIGHT = 16  # The cost of an epilogue that is worth repeating for each register of a tile.
_LINE_FLOATS = 16


def contract(schedule: Schedule, name: str, problem: Contraction, epilogue: Epilogue) -> None:
    arithmetic = problem.arithmetic
    tile = choose_tile(schedule.target, problem.row_count, problem.columns, arithmetic)
    depth_axes = problem.weights.rank - len(problem.batch) - 2
    width = tile.vectors * schedule.target.lanes
    packed = pack(schedule, problem.weights, depth_axes, width, arithmetic)
    with schedule.kernel(name + arithmetic.name) as k:
        _emit(k, problem, epilogue, tile, packed)


def _emit(k: Kernel, problem: Contraction, epilogue: Epilogue, tile: Tile, packed: View) -> None:
    rows, output = rows_of(k, problem, tile, packed), _Output(k, problem, epilogue, tile)
    *_, groups, group_panels, steps, step_size = packed.shape
    panels, panel_size = groups * group_panels, steps * step_size

    row_block, panel_block = _blocks(k, problem, tile, packed, rows.least_columns)
    batch_shape = [span.extent for span in problem.batch]
    blocks = [ceil_divide(problem.row_count, row_block), ceil_divide(panels, panel_block)]
    k.tasks = product(batch_shape + blocks)
    *batch, row_number, panel_number = unravel(k.task, k.sizes(batch_shape + blocks))
    first_row, first_panel = row_number * k.size(row_block), panel_number * k.size(panel_block)
    row_count = smaller(k.size(row_block), k.size(problem.row_count) - first_row)
    last_panel = smaller(first_panel + k.size(panel_block), k.size(panels))

    source = k.pointer(problem.source) + dot(batch, k.sizes([s.stride for s in problem.batch]))
    repeated = packed.broadcast((*batch_shape, *packed.shape[len(batch) :]))
    weights = k.pointer(packed) + dot(batch, k.sizes(repeated.strides[: len(batch)]))
    prefetcher = None
    if hint(panels * panel_size) * packed.dtype.itemsize > k.target.cache_bytes // 2:
        next_block = weights + last_panel * k.size(panel_size)
        prefetcher = Prefetcher(k, next_block, int(step_size), larger(row_count // tile.rows, 1))

    rows.begin(source, first_row)
    for top, height, real in row_tiles(k, row_count, k.size(problem.row_count) % tile.rows, tile):
        rows.advance(height, real)
        for panel in k.range(first_panel, last_panel):
            group, number = (
                (0, panel) if same(groups, 1) else unravel(panel, k.sizes([groups, group_panels]))
            )
            place = batch, first_row + top, group, number * output.width
            if height == tile.rows:
                output.prefetch(*place)
            rows.prepare(group, k.integer(number).equals(0) | k.integer(panel).equals(first_panel))
            sums = Sums(k, height, tile.vectors, problem.arithmetic)
            # A short tile waits on its own weights, and must not share the bus with others.
            ahead = prefetcher if height == tile.rows else None
            rows.multiply(sums, weights + panel * k.size(panel_size), ahead)
            output.store(sums, real, *place)


def _blocks(
    k: Kernel, problem: Contraction, tile: Tile, packed: View, least_columns: int
) -> tuple[Size, Size]:
    """The rows and the panels of a task. Threads divide large weights, and share small ones."""
    rows, lanes = problem.row_count, k.target.lanes
    panels, panel_size = product(packed.shape[-4:-2]), product(packed.shape[-2:])
    batches = maximum(product(span.extent for span in problem.batch), 1)
    cycles = rows * panels * panel_size // (2 * lanes * problem.arithmetic.group)
    tasks = ceil_divide(k.threads * TASKS_PER_THREAD, batches)
    tasks = maximum(minimum(tasks, cycles // LEAST_CYCLES), 1)
    # This block and the next, which is being fetched, share the cache with the rows.
    fitting = k.target.cache_bytes // 8 // maximum(panel_size * packed.dtype.itemsize, 1)
    panel_block: Size = panels
    if hint(panels) > hint(fitting) or hint(rows) < hint(tasks) * tile.rows:
        panel_block = minimum(fitting, panels * ceil_divide(rows, _MOST_ROWS) // tasks)
    panel_block = maximum(panel_block, ceil_divide(least_columns, tile.vectors * lanes))
    row_blocks = ceil_divide(tasks, maximum(ceil_divide(panels, panel_block), 1))
    row_blocks = maximum(maximum(row_blocks, ceil_divide(rows, _MOST_ROWS)), 1)
    return round_up(maximum(ceil_divide(rows, row_blocks), 1), tile.rows), panel_block


class _Output:
    """Takes tiles through the epilogue. A tile's place is its batch, top row, group and column."""

    def __init__(self, k: Kernel, problem: Contraction, epilogue: Epilogue, tile: Tile) -> None:
        self.k, self.epilogue, self.tile, self.columns = k, epilogue, tile, problem.columns
        self.width = tile.vectors * k.target.lanes
        self._row_runs = epilogue.accesses.runs(epilogue.rows[len(problem.batch) :])
        self._runs = [*epilogue.unmerged[: len(problem.batch)], *self._row_runs]
        self._spill = k.local(tile.rows * self.width, problem.arithmetic.total)

    def prefetch(self, batch: Sequence[Int], top: Int, group: Int, column: Int) -> None:
        """Fetch what the epilogue will read, such as a residual, while the sums are computed."""
        if len(self._row_runs) == 1:
            start, lines = group * self.k.size(self.columns), range(0, self.width, _LINE_FLOATS)
            for row, line in itertools.product(range(self.tile.rows), lines):
                self.epilogue.prefetch(
                    self.k, self._runs, [*batch, top + row], start + column + line
                )

    def store(
        self, sums: Sums, real: Int, batch: Sequence[Int], top: Int, group: Int, column: Int
    ) -> None:
        """Straight from the registers if the epilogue is short, or else by way of the stack."""
        k, epilogue, columns = self.k, self.epilogue, self.k.size(self.columns)
        extents = k.sizes([run.extent for run in self._row_runs])

        def finish(row: Int, start: Int, lanes: Lanes, value: Value) -> None:
            position = [*batch, *unravel(top + row, extents)]
            epilogue.store(k, self._runs, position, group * columns + start, lanes, value)

        tall = len(sums.cells) == self.tile.rows and hint(self.columns) >= self.width
        wide = same(self.columns % self.width, 0) or column + self.width <= columns
        light = len(extents) <= 1 and epilogue.accesses.cost() <= _LIGHT
        for whole in k.branches(tall and wide):
            if whole and light:
                for row, offset, cell in sums:
                    finish(row, column + offset, sums.lanes, cell.value)
                continue
            sums.store(self._spill, self.width)
            for number in k.range(real):
                line = self._spill + number * self.width
                if whole:
                    for offset in sums.columns:
                        value = (line + offset).load(sums.lanes)
                        finish(number, column + offset, sums.lanes, value)
                else:
                    for start, lanes in k.vectors(columns, (column, self.width)):
                        finish(number, start, lanes, (line + (start - column)).load(sums.lanes))
