"""NonZero, as a parallel stream compaction.

One step packs the input into a bit for each element, and counts the bits of each block. The counts
tell the second step where each block's places go.
"""

import operator
from collections.abc import Sequence

from lamella import formula as f
from lamella import layers
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.bitmasks import bitmask, set_bits
from lamella.backends.cpu.codegen.function import Variable
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import BOOL, F64, I64, Int, Lanes, Value, smaller
from lamella.backends.cpu.complex_pairs import PARTS
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.formula import arranged, assign
from lamella.backends.cpu.kernels.registry import kernel_for
from lamella.backends.generating.accesses import axes_of
from lamella.backends.generating.views import BoundedView, View
from lamella.sizes import ceil_divide, maximum, product

_WORD, _WORDS = 64, 32  # Elements in a word of bits, and words in a block.
_BLOCK = _WORD * _WORDS
# A float64 plus this is rounded to a whole number, which stands in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2.0**52, 0x4338 << 48


@kernel_for(layers.NonZero)
def nonzero(builder: CpuBuilder, layer: layers.NonZero, inputs: Sequence[View]) -> list[View]:
    (x,) = inputs
    if not x.is_dense(range(x.rank)):
        x = arranged(builder, x, range(x.rank))
    size = product(x.shape)
    blocks = maximum(ceil_divide(size, _BLOCK), 1)  # An empty input needs its extents too.
    words, counts = View.dense((blocks, _WORDS), I64), View.dense((blocks,), I64)
    places = BoundedView.up_to((x.rank, size), I64)
    builder.write("nonzero_count", None, _count, x, words, counts)
    builder.write("nonzero", None, _list, x, words, counts, places.room, places.extents)
    return [places]


@kernel_for(layers.NonZero, lambda layer: layer.sources[0].described.dtype in PARTS, any_type=True)
def nonzero_complex(
    builder: CpuBuilder, layer: layers.NonZero, inputs: Sequence[View]
) -> list[View]:
    truths, axes = View.dense(inputs[0].shape, BOOL), axes_of(inputs[0].shape)
    assign(builder, "formula", truths, axes, f.cast(inputs[0].tensor[axes], BOOL))
    return nonzero(builder, layer, [truths])


def _count(code: Kernel, x: View, words: View, counts: View) -> None:
    size = code.size(product(x.shape))
    for block in code.range(*code.units(counts.shape[0], _BLOCK * x.dtype.itemsize // 8)):
        source, count = code.pointer(x) + block * _BLOCK, code.variable(0)
        for start, length in code.blocks(smaller(size - block * _BLOCK, _BLOCK), _WORD):
            word = code.variable(0)
            if isinstance(length, int):
                word.value = bitmask((source + start).load(Lanes(_WORD, length)).cast(BOOL))
            else:
                for bit in code.range(length):
                    word.value |= (source + start + bit).load().cast(BOOL).cast(I64) << bit
            (code.pointer(words) + block * _WORDS + start // _WORD).store(word.value)
            count.value += word.value.intrinsic("ctpop")
        (code.pointer(counts) + block).store(count.value)


def _list(code: Kernel, x: View, words: View, counts: View, places: View, extents: View) -> None:
    size, width = code.size(product(x.shape)), code.target.lanes // 2
    first, stop = code.units(counts.shape[0], _BLOCK * (1 + x.rank) // 2)
    total = _sum(code, code.pointer(counts), code.size(counts.shape[0]))
    for _ in code.when(code.integer(first).equals(0)):
        code.pointer(extents).store(code.vector([code.integer(x.rank), total], 2))
    if x.rank == 0:
        return
    rows = [code.pointer(places) + total * axis for axis in range(x.rank)]
    end = Variable(_sum(code, code.pointer(counts), first))
    for block in code.range(first, stop):
        begin, length = end.value, smaller(size - block * _BLOCK, _BLOCK)
        for word in code.range(block * _WORDS, block * _WORDS + (length + _WORD - 1) // _WORD):
            for bit in set_bits((code.pointer(words) + word).load()):
                (rows[0] + end.value).store(word * _WORD + bit)
                end.value += 1
        if x.rank > 1:
            for at, lanes in code.vectors(end.value - begin, width=width):
                digits = _unravel(code, (rows[0] + begin + at).load(lanes), code.sizes(x.shape))
                for row, digit in zip(rows, digits, strict=True):
                    (row + begin + at).store(digit, lanes)


def _sum(code: Kernel, numbers: Pointer, count: Int) -> Value:
    total = Variable(code.constant(0, I64, code.target.lanes))
    for at, lanes in code.vectors(count):
        total.value += (numbers + at).load(lanes)
    return total.value.reduce_lanes(operator.add)


def _unravel(code: Kernel, flat: Value, shape: Sequence[Int]) -> list[Value]:
    """Vectors have no integer division. In float64 it is exact for indices under 2 ** 50."""
    rest, digits = (flat + _ROUNDER_BITS).bits(F64) - _ROUNDER, []
    for size in reversed(shape[1:]):
        extent = code.integer(size).cast(F64)
        quotient = (rest + 0.5).fma(1 / extent, -0.5) + _ROUNDER - _ROUNDER
        digits.append(quotient.fma(-extent, rest))
        rest = quotient
    return [(x + _ROUNDER).bits(I64) - _ROUNDER_BITS for x in (rest, *reversed(digits))]
