"""Attention's operands for a microkernel that cannot read float32 where it lies."""

from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.function import dot, unravel
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import F32, Int, Lanes, Value, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.microkernels.contract import Microkernel
from lamella.backends.generating.views import View
from lamella.sizes import Size, product, round_up


def pack_keys_and_values(
    builder: CpuBuilder, microkernel: Microkernel, keys: View, values: View, wanted: Size
) -> tuple[View, View]:
    """The keys, and the values transposed, as operands A: padded with zeros to whole K steps.

    `wanted` is 1, or 0 at the sizes where nothing reads them.
    """
    width = builder.target.lanes
    multiple, heads = max(width, microkernel.k_step), keys.shape[:2]
    count, depth = round_up(keys.shape[2], multiple) * wanted, round_up(keys.shape[3], multiple)
    packed_keys = View.dense((*heads, count, depth), microkernel.a)
    # The gap keeps rows that would be a power of two apart out of each other's cache sets.
    shape = (*heads, round_up(values.shape[3], width), count + multiple)
    packed_values = View.dense(shape, microkernel.a)
    with builder.kernel("attention_packing") as code:
        counts, last = [*heads, count // width], code.size(keys.shape[2]) - 1
        for unit in code.range(*code.units(product(counts), 2 * depth + 5 * values.shape[3])):
            *head, number = unravel(unit, code.sizes(counts))

            def row(view: View, n: Int, head: list[Int] = head) -> Pointer:
                return code.pointer(view) + dot([*head, n], code.sizes(view.strides[:3]))

            first = number * width
            for key in code.range(first, first + width):
                into = row(packed_keys, key)
                (into + (code.size(depth) - multiple)).store(code.constant(0, F32, multiple))
                for d, lanes in code.vectors(code.size(keys.shape[3])):
                    (into + d).store((row(keys, smaller(key, last)) + d).load(lanes).cast(F32))
            numbers = [code.integer(first + lane) for lane in range(width)]
            rows = [(n <= last, row(values, smaller(n, last))) for n in numbers]
            for d, lanes in code.vectors(code.size(values.shape[3])):
                square = [exists.select((x + d).load(lanes).cast(F32), 0) for exists, x in rows]
                for lane, vector in enumerate(transposed(square)):
                    (row(packed_values, d + lane) + first).store(vector)
    return packed_keys, packed_values


def as_panel(
    code: Kernel, microkernel: Microkernel, rows: Pointer, count: Int, most: Size, nr: int
) -> tuple[Pointer, Int]:
    """`count` rows of float32 as an operand B, and its iterations. `rows` has room for padding."""
    if microkernel.a == F32:
        return rows, count
    k_step, width = microkernel.k_step, code.target.lanes
    assert microkernel.k_group == 2
    iterations = (count + k_step - 1) // k_step
    for row in code.range(count * nr, iterations * k_step * nr, width):
        (rows + row).store(code.constant(0, F32, width))
    panel = code.scratch(round_up(most, k_step) * nr, microkernel.a)
    for start in code.range(0, iterations * k_step * nr, 2 * nr):
        for column in range(0, nr, width):
            upper, lower = (
                (rows + (start + n + column)).load(Lanes(width, width)) for n in (0, nr)
            )
            (panel + (start + 2 * column)).store(upper.interleave(lower))
    return Pointer(panel.address, microkernel.b), iterations


def transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors transposed, by interleaving its halves once for each halving."""
    size, half = len(rows), len(rows) // 2
    zips = [[start + n // 2 + n % 2 * size for n in range(size)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [rows[n].shuffle(order, rows[n + half]) for n in range(half) for order in zips]
    return rows
