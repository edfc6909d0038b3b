"""Writing new entries, and any zeros around them, into a tensor that holds a cache already."""

from collections.abc import Sequence

from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.function import dot, unravel
from lamella.backends.cpu.codegen.values import F32, larger, smaller
from lamella.backends.cpu.complex_pairs import PARTS, as_pairs
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.formula import contiguous, copy
from lamella.backends.generating.views import View
from lamella.layers import CacheUpdate
from lamella.sizes import Size, product


def write_entries(
    builder: CpuBuilder, layer: CacheUpdate, inputs: Sequence[View], target: View
) -> None:
    """`target` is dense."""
    (cache, new, *placing), (axis, batch) = inputs, layer.axes(target.rank)
    if not placing:
        return copy(builder, new, target.sliced(axis, cache.shape[axis], new.shape[axis]))
    if target.dtype in PARTS:
        new, target = as_pairs(new), as_pairs(target)
    if target.rank - 1 in (axis, batch):  # The kernel takes vectors along another axis.
        new, target = (x.split(-1, x.shape[-1], 1) for x in (new, target))
    order = [axis, batch, *(other for other in range(target.rank) if other not in (axis, batch))]
    views = target.permuted(order), contiguous(builder, new).permuted(order), placing[0]
    return builder.write("cache_update", None, _write, *views, cache.shape[axis])


def _write(code: Kernel, target: View, new: View, offsets: View, room: Size) -> None:
    lines, width = target.shape[1:-1], target.shape[-1]
    length, count = code.size(target.shape[0]), code.size(new.shape[0])
    for unit in code.range(*code.units(product(lines), new.shape[0] * (width // 2 + 8))):
        line = unravel(unit, code.sizes(lines))
        offset = (code.pointer(offsets) + line[0] * code.size(offsets.strides[0])).load()
        for place in code.range(smaller(larger(offset, 0), code.size(room)), length):
            entry = place - offset
            into = code.pointer(target) + dot([place, *line], code.sizes(target.strides[:-1]))
            source = code.pointer(new) + dot([entry, *line], code.sizes(new.strides[:-1]))
            for is_new in code.branches(code.integer(entry).compare("lt", count, unsigned=True)):
                for start, lanes in code.vectors(code.size(width)):
                    zeros = code.constant(0, new.dtype if new.dtype.kind in "iub" else F32)
                    (into + start).store((source + start).load(lanes) if is_new else zeros, lanes)
