"""3x3 convolution by Winograd's minimal filtering, F(2x2) and F(4x4).

The image is cut into square tiles of outputs. A tile's inputs and the weights are each transformed
to a square of (size + 2)^2 points. There, convolution is one matrix product for each point, with
4 or 2.25 times fewer multiplications in all, and a last transform gives the outputs.

On 8-bit codes the result is exact. The transformed codes and weights fit 16 bits, sums may wrap,
and the fractions of the weights' transform become one division at the end.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lamella.backends.cpu.codegen.function import dot, unravel
from lamella.backends.cpu.codegen.values import ADDRESS, F32, Int, Lanes, Pointer, Value, smaller
from lamella.backends.cpu.kernels.arithmetic import (
    BFLOATS,
    FLOATS,
    HALVES,
    WIDE_INTEGERS,
    Arithmetic,
    Integers,
    fits_halves,
)
from lamella.backends.cpu.kernels.epilogue import Epilogue
from lamella.backends.cpu.kernels.packing import interleave
from lamella.backends.cpu.kernels.tile import (
    Prefetcher,
    Sums,
    choose_tile,
    row_starts,
    row_tiles,
)
from lamella.backends.cpu.schedule import Kernel, Schedule
from lamella.backends.strided.views import View
from lamella.graph import Array
from lamella.layers.window import WindowAxis
from lamella.sizes import ceil_divide, hint, product, round_up

Transform = Callable[[Sequence[Value]], list[Value]]


class _Scheme(NamedTuple):
    """The three transforms along one axis."""

    inputs: Transform
    points: Sequence[int]  # Where the filter, as a polynomial, is evaluated. Infinity follows.
    factors: Sequence[int]  # Over `divisor`, these scale each point's products.
    divisor: int
    outputs: Transform

    @property
    def evaluations(self) -> Array:
        """The transform of a filter's nine weights, without its scales."""
        rows = [[x**power for power in range(3)] for x in self.points] + [[0, 0, 1]]
        return np.kron(rows, rows)

    @property
    def twos(self) -> int:
        """How many bits the division takes from the top of an integer result."""
        return (self.divisor**2 & -(self.divisor**2)).bit_length() - 1


class Plan(NamedTuple):
    size: int
    arithmetic: Arithmetic


def _inputs_2(d: Sequence[Value]) -> list[Value]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _outputs_2(m: Sequence[Value]) -> list[Value]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _inputs_4(d: Sequence[Value]) -> list[Value]:
    # The points are 0, 1, -1, 2, -2 and infinity. Each pair shares an even and an odd part.
    even, odd = d[2].fma(-4, d[4]), d[1].fma(-4, d[3])
    far_even, far_odd = d[4] - d[2], d[3] - d[1]
    first, last = (d[0] - d[2]).fma(4, far_even), far_odd.fma(-4, d[5] - d[3])
    return [
        first,
        even + odd,
        even - odd,
        far_odd.fma(2, far_even),
        far_odd.fma(-2, far_even),
        last,
    ]


def _outputs_4(m: Sequence[Value]) -> list[Value]:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    first, last = m[0] + even + far_even, far_odd.fma(8, odd) + m[5]
    return [first, far_odd.fma(2, odd), far_even.fma(4, even), last]


_SCHEMES = {
    2: _Scheme(_inputs_2, (0, 1, -1), (2, 1, 1, 2), 2, _outputs_2),
    4: _Scheme(_inputs_4, (0, 1, -1, 2, -2), (6, -4, -4, 1, 1, 24), 24, _outputs_4),
}

_GAP = 16  # Floats after each point's channels, so that the points do not share cache sets.
_MOST_GAIN = 49  # Of a transformed weight over the largest of its filter.
_BYTES_PER_CYCLE = 4  # What one core draws from memory while its neighbours do the same.
_TRANSFORM_CYCLES = 3  # For one vector at one point, its trip through the cache included.


def choose(
    schedule: Schedule, x: View, weights: View, axes: Sequence[WindowAxis], direct: Arithmetic
) -> Plan | None:
    """What a cost model finds fastest, or None if that is the direct kernel."""
    plain = all((axis.window, axis.stride, axis.dilation) == (3, 1, 1) for axis in axes)
    filters, channels, lanes = *map(int, weights.shape[:2]), schedule.target.lanes
    constant = weights.constant()
    if not (schedule.settings.winograd and len(axes) == 2 and plain and channels >= lanes):
        return None
    if constant is None:
        return None
    own, sizes = (FLOATS if direct is BFLOATS else direct), list(_SCHEMES)
    if own is HALVES and not fits_halves(constant[1].astype(F32) * _MOST_GAIN):
        return None
    if isinstance(direct, Integers):
        if schedule.target.uses("avx512vnni", "avxvnni", "dotprod"):
            return None  # At half the rate of bytes, words would win too little for their memory.
        flat = constant[1].reshape(filters, channels * 9)
        parts = [bound(flat, 0).sum(1, np.int64) for bound in (np.maximum, np.minimum)]
        largest = 255 * int(np.abs(parts).max(initial=0))
        own, sizes = WIDE_INTEGERS, [n for n in sizes if largest < 2 ** (31 - _SCHEMES[n].twos)]

    def cycles(plan: Plan | None) -> float:
        size, arithmetic = plan or (0, direct)
        points = (size + 2) ** 2 if size else 9
        tiles = hint(x.shape[0] * product(ceil_divide(a.output, size or 1) for a in axes))
        products = points * channels * int(round_up(filters, lanes))
        transforms = points * (channels + filters) / lanes * _TRANSFORM_CYCLES if size else 0
        streaming = products * arithmetic.weight.itemsize / _BYTES_PER_CYCLE
        multiplying = tiles * products / (2 * lanes * arithmetic.speed)
        return max(multiplying, streaming) + tiles * transforms

    return min((None, *(Plan(size, own) for size in sizes)), key=cycles)


def convolve(
    schedule: Schedule,
    plan: Plan,
    x: View,
    padding: View,
    weights: View,
    axes: Sequence[WindowAxis],
    epilogue: Epilogue,
) -> None:
    _Winograd(schedule, plan, x, padding, weights, axes, epilogue).emit()


class _Winograd:
    def __init__(
        self,
        schedule: Schedule,
        plan: Plan,
        x: View,
        padding: View,
        weights: View,
        axes: Sequence[WindowAxis],
        epilogue: Epilogue,
    ) -> None:
        self.schedule, self.x, self.axes, self.epilogue = schedule, x, axes, epilogue
        size, self.arithmetic = plan
        self.size, self.side, self.points = size, size + 2, (size + 2) ** 2
        self.scheme, self.padding = _SCHEMES[size], padding
        self.filters, self.channels = map(int, weights.shape[:2])
        self.grid = [x.shape[0], *(ceil_divide(axis.output, size) for axis in axes)]
        self.tiles = product(self.grid)
        self.tile = choose_tile(schedule.target, self.tiles, self.filters, self.arithmetic)
        self.width = self.tile.vectors * schedule.target.lanes
        line = _GAP * self.arithmetic.group
        self.point_stride = int(round_up(self.channels, line)) | line
        self.tile_stride = self.points * self.point_stride + line
        self.steps = -(-self.channels // self.arithmetic.group)

        # With many tiles, a task transforms its own, which then never leave its core's cache.
        # With few, the weights are the larger part, and tasks divide those instead.
        panels, threads = -(-self.filters // self.width), schedule.settings.threads
        self.tile_block = self.tile.rows * 2
        self.fused = hint(self.tiles) >= 4 * threads * self.tile_block
        if not self.fused:
            self.tile_block = self.tile.rows * 9
        most = 64 // self.width if self.fused else 16 // self.width
        self.band = max(n for n in range(1, max(most, 1) + 1) if panels % n == 0)
        self.bands = panels // self.band
        self.packed = self._transform_weights(weights)

    def emit(self) -> None:
        plain, operand = f"winograd_{self.size}x{self.size}", self.arithmetic.operand
        name = plain + self.arithmetic.name
        blocks = ceil_divide(self.tiles, self.tile_block)
        if self.fused:
            with self.schedule.kernel(name) as k:
                k.tasks = blocks
                first, count = self._block(k, k.task)
                transformed = k.scratch(self.tile_block * self.tile_stride, operand)
                for tile in k.range(count):
                    self._transform_inputs(k, first + tile, transformed + tile * self.tile_stride)
                for band in k.range(self.bands):
                    self._multiply(k, transformed, first, count, band)
            return
        shared = View.dense((self.tiles * self.tile_stride,), operand)
        with self.schedule.kernel(f"{plain}_input") as k:
            cycles = self.points * self.channels // k.target.lanes * _TRANSFORM_CYCLES
            for tile in k.range(*k.share(self.tiles, cycles)):
                self._transform_inputs(k, tile, k.pointer(shared) + tile * self.tile_stride)
        with self.schedule.kernel(name) as k:
            k.tasks = blocks * self.bands
            first, count = self._block(k, k.task // self.bands)
            transformed = k.pointer(shared) + first * self.tile_stride
            self._multiply(k, transformed, first, count, k.task % self.bands)

    def _block(self, k: Kernel, number: Int) -> tuple[Int, Int]:
        first = number * self.tile_block
        return first, smaller(k.size(self.tiles) - first, self.tile_block)

    def _transform_weights(self, weights: View) -> View:
        """Pack them as [bands, points, panels of a band, steps, a step's weights]."""
        constant, arithmetic = weights.constant(), self.arithmetic
        assert constant is not None
        key, elements = constant
        matrix = self.scheme.evaluations.astype(F32)
        if arithmetic is FLOATS:
            matrix *= np.kron(self.scheme.factors, self.scheme.factors)[:, None]
            matrix /= self.scheme.divisor**2
        shape = (self.bands, self.points, self.band, self.steps, self.width * arithmetic.group)

        def fill(array: Array) -> None:
            for panel, (band, place) in enumerate(np.ndindex(self.bands, self.band)):
                filters = elements[panel * self.width : (panel + 1) * self.width]
                taps = np.ascontiguousarray(filters.reshape(len(filters), self.channels, 9).T, F32)
                # Not `@`: the BLAS behind it can deadlock a process that another thread forks.
                points = np.einsum("pt,tcf->pcf", matrix, taps)
                interleave(points, array[band, :, place], arithmetic.group)

        return self.schedule.packed((key, shape, arithmetic), shape, fill, arithmetic.weight)

    def _transform_inputs(self, k: Kernel, tile: Int, into: Pointer) -> None:
        sample, *corner = unravel(tile, k.sizes(self.grid))
        strides, side = k.sizes(self.x.strides), self.side
        table = k.local(self.points, ADDRESS)
        for row in k.range(side):
            for column in range(side):
                pairs = zip(self.axes, corner, (row, column), strict=True)
                place = [k.integer(c * self.size - k.size(a.pre) + step) for a, c, step in pairs]
                down, across = (
                    p.compare("lt", k.size(a.size), unsigned=True)
                    for p, a in zip(place, self.axes, strict=True)
                )
                pixel = k.pointer(self.x) + dot([sample, *place], strides[:3])
                address = (down & across).select(pixel.address, k.pointer(self.padding).address)
                (table + row * side + column).store(address)

        for channel, lanes in k.vectors(
            self.channels, width=k.target.lanes * self.arithmetic.group
        ):
            whole = Lanes(lanes.width, lanes.width)
            halfway = k.local(self.points * lanes.width, into.dtype)
            for column in range(side):
                pixels = [
                    (table + (row * side + column)).follow(self.x.dtype) for row in range(side)
                ]
                loaded = [(pixel + channel).load(lanes).cast(into.dtype) for pixel in pixels]
                values = self.scheme.inputs(loaded)
                for row, value in enumerate(values):
                    (halfway + (row * side + column) * lanes.width).store(value)
            for row in range(side):
                line = [(halfway + (row * side + c) * lanes.width).load(whole) for c in range(side)]
                for column, value in enumerate(self.scheme.inputs(line)):
                    (into + channel + (row * side + column) * self.point_stride).store(value)

    def _multiply(self, k: Kernel, transformed: Pointer, first: Int, count: Int, band: Int) -> None:
        """One band of filters for a block of tiles: a product at each point, then the outputs."""
        arithmetic, step = self.arithmetic, self.width * self.arithmetic.group
        columns, panel_size = self.band * self.width, self.steps * step
        row_stride = self.points * columns + _GAP
        products = k.scratch(self.tile_block * row_stride, arithmetic.total)
        weights = k.pointer(self.packed) + band * (self.points * self.band * panel_size)
        rest = k.size(self.tiles) % self.tile.rows
        for point in k.range(self.points):
            for panel in k.range(self.band):
                at = weights + (point * self.band + panel) * panel_size
                ahead = at + panel_size * -(-4096 // panel_size)
                prefetcher = Prefetcher(k, ahead, step, (count - 1) // self.tile.rows + 1)
                for top, height, real in row_tiles(k, count, rest, self.tile):
                    start = transformed + point * self.point_stride + top * self.tile_stride
                    rows = row_starts(start, self.tile_stride, height, real)
                    sums = Sums(k, height, self.tile.vectors, arithmetic)
                    sums.multiply(
                        rows, at, self.steps, step=arithmetic.group, prefetcher=prefetcher
                    )
                    into = products + top * row_stride + point * columns + panel * self.width
                    sums.store(into, row_stride)
        for tile in k.range(count):
            self._transform_outputs(k, products + tile * row_stride, first + tile, band * columns)

    def _transform_outputs(self, k: Kernel, products: Pointer, tile: Int, first: Int) -> None:
        sample, *corner = unravel(tile, k.sizes(self.grid))
        top, left = (position * self.size for position in corner)
        height, width = (k.size(axis.output) for axis in self.axes)
        side, columns, epilogue = self.side, self.band * self.width, self.epilogue
        for start, lanes in k.vectors(self.filters, (first, columns)):
            whole = Lanes(lanes.width, lanes.width)
            halfway = k.local(self.size * side * lanes.width, products.dtype)
            points = products + (start - first)
            for column in range(side):
                line = [(points + (r * side + column) * columns).load(whole) for r in range(side)]
                for row, value in enumerate(self._outputs(line)):
                    (halfway + (row * side + column) * lanes.width).store(value)
            for down in k.range(smaller(height - top, self.size)):
                at = halfway + down * (side * lanes.width)
                line = [(at + c * lanes.width).load(whole) for c in range(side)]
                for column, value in enumerate(map(self._divided, self._outputs(line))):
                    for _ in k.when(column == 0 or left + column < width):
                        place = [sample, top + down, left + column]
                        epilogue.store(k, epilogue.unmerged, place, start, lanes, value)

    def _outputs(self, line: Sequence[Value]) -> list[Value]:
        """Only float32 weights hold their scales: halves would lose digits, and integers can't."""
        if self.arithmetic is not FLOATS:
            line = [x if n == 1 else x * n for x, n in zip(line, self.scheme.factors, strict=True)]
        return self.scheme.outputs(line)

    def _divided(self, x: Value) -> Value:
        square, twos = self.scheme.divisor**2, self.scheme.twos
        if x.dtype == F32:
            return x if self.arithmetic is FLOATS else x * (1 / square)
        # An odd divisor has an inverse modulo 2^32, so the sums may have wrapped.
        return x * pow(square >> twos, -1, 2**32) >> twos
