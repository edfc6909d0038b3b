"""Col2im, one output row at a time, so that threads never add to the same element.

A *phase* is the row's elements whose position is the same modulo the stride. Each tap adds a
contiguous run of the input to one phase, in scratch memory, and the phases are then interleaved.
"""

import math
from collections.abc import Iterator, Sequence

from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.function import IndexCounter, dot
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import Int, Lanes, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.formula import contiguous
from lamella.backends.cpu.kernels.registry import kernel_for
from lamella.backends.cpu.kernels.vectors import MOST_SHUFFLED, joined
from lamella.backends.generating.views import View
from lamella.graph import DType
from lamella.layers import ColumnsToImage
from lamella.layers.rules import working_type
from lamella.layers.window import WindowAxis
from lamella.sizes import ceil_divide, maximum, product, round_up

_MOST_STRIDE = 64  # Each phase takes whole vectors, so a longer stride adds element by element.


@kernel_for(ColumnsToImage)
def sum_windows(builder: CpuBuilder, layer: ColumnsToImage, inputs: Sequence[View]) -> list[View]:
    axes, output = layer.axes([x.described for x in layer.sources]), layer.outputs[0].described
    x, y = contiguous(builder, inputs[0]), View.dense(output.shape, output.dtype)
    builder.write("columns_to_image", None, _write, x, y, axes, working_type(y.dtype))
    return [y]


def _write(code: Kernel, x: View, y: View, axes: Sequence[WindowAxis], dtype: DType) -> None:
    *upper, last = axes
    width, stride, pre = code.target.lanes, last.stride, last.pre
    whole, covered = Lanes(width, width), maximum(last.reach, last.pre + last.size)
    if stride > _MOST_STRIDE:  # The padding may be as long, so the row is held without it.
        stride, pre, covered = 1, 0, last.size
    pitch = round_up(ceil_divide(covered, stride), width) + width  # Of one phase.
    phases = code.scratch(pitch * stride, dtype)
    line = code.scratch(pitch * stride, dtype) if stride > 1 else phases
    taps = math.prod(axis.window for axis in axes)
    runs = taps // math.prod(axis.stride for axis in upper) + 3 * stride
    start, stop = code.units(product(y.shape[:-1]), runs * pitch // 4)
    counter = IndexCounter(code, code.sizes(y.shape[:-1]), start)
    for _ in code.range(start, stop):
        sample, channel, *place = row = counter.digits
        for at in code.range(0, code.size(pitch * stride), width):
            (phases + at).store(code.constant(0, dtype, width))
        for taps_above, windows_above in _covering(code, upper, place):
            for tap in code.range(last.window):
                number = channel * taps + taps_above * last.window + tap
                run = code.pointer(x) + dot([sample, number], code.sizes(x.strides[:2]))
                run += windows_above * code.size(last.output)
                shift = tap * last.dilation
                if stride < last.stride:
                    for at in code.range(code.size(last.output)):
                        column = code.integer(at * last.stride + shift - code.size(last.pre))
                        for _ in code.when((column >= 0) & (column < code.size(last.size))):
                            (phases + column).store((phases + column).load() + (run + at).load())
                    continue
                sums = phases + shift % stride * code.size(pitch) + shift // stride
                for at, lanes in code.vectors(code.size(last.output)):
                    (sums + at).store((sums + at).load(whole) + (run + at).load(lanes))
        if stride > 1:
            _interleave(
                code,
                phases,
                line,
                stride,
                code.size(pitch),
                code.size(ceil_divide(covered, stride)),
            )
        target = code.pointer(y) + dot(row, code.sizes(y.strides[:-1]))
        for at, lanes in code.vectors(code.size(last.size)):
            (target + at).store((line + code.size(pre) + at).load(whole), lanes)
        counter.advance()


def _covering(
    code: Kernel, axes: Sequence[WindowAxis], place: Sequence[Int]
) -> Iterator[tuple[Int, Int]]:
    """Each tap and window that lie on a place, as their row-major numbers along these axes."""
    if not axes:
        yield 0, 0
        return
    axis = axes[-1]
    for outer_tap, outer_window in _covering(code, axes[:-1], place[:-1]):
        padded, windows = place[-1] + code.size(axis.pre), code.size(axis.output)
        for tap in code.range(smaller(padded // axis.dilation + 1, axis.window)):
            origin = code.integer(padded - tap * axis.dilation)
            window = origin // axis.stride
            for _ in code.when((origin % axis.stride).equals(0) & (window < windows)):
                yield outer_tap * axis.window + tap, outer_window * windows + window


def _interleave(
    code: Kernel, phases: Pointer, line: Pointer, stride: int, pitch: Int, count: Int
) -> None:
    width = code.target.lanes
    if stride <= MOST_SHUFFLED:
        order = [n % stride * width + n // stride for n in range(stride * width)]
        for at in code.range(0, count, width):
            parts = [(phases + n * pitch + at).load(Lanes(width, width)) for n in range(stride)]
            (line + at * stride).store(joined(parts).shuffle(order))
        return
    for at in code.range(count):
        for first, length in code.blocks(stride, MOST_SHUFFLED):
            assert isinstance(length, int)
            column = [(phases + (first + n) * pitch + at).load() for n in range(length)]
            (line + at * stride + first).store(code.vector(column, len(column)))
