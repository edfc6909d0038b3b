"""GEMM's loop nest for weights that are packed in blocks, and are read in that form.

    convert the task's rows of A, into scratch memory
    for each product:
        for each strip of panels:
            unpack it, if there are many rows
            for each tile of rows:
                run the microkernel, apply the epilogue and store

Each task converts A for itself, which costs less than a step and a barrier of its own would. And
products of one A are one step, such as a gated layer's two, or attention's three.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.function import dot, unravel
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import F32, U8, Int, Range, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.epilogue import EpilogueWriter
from lamella.backends.cpu.kernels.formula import contiguous
from lamella.backends.cpu.kernels.gemm.output import TileWriter
from lamella.backends.cpu.kernels.gemm.shape import Gemm, Span, merged
from lamella.backends.cpu.microkernels.blocks import block_candidates
from lamella.backends.cpu.microkernels.blocks.contract import (
    PREFETCH_DISTANCE,
    BlockMicrokernel,
    records,
)
from lamella.backends.cpu.microkernels.contract import KLoop
from lamella.backends.cpu.partition import ParallelAxis
from lamella.backends.cpu.target import CACHE_LINE
from lamella.backends.generating.fusion import Epilogue
from lamella.backends.generating.views import View
from lamella.layers.quantized_blocks import PANEL, BlockMatMul
from lamella.sizes import Size, ceil_divide, maximum, minimum, product, same

FEW_ROWS = 4  # For up to so many, unpacking in registers for each costs less than a strip does.
MOST_ROWS = 256  # In one task. Unpacking is then a hundredth of the work.
_STREAM_BYTES = 8  # What a core reads from memory in a cycle.
_CONVERTED = 2  # Elements of A in a cycle.


class _Product(NamedTuple):
    layer: BlockMatMul
    weights: View
    writer: EpilogueWriter


class _Part(NamedTuple):
    """A product as its kernel sees it."""

    microkernel: BlockMicrokernel
    weights: View
    writer: EpilogueWriter


def multiply_blocks(
    builder: CpuBuilder, layer: BlockMatMul, inputs: Sequence[View], epilogue: Epilogue
) -> View:
    a, weights, *bias = inputs
    a, weights = contiguous(builder, a), contiguous(builder, weights)
    writer = EpilogueWriter(epilogue, range(a.rank), bias[0] if bias else None)
    new, step = _Product(layer, weights, writer), builder.postponed
    if isinstance(step, _Step) and builder.settings.fusion and step.admits(a, new):
        builder.postpone(replace(step, products=(*step.products, new)), joins=True)
    else:
        builder.postpone(_Step(builder, a, (new,)))
    return writer.output


@dataclass(frozen=True)
class _Step:
    builder: CpuBuilder
    a: View
    products: tuple[_Product, ...]

    def admits(self, a: View, new: _Product) -> bool:
        """It must take A in the same form, and read others' results only where its task wrote."""

        def form(layer: BlockMatMul) -> object:
            return layer.quantizes, layer.block_size, layer.bits, bool(layer.zero_type)

        if a is not self.a or form(new.layer) != form(self.products[0].layer):
            return False
        axes = [*new.writer.rows, new.writer.column]
        for other in self.products:
            output = other.writer.output
            own = {x: s for x, s in zip(axes, output.strides, strict=True) if not same(x.extent, 1)}
            for load in new.writer.accesses.loads.values():
                is_own = load.strides.keys() == own.keys() and same(load.view.offset, output.offset)
                is_own = is_own and all(same(load.strides[axis], own[axis]) for axis in own)
                is_own = is_own and not load.computed and other.layer.columns == new.layer.columns
                if load.view.buffer is output.buffer and not is_own:
                    return False
        return True

    def __call__(self) -> None:
        """Add a step for few rows and one for many. At any size, one of them has no tasks."""
        builder, rows = self.builder, product(self.a.shape[:-1])
        few = minimum(maximum(FEW_ROWS + 1 - rows, 0), 1)
        for wanted, unpacks in ((few, False), (1 - few, True)):
            if not same(wanted, 0):
                parts = [
                    _Part(self._microkernel(x.layer, unpacks), x.weights, x.writer)
                    for x in self.products
                ]
                builder.write("matmul", parts[0].microkernel, _write, self.a, parts, wanted)

    def _microkernel(self, layer: BlockMatMul, unpacks: bool) -> BlockMicrokernel:
        target, quantizes = self.builder.target, layer.quantizes
        known = block_candidates(target, layer.layout, quantizes=quantizes, unpacks=unpacks)
        return self.builder.first_usable(known)


def _write(code: Kernel, a: View, parts: Sequence[_Part], wanted: Size) -> None:
    _Task(code, a, parts, wanted).emit()


class _Task:
    """A range of rows, by the same share of each product's strips."""

    def __init__(self, code: Kernel, a: View, parts: Sequence[_Part], wanted: Size) -> None:
        self.code, self.a, self.parts = code, a, parts
        target, kernel = code.target, parts[0].microkernel
        self.tile = tile = kernel.tile(target)
        self.nr, m = tile.vectors * target.lanes, product(a.shape[:-1])
        self.strips = max(map(self._strips, parts))
        panels = sum(x.microkernel.layout.shape[0] for x in parts) / self.strips
        packed = sum(math.prod(x.microkernel.layout.shape) for x in parts) // self.strips
        epilogue = panels * max(x.writer.accesses.cost() for x in parts) * PANEL / target.lanes / 2
        unit = int(tile.rows * (panels * kernel.row_cycles(target) + epilogue))
        fitting = min(target.cache_bytes // 2 // kernel.row_bytes, MOST_ROWS) // tile.rows
        most = max(fitting, FEW_ROWS) if kernel.unpacks else FEW_ROWS
        tiles = ceil_divide(m, tile.rows) * wanted
        # Alone in its task a row waits for memory, and with others it shares that wait.
        reading = packed // _STREAM_BYTES
        (first, last), self.share = code.parallel(
            unit if kernel.unpacks else max(unit, reading),
            ParallelAxis(tiles, most, tile.rows * kernel.layout.depth // _CONVERTED),
            ParallelAxis(self.strips, 0, reading if kernel.unpacks else reading // 2),
        )
        self.top = first * tile.rows
        self.count = smaller(last * tile.rows, code.size(m)) - self.top
        self.rows = code.scratch(minimum(tiles, most) * tile.rows * kernel.row_bytes, U8)
        strip_bytes = 4 * kernel.blocks * kernel.strip_rows * self.nr
        self.strip = code.scratch(strip_bytes * wanted * kernel.unpacks, U8)

    def emit(self) -> None:
        code, kernel = self.code, self.parts[0].microkernel
        self._prefetch(self.parts[0])  # Memory can deliver these while A is converted.
        spans = merged(list(map(Span, self.a.shape[:-1], self.a.strides)))
        extents, strides = (code.sizes([span[n] for span in spans]) for n in (0, 1))
        for row in code.range(self.count):
            source = code.pointer(self.a) + dot(unravel(self.top + row, extents), strides)
            kernel.convert_row(code, source, self.rows + row * kernel.row_bytes)
        for number, part in enumerate(self.parts):
            if number:
                self._prefetch(part)
            self._multiply(part, spans)

    def _prefetch(self, part: _Part) -> None:
        """The start of the task's stream, which the microkernel's prefetches pass over."""
        start = self._panel(part, self._range(part)[0] * (self.nr // PANEL))
        for line in self.code.range(0, PREFETCH_DISTANCE, CACHE_LINE):
            (start + line).prefetch(nearest=True)

    def _multiply(self, part: _Part, spans: Sequence[Span]) -> None:
        """A last tile computes its spare rows from stale bytes, and does not store them."""
        code, kernel, tile = self.code, part.microkernel, self.tile
        matrix = View.dense((kernel.layout.depth, kernel.layout.columns), F32)
        gemm = Gemm(kernel, self.a, matrix, spans, [Span(kernel.layout.depth, 1)])
        output = TileWriter(code, gemm, part.writer, tile)
        for strip in code.range(*self._range(part)):
            b = self._panel(part, strip)
            if kernel.unpacks:
                b = unpack_strip(code, kernel, self._panel(part, 0), strip, self.nr, self.strip)
            for top in code.range(0, self.count, tile.rows):
                place: tuple[list[Int], Int, Int, Int] = [], self.top + top, 0, strip * self.nr
                output.prefetch(*place)
                first = (self.rows + top * kernel.row_bytes).frozen()
                rows = [first + row * kernel.row_bytes for row in range(tile.rows)]
                c = kernel.accumulators(code, tile)
                kernel.emit(c, KLoop(rows, b, kernel.blocks))
                output.store_rows(c, smaller(self.count - top, tile.rows), *place)

    def _panel(self, part: _Part, number: Int) -> Pointer:
        return self.code.pointer(part.weights) + number * int(part.weights.strides[0])

    def _strips(self, part: _Part) -> int:
        return -(-part.microkernel.layout.columns // self.nr)

    def _range(self, part: _Part) -> Range:
        own, (first, last) = self._strips(part), self.share
        if own == self.strips:
            return first, last
        return first * own // self.strips, last * own // self.strips


def unpack_strip(
    code: Kernel, kernel: BlockMicrokernel, matrix: Pointer, strip: Int, nr: int, target: Pointer
) -> Pointer:
    """Unpack a strip of `nr` columns into `target`, and return that."""
    (panels, blocks, size), count = kernel.layout.shape, nr // PANEL
    for number in code.range(count):
        panel = matrix + smaller(strip * count + number, panels - 1) * (blocks * size)
        for block in code.range(blocks):
            for record in records(code, kernel.layout, panel, block):
                place = 4 * (block * kernel.strip_rows * nr + number * PANEL + record.column)
                kernel.unpack(code, record, target + place, nr)
    return target
