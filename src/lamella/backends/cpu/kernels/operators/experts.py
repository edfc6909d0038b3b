"""A mixture of experts as grouped GEMMs, which read only the chosen experts' weights, each once.

A *route* is one token's visit to one expert, and is numbered `token * k + place`. The first step
sorts the routes by expert. Each product then has a step for the experts with few routes, which
streams their weights, and a step for those with many, which works in tiles of rows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lamella import layers
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.function import Variable
from lamella.backends.cpu.codegen.maths import exp
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import F32, I32, I64, U8, Int, Lanes, Value, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.formula import arranged, assign
from lamella.backends.cpu.kernels.gemm.blocks import FEW_ROWS, MOST_ROWS, unpack_strip
from lamella.backends.cpu.kernels.gemm.packing import pack_b
from lamella.backends.cpu.kernels.registry import kernel_for
from lamella.backends.cpu.microkernels.blocks import block_candidates
from lamella.backends.cpu.microkernels.blocks.contract import BlockMicrokernel
from lamella.backends.cpu.microkernels.contract import BYTES_PER_CYCLE, KLoop, Microkernel
from lamella.backends.cpu.microkernels.fma import FLOAT32
from lamella.backends.cpu.partition import ParallelAxis
from lamella.backends.cpu.target import Tile
from lamella.backends.generating.accesses import axes_of
from lamella.backends.generating.views import View
from lamella.formula.functions import reduce
from lamella.layers.quantized_blocks import PANEL
from lamella.sizes import Size, ceil_divide, maximum, minimum, same


class _Routing(NamedTuple):
    shares: View  # [tokens, k]
    routes: View  # Sorted by expert.
    # [2, experts, 3]: for those with few routes and those with many, a list of each one's number,
    # its first place in `routes`, and its count. `lengths` has the two lists' lengths.
    groups: View
    lengths: View


class _Product(NamedTuple):
    a: View  # A row for each token, or for each route.
    weights: View  # [experts, panels, ...]
    bias: View
    y: View  # A row for each route.
    routes_a_row: int


@kernel_for(layers.Experts)
def mix_experts(builder: CpuBuilder, layer: layers.Experts, inputs: Sequence[View]) -> list[View]:
    def dense(x: View) -> View:
        return x if x.is_dense(range(x.rank)) else arranged(builder, x, range(x.rank))

    x, scores, up, up_bias, down, down_bias, *weights = inputs
    (tokens, count), k, y = scores.shape, layer.k, View.dense(x.shape, x.dtype)
    if same(tokens, 0):
        return [y]
    tables = (View.dense(shape, I64) for shape in ((tokens * k,), (2, count, 3), (2,)))
    routing = _Routing(View.dense((tokens, k), F32), *tables)
    given = dense(weights[0]) if weights else None
    builder.write("route", None, _route, dense(scores), given, layer.normalize, routing)

    def multiply(index: int, a: View, matrix: View, bias: View, routes_a_row: int) -> View:
        sums = View.dense((tokens * k, bias.shape[1]), F32)
        product = _Product(
            a, dense(matrix) if layer.layouts else matrix, dense(bias), sums, routes_a_row
        )
        _add_products(builder, layer.products[index] if layer.layouts else None, product, routing)
        return sums

    rows = dense(x).reshaped((tokens, x.shape[-1]))
    assert rows is not None
    activated = layer.hidden(multiply(0, rows, up, up_bias, k).tensor)
    hidden, axes = View.dense(activated.shape, F32), axes_of(activated.shape)
    assign(builder, "formula", hidden, axes, activated[axes])
    results = multiply(1, hidden, down, down_bias, 1).split(0, tokens, k).tensor
    token, column = axes = axes_of(rows.shape)
    shares = routing.shares.tensor
    total = reduce("add", [k], lambda i: shares[token, i[0]] * results[token, i[0], column])
    assign(builder, "reduction", y.buffer_as(rows.shape), axes, total)
    return [y]


def _route(code: Kernel, scores: View, given: View | None, normalize: bool, to: _Routing) -> None:
    """One task, as this is a thousandth of the work: a selection, and then a counting sort."""
    tokens, count, k = code.sizes((*scores.shape, to.shares.shape[1]))
    chosen, places = code.scratch(to.routes.shape[0], I64), code.scratch(scores.shape[1], I64)
    for expert in code.range(count):
        (places + expert).store(code.integer(0))
    for token in code.range(tokens):
        own, shares = code.pointer(scores) + token * count, code.pointer(to.shares) + token * k
        for place, expert in _highest(code, own, count, k):
            (chosen + (token * k + place)).store(expert)
            (places + expert).store((places + expert).load() + 1)
        peak, total = (own + (chosen + token * k).load()).load(), Variable(code.constant(0, F32))
        for place in code.range(k):
            expert = (chosen + (token * k + place)).load()
            share = ((code.pointer(given) + token * count if given else own) + expert).load()
            (shares + place).store(share := share if given else exp(share - peak))
            total.value += share
        if not normalize and not given:
            total.value = 0
            for expert in code.range(count):
                total.value += exp((own + expert).load() - peak)
        divisor = total.value.equals(0).select(1, total.value)
        for place in code.range(k if normalize or not given else 0):
            (shares + place).store((shares + place).load() / divisor)

    start, lengths = code.variable(0), code.pointer(to.lengths)
    lengths.store(code.constant(0, I64, 2))
    for expert in code.range(count):
        routes = (places + expert).load()
        (places + expert).store(start.value)
        for _ in code.when(routes > 0):
            many = (routes > FEW_ROWS).cast(I64)
            length = (lengths + many).load()
            group = code.pointer(to.groups) + (many * count + length) * 3
            for word, value in enumerate((expert, start.value, routes)):
                (group + word).store(code.integer(value))
            (lengths + many).store(length + 1)
        start.value += routes
    for route in code.range(tokens * k):
        cursor = places + (chosen + route).load()
        (code.pointer(to.routes) + cursor.load()).store(code.integer(route))
        cursor.store(cursor.load() + 1)


def _highest(code: Kernel, scores: Pointer, count: Int, k: Int) -> Iterator[tuple[Int, Value]]:
    """Loop over the `k` best experts. A key is a score's bits, in their order, above its number."""
    below = code.variable((1 << 63) - 1)
    for place in code.range(k):
        best = code.variable(-(1 << 63))
        for expert in code.range(count):
            score = (scores + expert).load()
            size = abs(score).bits(I32)
            rank = score.equals(score).select((score < 0).select(-size, size), (1 << 31) - 1)
            key = rank.cast(I64) << 32 | expert
            best.value = ((key < below.value) & (key > best.value)).select(key, best.value)
        below.value = best.value
        yield place, best.value & 0xFFFFFFFF


def _add_products(
    builder: CpuBuilder, blocks: layers.BlockMatMul | None, product: _Product, routing: _Routing
) -> None:
    target, (tokens, k), count = builder.target, routing.shares.shape, product.bias.shape[0]
    kernel: Microkernel = FLOAT32
    tile = kernel.best_tile(target, MOST_ROWS, product.y.shape[1])
    if blocks is None:
        matrices = product.weights.permuted([0, 2, 1])
        panels = pack_b(builder, kernel, matrices, 1, tile.vectors * target.lanes)
        product = product._replace(weights=panels)
    # A token visits an expert at most once, so with few tokens no expert has many routes.
    crowded = minimum(maximum(tokens - FEW_ROWS, 0), 1) * (tokens * k // (FEW_ROWS + 1))
    for many, most in ((False, tokens * k), (True, crowded)):
        if same(most, 0):
            continue
        own = tile if many else Tile(1, tile.vectors)
        if blocks is not None:
            known = block_candidates(
                target, blocks.layout, quantizes=blocks.quantizes, unpacks=many
            )
            kernel = usable = builder.first_usable(known)
            own = usable.tile(target)
        parts = kernel, own, product, routing, many, minimum(most, count)
        builder.write("experts", kernel, _multiply, *parts)


def _multiply(
    code: Kernel,
    kernel: Microkernel,
    tile: Tile,
    product: _Product,
    routing: _Routing,
    many: bool,
    most_groups: Size,
) -> None:
    """A task is a range of strips, of a share of those experts that this run has listed."""
    a, weights, bias, y, routes_a_row = product
    target, (routes, columns), depth = code.target, y.shape, a.shape[1]
    nr, blocks = (
        tile.vectors * target.lanes,
        kernel if isinstance(kernel, BlockMicrokernel) else None,
    )
    panels = nr // PANEL if blocks else 1
    usual = ceil_divide(routes, maximum(most_groups, 1)) if many else 1  # Rows of one expert.
    reading = panels * weights.strides[1] * weights.dtype.itemsize // (2 * BYTES_PER_CYCLE)
    (first, last), strips = code.parallel(
        reading + usual * depth * tile.vectors // 2,
        ParallelAxis(most_groups, 0, usual * depth // 2),
        ParallelAxis(ceil_divide(columns, nr)),
    )
    height = MOST_ROWS if many else FEW_ROWS
    if blocks:
        fitting = max(target.cache_bytes // 2 // blocks.row_bytes, FEW_ROWS * tile.rows)
        height = min(height, fitting) // tile.rows * tile.rows
        converted = code.scratch(height * blocks.row_bytes * minimum(most_groups, 1), U8)
        size = 4 * blocks.blocks * blocks.strip_rows * nr
        unpacked = code.scratch(size * many * minimum(most_groups, 1), U8)
    spill, full = code.local(tile.rows * nr, F32), Lanes(target.lanes, target.lanes)
    listed, n = (code.pointer(routing.lengths) + int(many)).load(), code.size(columns)

    def source(route: Pointer) -> Pointer:
        return code.pointer(a) + route.load() // routes_a_row * code.size(depth)

    units = code.size(most_groups)
    for number in code.range(first * listed // units, last * listed // units):
        group = code.pointer(routing.groups) + (many * code.size(bias.shape[0]) + number) * 3
        expert, start, length = ((group + word).load() for word in range(3))
        matrix = code.pointer(weights) + expert * code.size(weights.strides[0])
        for done in code.range(0, length, height):
            own, count = (
                code.pointer(routing.routes) + (start + done),
                smaller(length - done, height),
            )
            if blocks:
                for row in code.range(count):
                    blocks.convert_row(code, source(own + row), converted + row * blocks.row_bytes)
            for strip in code.range(*strips):
                b = matrix + strip * code.size(weights.strides[1])
                if blocks and many:
                    b = unpack_strip(code, blocks, matrix, strip, nr, unpacked)
                for top in code.range(0, count, tile.rows):
                    # A last tile computes spare rows, and does not store them.
                    if blocks:
                        base = (converted + top * blocks.row_bytes).frozen()
                        rows = [base + row * blocks.row_bytes for row in range(tile.rows)]
                    else:
                        rows = [source(own + smaller(top + r, count - 1)) for r in range(tile.rows)]
                    c = kernel.accumulators(code, tile)
                    kernel.emit(c, KLoop(rows, b, blocks.blocks if blocks else code.size(depth)))
                    c.store(spill, nr)
                    for row in code.range(smaller(count - top, tile.rows)):
                        line = code.pointer(y) + (own + (top + row)).load() * n
                        for column, lanes in code.vectors(n, (strip * nr, nr)):
                            sums = (spill + (row * nr + column - strip * nr)).load(full)
                            shift = (code.pointer(bias) + (expert * n + column)).load(lanes)
                            (line + column).store(sums + shift, lanes)
