"""The one loop nest of GEMM.

B is packed in *panels* that are as wide as the microkernel's tile. A task takes a range of rows and
a range of panels that fits the level-2 cache. If even one panel is too long, K is cut in blocks:

    for each K block:
        for each tile of rows:
            for each panel:
                run the microkernel, on top of the partial sums of earlier K blocks
                after the last K block, apply the epilogue and store
"""

from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.function import dot, unravel
from lamella.backends.cpu.codegen.processor import flushing_denormals
from lamella.backends.cpu.codegen.values import Int, larger, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.epilogue import EpilogueWriter
from lamella.backends.cpu.kernels.gemm import paired
from lamella.backends.cpu.kernels.gemm.layout import choose_layout
from lamella.backends.cpu.kernels.gemm.operands import Operands
from lamella.backends.cpu.kernels.gemm.output import TileWriter
from lamella.backends.cpu.kernels.gemm.packed import PackedOperands, TallOperands
from lamella.backends.cpu.kernels.gemm.packing import pack_b
from lamella.backends.cpu.kernels.gemm.paired.weights import PairedWeights
from lamella.backends.cpu.kernels.gemm.shape import Gemm, merged
from lamella.backends.cpu.kernels.gemm.split import SplitOperands
from lamella.backends.cpu.kernels.gemm.tiles import row_tiles
from lamella.backends.cpu.microkernels.contract import Prefetcher
from lamella.backends.cpu.partition import ParallelAxis
from lamella.backends.cpu.sweep import Reach
from lamella.backends.cpu.target import Target, Tile
from lamella.backends.generating.views import View
from lamella.sizes import ceil_divide, hint, minimum, product, same

_MOST_ROWS = 384  # In one task. More would gain nothing, as its panels are reused enough.
_USUAL_ROWS = 96  # In one task, for choosing how many lines an iteration prefetches.
_SHORT_SEGMENT = 16  # Iterations. Narrow operands in shorter segments are worth packing into one.
# Bytes of B that a task fetches in a cycle, counting only the time that the products do not hide.
_FROM_CACHE, _FROM_MEMORY = 256, 32


def add_gemm(
    builder: CpuBuilder, name: str, gemm: Gemm, writer: EpilogueWriter, reach: Reach | None = None
) -> None:
    """Add the steps that compute a GEMM and its epilogue. `reach` is what each row of A reads."""
    tile, weights = choose_layout(builder, gemm)
    if weights:
        gemm, reach = paired.balance_a(builder, gemm, weights)
        builder.write(name, gemm.microkernel, _write_paired, gemm, weights, writer)
    else:
        k_axes, nr = gemm.b.rank - len(gemm.batch) - 2, tile.vectors * builder.target.lanes
        if same(gemm.wanted, 1):
            panels = pack_b(builder, gemm.microkernel, gemm.b, k_axes, nr)
        else:  # With an outer axis that is empty at times, packing then takes no time or memory.
            b = gemm.b.broadcast((gemm.wanted, *gemm.b.shape))
            panels = pack_b(builder, gemm.microkernel, b, k_axes, nr)
            panels = panels.permuted(range(1, panels.rank))
        builder.write(name, gemm.microkernel, _write, gemm, tile, panels, writer)
    if same(gemm.wanted, 1) and not gemm.batch and not _is_cut_by_panel(builder.target, gemm):
        builder.declare(writer.sweep(1, 1, tile.rows, reach))


def _write(code: Kernel, gemm: Gemm, tile: Tile, panels: View, writer: EpilogueWriter) -> None:
    _Task(code, _operands_for(gemm)(code, gemm, tile, panels), writer).emit()


def _write_paired(code: Kernel, gemm: Gemm, weights: PairedWeights, writer: EpilogueWriter) -> None:
    _Task(code, paired.PairedOperands(code, gemm, weights), writer).emit()


def _is_cut_by_panel(target: Target, gemm: Gemm) -> bool:
    """A thread's tasks are neighbours, which should share the larger operand."""
    b_bytes = hint(gemm.b.shape[len(gemm.batch)] * gemm.k * gemm.n) * gemm.microkernel.b.itemsize
    return b_bytes > target.cache_bytes // 2 and hint(gemm.m) <= _MOST_ROWS


def _operands_for(gemm: Gemm) -> type[Operands]:
    """A is read in place if it has the microkernel's type, and whole iterations are contiguous."""
    microkernel, (*outer, last) = gemm.microkernel, merged(gemm.k_spans)
    if microkernel.row_step > 1:
        return SplitOperands if microkernel.parts > 1 else TallOperands
    in_place = gemm.a.dtype == microkernel.a and not microkernel.always_packs_a
    if in_place and (k_step := microkernel.k_step) > 1:
        short = hint(last.extent) < _SHORT_SEGMENT * k_step and (outer or gemm.padded_axes)
        in_place = same(last.stride, 1) and same(last.extent % k_step, 0) and not short
    return Operands if in_place else PackedOperands


class _Task:
    """A range of rows by a range of panels, of one matrix of the batch."""

    def __init__(self, code: Kernel, operands: Operands, writer: EpilogueWriter) -> None:
        gemm, tile, panels = operands.gemm, operands.tile, operands.panels
        self.code, self.operands, self.gemm, self.tile = code, operands, gemm, tile
        self.output = TileWriter(code, gemm, writer, tile)
        self.nr, self.k_blocks = tile.vectors * code.target.lanes, operands.rows.k_blocks
        panel_bytes = operands.panel_size * panels.dtype.itemsize
        self.b_is_cached = hint(operands.panel_count * panel_bytes) <= code.target.cache_bytes // 2

        batch_shape, tiles = [span.extent for span in gemm.batch], ceil_divide(gemm.m, tile.rows)
        most_tiles = minimum(tiles, _MOST_ROWS // tile.rows)
        a_cycles = tile.rows * gemm.k * gemm.microkernel.a.itemsize // operands.reads_per_cycle
        b_cycles = panel_bytes // (_FROM_CACHE if self.b_is_cached else _FROM_MEMORY)
        b_cycles += operands.preparing_cycles()
        epilogue_cycles = tile.rows * tile.vectors * writer.accesses.cost() // 2
        axes = [
            ParallelAxis(tiles, most_tiles, a_cycles),
            ParallelAxis(operands.panel_count, operands.most_panels, b_cycles),
        ]
        order = -1 if _is_cut_by_panel(code.target, gemm) else 1
        (matrix, _), *ranges = code.parallel(
            gemm.microkernel.tile_cycles(tile, gemm.k) + epilogue_cycles,
            ParallelAxis(product(batch_shape) * gemm.wanted, 1),
            *axes[::order],
        )
        (first_tile, last_tile), (self.first_panel, self.last_panel) = ranges[::order]
        self.batch = unravel(matrix, code.sizes(batch_shape))
        self.first_row = first_tile * tile.rows
        self.row_count = smaller(last_tile * tile.rows, code.size(gemm.m)) - self.first_row

        a_strides = code.sizes([span.stride for span in gemm.batch])
        repeated = panels.broadcast((*batch_shape, *panels.shape[len(batch_shape) :]))
        self.a = code.pointer(gemm.a) + dot(self.batch, a_strides)
        self.b = code.pointer(panels) + dot(self.batch, code.sizes(repeated.strides[:-4]))
        size = most_tiles * tile.rows * operands.most_panels * self.nr if self.k_blocks > 1 else 0
        self.partial_sums = code.scratch(size, gemm.microkernel.accumulator)

    def emit(self) -> None:
        code, operands = self.code, self.operands
        rest = code.size(self.gemm.m) % self.tile.rows
        for k_block in code.range(self.k_blocks):
            panels = self.first_panel, self.last_panel
            operands.begin(self.a, self.b, self.first_row, panels, k_block)
            for top, tile, real in row_tiles(code, self.row_count, rest, self.tile):
                operands.advance(top, tile.rows, real)
                for panel in code.range(*panels):
                    self._multiply(k_block, top, tile, real, panel)

    def _multiply(self, k_block: Int, top: Int, tile: Tile, real: Int, panel: Int) -> None:
        code, operands, whole = self.code, self.operands, tile == self.tile
        groups = operands.panels.shape[-4:-2]
        group, number = (0, panel) if same(groups[0], 1) else unravel(panel, code.sizes(groups))
        place = self.batch, self.first_row + top, group, number * self.nr
        last = k_block + 1 >= self.k_blocks
        for _ in code.when(whole and last):
            self.output.prefetch(*place)
        is_new = code.integer(number).equals(0) | code.integer(panel).equals(self.first_panel)
        operands.select_group(group, is_new)

        c = self.gemm.microkernel.accumulators(code, tile)
        panels, position = self.last_panel - self.first_panel, panel - self.first_panel
        partial_sums = self.partial_sums + (top * panels + position * self.tile.rows) * self.nr
        for _ in code.when(k_block > 0):
            c.load(partial_sums, self.nr)
        # A short tile is bound by loading its own panel, so prefetching would only slow it.
        prefetcher = self._prefetcher(panel, k_block, top) if whole else None
        with flushing_denormals(code, self.gemm.underflows, [x for *_, x in c]):
            operands.multiply(c, panel, prefetcher)
        for done in code.branches(last):
            if done:
                self.output.store(operands.finish(c, panel), tile, real, *place)
            else:
                c.store(partial_sums, self.nr)

    def _prefetcher(self, panel: Int, k_block: Int, top: Int) -> Prefetcher | None:
        """Prefetch this tile's share of the panel's next K block, or else of the next task's."""
        if self.b_is_cached:
            return None
        code, operands, mr = self.code, self.operands, self.tile.rows
        panel_size, block_size = code.sizes((operands.panel_size, operands.block_size))
        onward = (self.last_panel - self.first_panel) * panel_size
        if self.k_blocks > 1:
            more = code.integer(k_block + 1 < self.k_blocks)
            onward = more.select((k_block + 1) * block_size, onward)
        passes, usual = larger(self.row_count // mr, 1), min(hint(self.gemm.m), _USUAL_ROWS) // mr
        start = self.b + panel * panel_size + onward + top // mr * (block_size // passes)
        return Prefetcher(code, start, int(operands.panels.shape[-1]), passes, usual)
