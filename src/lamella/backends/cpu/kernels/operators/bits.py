"""Layers that work on the bits of their elements."""

from collections.abc import Sequence
from dataclasses import replace

from lamella import formula as f
from lamella import layers
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.operations import holds
from lamella.backends.cpu.codegen.values import BOOL, F64, I64, U8, U64
from lamella.backends.cpu.complex_pairs import PARTS
from lamella.backends.cpu.kernel import Failure
from lamella.backends.cpu.kernels.formula import assign, copy
from lamella.backends.cpu.kernels.registry import kernel_for
from lamella.backends.generating.accesses import axes_of
from lamella.backends.generating.views import View
from lamella.formula.expression import apply
from lamella.formula.functions import reduce
from lamella.graph import Layer
from lamella.layers.cast import POWER_OF_TWO, CastRounding


def _holds_both(layer: Layer) -> bool:
    types = (slot.described.dtype for slot in (*layer.sources, *layer.outputs))
    return all(holds(dtype) or dtype in PARTS for dtype in types)


def _makes_power_of_two(layer: layers.Cast) -> bool:
    source, target = layer.sources[0].described.dtype, layer.outputs[0].described.dtype
    return source != target and target.name == POWER_OF_TWO and (holds(source) or source in PARTS)


@kernel_for(layers.BitCast, _holds_both, any_type=True)
def bit_cast(builder: CpuBuilder, layer: layers.BitCast, inputs: Sequence[View]) -> list[View]:
    (x,), dtype = inputs, layer.outputs[0].described.dtype
    if dtype != BOOL:
        return [replace(x, dtype=dtype)]
    y, axes = View.dense(x.shape, BOOL), axes_of(x.shape)
    assign(builder, "formula", y, axes, f.cast(replace(x, dtype=U8).tensor[axes], BOOL))
    return [y]


@kernel_for(layers.Cast, _makes_power_of_two, any_type=True)
def to_power_of_two(builder: CpuBuilder, layer: layers.Cast, inputs: Sequence[View]) -> list[View]:
    """Round a float64's fraction into its exponent, and keep only that."""
    wide, y = (View.dense(inputs[0].shape, dtype) for dtype in (F64, U8))
    copy(builder, inputs[0], wide)
    axes = axes_of(y.shape)
    size = replace(wide, dtype=I64).tensor[axes] & (1 << 63) - 1
    carry = {CastRounding.UP: (1 << 52) - 1, CastRounding.NEAREST: 1 << 51}.get(layer.rounding, 0)
    exponent = apply("shift_right", size + carry, 52) - (1023 - 127)
    clipped, is_nan = f.clip(exponent, 0, 254), size > 0x7FF << 52
    invalid = is_nan if layer.saturate else is_nan | ~f.equal(clipped, exponent)
    assign(builder, "formula", y, axes, f.cast(f.where(invalid, 255, clipped), U8))
    return [replace(y, dtype=layer.outputs[0].described.dtype)]


@kernel_for(layers.Pack)
def pack(builder: CpuBuilder, layer: layers.Pack, inputs: Sequence[View]) -> list[View]:
    (x,), output = inputs, layer.outputs[0].described
    largest = View.dense((), U8)
    assign(builder, "reduction", largest, (), reduce("maximum", x.shape, lambda i: x.tensor[i]))
    with builder.kernel("check") as code:
        value = code.pointer(largest).load().cast(I64)
        for _ in code.when(value >= layer.radix):
            code.fail(value, layer.radix, Failure.DIGIT)

    y, axes = View.dense(output.shape, output.dtype), axes_of(output.shape)
    (radix, size), axis = layer.lowest_terms, layer.axis % x.rank
    width, bits, last = (radix**size - 1).bit_length(), 8 * y.dtype.itemsize, x.shape[axis] - 1
    start = axes[axis] * bits

    def part(others: tuple[f.Expression, ...]) -> f.Expression:
        """The bits that one group's number gives the word."""
        group, number = start // width + others[0], f.cast(0, U64)
        for place in (group * size + digit for digit in reversed(range(size))):
            value = x.tensor[[*axes[:axis], f.minimum(place, last), *axes[axis + 1 :]]]
            number = number * radix + f.cast(f.where(place <= last, value, 0), U64)
        left, right = (f.cast(f.maximum((group * width - start) * n, 0), U64) for n in (1, -1))
        return apply("shift_left", apply("shift_right", number, right), left)

    groups = bits // width if bits % width == 0 else (bits + 2 * width - 2) // width
    assign(builder, "pack", y, axes, f.cast(reduce("add", [groups], part), y.dtype))
    return [y]
