"""Attention's two steps, whose work depends on how many queries a run has.

With a few, the first attends to chunks of keys and the second merges those. With many, the first
may copy the keys and values to be dense, and the second attends to blocks of queries.
"""

from collections.abc import Sequence
from dataclasses import fields

from lamella.backends import Precision
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.function import unravel
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.processor import flushing_denormals
from lamella.backends.cpu.codegen.values import F32, Int, Value, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.attention.blocks import Head, Rows
from lamella.backends.cpu.kernels.attention.chunks import Chunk, Chunks, merge
from lamella.backends.cpu.kernels.attention.packing import pack_keys_and_values
from lamella.backends.cpu.kernels.attention.rewrites import BoundedAttention
from lamella.backends.cpu.kernels.attention.scoring import Operands, Scoring, at
from lamella.backends.cpu.kernels.formula import contiguous
from lamella.backends.cpu.microkernels.contract import Microkernel, Request
from lamella.backends.generating.views import View
from lamella.graph import DType
from lamella.layers.attention import Attention, Causality
from lamella.sizes import Size, ceil_divide, hint, minimum, product, same

_SOFTMAX_CYCLES = 12  # For a vector of scores.
_FEW_QUERIES = 8  # Up to here, a block would leave most of its lanes idle.
_MANY_QUERIES = 512  # From this many to a head of keys, it pays to copy keys and values.
_COPIED_KEYS = 16  # In a unit of work.


def attend(builder: CpuBuilder, layer: Attention, inputs: Sequence[View], dtype: DType) -> View:
    q, keys, values = (contiguous(builder, view) for view in inputs[:3])
    batch, _, queries, depth = q.shape
    count = len(inputs) - (layer.bound_count if isinstance(layer, BoundedAttention) else 0)
    sinks, masks = layer.sinks_and_masks(inputs[:count])
    sinks = [sink.broadcast(q.shape[1:2]) for sink in sinks]
    masks = [mask.broadcast((*q.shape[:3], keys.shape[2])) for mask in masks]
    bounds = [bound.broadcast((batch, queries)) for bound in inputs[count:]]
    # Heads lie side by side in each token, as the product that follows wants them.
    output = View.dense((*q.shape[:3], values.shape[3]), dtype, (0, 2, 1, 3))
    attributes = {field.name: getattr(layer, field.name) for field in fields(Attention)}
    x = Operands(attributes, q, keys, values, output, sinks, masks, bounds)

    shape = hint(keys.shape[2]), hint(queries), hint(depth)
    # Packing keys and values takes about as long as a vector of queries does.
    is_worth_packing = shape[1] >= 2 * builder.target.lanes
    precision = builder.settings.precision if is_worth_packing else Precision.FP32
    request = Request(F32, F32, precision, None, None, depth, shape, packed_by_caller=True)
    microkernel, packed, dense = builder.microkernel(request), tuple[View, ...](), list[View]()
    many = minimum(queries // (_FEW_QUERIES + 1), 1)  # Like `wanted`, it is 0 or 1.
    is_narrow = keys.dtype != F32 or values.dtype != F32  # Tiles broadcast only float32.
    if microkernel.a != F32:
        packed = pack_keys_and_values(builder, microkernel, keys, values, many)
    elif is_narrow or not (keys.is_dense((2, 3)) and values.is_dense((2, 3))):
        wanted = many if is_narrow else minimum(queries * x.group // _MANY_QUERIES, many)
        shapes = [(*y.shape[:2], y.shape[2] * wanted, y.shape[3]) for y in (keys, values)]
        dense = [] if same(wanted, 0) else [View.dense(shape, F32) for shape in shapes]
    chunks = None if same(many, 1) else Chunks.of(x, queries * (1 - many))
    if chunks or dense:
        builder.write("attention_keys", None, _write_first, x, many, chunks, dense)
    parts = x, many, chunks, microkernel, dense, packed
    builder.write("attention", microkernel, _write_second, *parts)
    return output


def _write_first(
    code: Kernel, x: Operands, many: Size, chunks: Chunks | None, dense: Sequence[View]
) -> None:
    pieces = [x.q.shape[0], ceil_divide(dense[0].shape[2], _COPIED_KEYS) if dense else 0]
    units = product(pieces)
    cycles = many * _COPIED_KEYS * x.keys.shape[1] * (x.q.shape[3] + x.values.shape[3])
    if chunks:
        units += product(chunks.counts(x))
        cycles += (1 - many) * chunks.cycles(x, code.target.lanes)
    with flushing_denormals(code):
        scoring = Scoring(code, x)
        for unit in code.range(*code.units(units, cycles)):
            for is_many in code.branches(code.size(many) > 0):
                if is_many and dense:
                    _copy(code, x, dense, *unravel(unit, code.sizes(pieces)))
                elif chunks and not is_many:
                    Chunk(scoring, chunks, unit).attend()


def _copy(code: Kernel, x: Operands, dense: Sequence[View], sample: Int, piece: Int) -> None:
    first = piece * _COPIED_KEYS
    for source, target in zip((x.keys, x.values), dense, strict=True):
        for key in code.range(first, smaller(first + _COPIED_KEYS, code.size(source.shape[2]))):
            for head in code.range(code.size(source.shape[1])):
                row, into = (at(code, view, sample, head, key) for view in (source, target))
                for d, lanes in code.vectors(code.size(source.shape[3])):
                    (into + d).store((row + d).load(lanes).cast(F32), lanes)


def _write_second(
    code: Kernel,
    x: Operands,
    many: Size,
    chunks: Chunks | None,
    microkernel: Microkernel,
    dense: Sequence[View],
    packed: Sequence[View],
) -> None:
    tile = microkernel.best_tile(code.target, x.keys.shape[2], x.q.shape[2])
    block = tile.vectors * code.target.lanes
    counts = [*x.q.shape[:2], ceil_divide(x.q.shape[2], block)]
    products = microkernel.tile_cycles(tile, x.q.shape[3] + x.values.shape[3])
    units = many * product(counts)
    cycles = many * x.keys.shape[2] * (products // tile.rows + _SOFTMAX_CYCLES * tile.vectors)
    if chunks:
        units += product(chunks.partials.shape[:3])
        cycles += (1 - many) * chunks.merging_cycles()
    with flushing_denormals(code):
        scoring = Scoring(code, x)
        may_skip = x.bounds or x.masks or scoring.layer.causal != Causality.NONE
        for unit in code.range(*code.units(units, cycles)):
            for is_many in code.branches(code.size(many) > 0):
                if chunks and not is_many:
                    merge(scoring, chunks, unit)
                    continue
                sample, head, number = unravel(unit, code.sizes(counts))
                if may_skip:  # Late blocks see more keys, so each is followed by an early one.
                    half, is_early = code.integer(number) // 2, code.integer(number) % 2 > 0
                    number = is_early.select(half, code.size(counts[2]) - 1 - half)
                place = sample, head // scoring.group
                rows = [_rows(code, view, *place) for view in (x.keys, x.values)]
                for n, view in enumerate(dense):
                    rows[n] = _either(
                        code.size(view.shape[2]) > 0, _rows(code, view, *place), rows[n]
                    )
                one = Head(scoring, sample, head, rows, [_rows(code, y, *place) for y in packed])
                one.attend_block(number * block, microkernel, tile)


def _rows(code: Kernel, view: View, sample: Int, head: Int) -> Rows:
    return Rows(at(code, view, sample, head), code.size(view.strides[2]))


def _either(condition: bool | Value, first: Rows, second: Rows) -> Rows:
    if first.start.dtype != second.start.dtype:  # Then there is a copy whenever there are keys.
        return first
    if not isinstance(condition, Value):
        return first if condition else second
    start = Pointer(condition.select(first.start.address, second.start.address), F32)
    return Rows(start, condition.select(first.stride, second.stride))
