"""TopK, and ArgExtreme as its case of k = 1.

Vectors run either *along* each line, which `sorting.py` then selects from, or *across* many lines,
each lane keeping its own k best by insertion.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lamella import layers
from lamella.backends.cpu.builder import CpuBuilder
from lamella.backends.cpu.codegen.function import Variable, dot, unravel
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import I64, U8, Int, Lanes, Value, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.lines import as_bits, as_lines
from lamella.backends.cpu.kernels.registry import kernel_for
from lamella.backends.cpu.kernels.sample_sort import LEAST_PART, SampleSort
from lamella.backends.cpu.kernels.sorting import (
    MOST_ITEMS,
    Items,
    Sorter,
    greatest_lane,
    key_of,
    key_type,
    least_lane,
)
from lamella.backends.generating.views import View
from lamella.graph import DType
from lamella.layers.shape_inputs import replaced
from lamella.sizes import Size, ceil_divide, hint, maximum, minimum, product, same

_MOST_INSERTED = 8  # The largest k for insertion, whose time grows with k.
_FEW_LINES = 16  # Threads share each line's sort, if there are fewer.
_CHUNK = 1 << 15  # Longer lines are cut up, so that threads share them and keys stay in cache.


class _Ranking(NamedTuple):
    k: Size
    largest: bool
    nan_wins: bool
    last_wins: bool = False  # Among equals. Only for k = 1.

    def key(self, x: Value) -> Value:
        return key_of(x, descending=self.largest, nan_first=self.nan_wins)

    def beats(self, later: Value, earlier: Value) -> Value:
        return later <= earlier if self.last_wins else later < earlier


class _Best(NamedTuple):
    """The k best of each line, as [outer, k, inner]."""

    values: View | None
    places: View


def _has_short_axis(layer: layers.TopK | layers.ArgExtreme) -> bool:
    return layer.sources[0].described.shape[layer.axis] <= MOST_ITEMS


@kernel_for(layers.TopK, takes=_has_short_axis)
def top_k(builder: CpuBuilder, layer: layers.TopK, inputs: Sequence[View]) -> list[View]:
    axis = layer.axis % inputs[0].rank
    ranking = _Ranking(layer.outputs[0].described.shape[axis], layer.largest, layer.largest)
    return _select(builder, "top_k", inputs[0], axis, ranking, [inputs[0].dtype, I64])


@kernel_for(layers.ArgExtreme, takes=_has_short_axis)
def arg_extreme(
    builder: CpuBuilder, layer: layers.ArgExtreme, inputs: Sequence[View]
) -> list[View]:
    axis, ranking = layer.axis % inputs[0].rank, _Ranking(1, layer.largest, True, layer.last)
    (places,) = _select(builder, "arg_extreme", inputs[0], axis, ranking, [I64])
    return [places.permuted([n for n in range(places.rank) if layer.keep_dims or n != axis])]


def _select(
    builder: CpuBuilder, name: str, x: View, axis: int, ranking: _Ranking, types: Sequence[DType]
) -> list[View]:
    """Add the steps. `types` are those of the places, or of the values and the places."""
    k, order, length = ranking.k, x.order, x.shape[axis]
    insertable = isinstance(k, int) and k <= _MOST_INSERTED
    inner = product(x.shape[n] for n in order[order.index(axis) + 1 :])
    across = insertable and hint(inner) >= 4
    if not across:
        order = [*(n for n in order if n != axis), axis]
    outputs = [View.dense(replaced(x.shape, axis, k), dtype, order) for dtype in types]
    if same(product(outputs[0].shape), 0):
        return outputs
    x, *results = (as_lines(builder, view, axis, order) for view in (x, *outputs))
    short = 24 if same(k, 1) else 512 // key_type(x.dtype).itemsize
    if not across and insertable and isinstance(length, int) and length <= short:
        across = hint(x.shape[0]) >= 4
        x, *results = (view.permuted((2, 1, 0)) if across else view for view in (x, *results))
    best = _Best(results[0] if len(results) > 1 else None, results[-1])
    if across:
        builder.write(name, None, _across, ranking, x, best)
        return outputs

    if isinstance(k, int) and isinstance(length, int):
        sorts_all = 3 * k >= 2 * length >= 4 * LEAST_PART
    else:
        sorts_all = same(k, length)
    if sorts_all and hint(x.shape[0]) < _FEW_LINES:
        sort = SampleSort.of(x.shape[0], length, key_type(x.dtype))
        builder.write(name, None, _sorted, ranking, x.permuted((0, 1)), best, sort)
        return outputs

    lines, chunks = x.shape[0], maximum(length // maximum(64 * k, _CHUNK), 1)
    longest, memory = ceil_divide(length, chunks), None
    if hint(lines * chunks) < builder.settings.threads and hint(longest) > 2 * _CHUNK:
        memory = View.dense((lines * chunks, Sorter.bytes_for(longest, key_type(x.dtype))), U8)
    if same(chunks, 1):
        builder.write(name, None, _along, ranking, x, best, memory)
        return outputs
    values, places = (View.dense((lines, chunks * k, 1), dtype) for dtype in (x.dtype, I64))
    builder.write(name, None, _along, ranking, x, best, memory, chunks, _Best(values, places))
    values = values.sliced(0, 0, lines * minimum(chunks - 1, 1))  # Whole lines need no merging.
    builder.write(f"{name}_merge", None, _along, ranking, values, best, None, origins=places)
    return outputs


def _sorted(code: Kernel, ranking: _Ranking, x: View, best: _Best, sort: SampleSort) -> None:
    """For a k so large that selecting first would save little."""
    assert best.values is not None
    k, values = code.size(ranking.k), code.pointer(as_bits(best.values))
    for share in sort.shares(code, x, ranking.key):
        source = code.pointer(as_bits(x)) + share.line * code.size(x.strides[0])
        wanted, first = smaller(share.size, k - share.first), share.line * k + share.first
        for _ in code.when(wanted > 0):
            for n, place in share.places():
                share.sorter.items.put(n, share.key_at(place), place)
            order = share.sorter.sort(share.size).places
            for rank in code.range(wanted):
                place = (order + rank).load().cast(I64)
                (code.pointer(best.places) + first + rank).store(place)
                (values + first + rank).store((source + place).load())


def _along(
    code: Kernel,
    ranking: _Ranking,
    x: View,
    best: _Best,
    memory: View | None,
    chunks: Size = 1,
    finalists: _Best | None = None,
    origins: View | None = None,
) -> None:
    """Store the k best of each chunk of each line: as `finalists`, unless it has only one chunk.

    `origins` has the places to report for the elements of `x`, if those are finalists themselves.
    `memory` has a row for each chunk to be sorted in, if there are fewer of those than threads.
    """
    longest, k = ceil_divide(x.shape[1], chunks), code.size(ranking.k)
    length, count = code.size(x.shape[1]), code.size(chunks)
    sorts = not same(ranking.k, 1)
    cycles = longest * key_type(x.dtype).itemsize // 8 + (30 * ranking.k + 200 if sorts else 30)
    for unit in code.range(*code.units(x.shape[0] * chunks * minimum(ranking.k, 1), cycles)):
        line, chunk = unit // count, unit % count
        start = chunk * length // count
        size = (chunk + 1) * length // count - start
        offset = line * code.size(x.strides[0]) + start
        source = code.pointer(x) + offset
        if not sorts:
            winner = _best_one(code, ranking, source, size)
        else:
            own = code.pointer(memory) + unit * code.size(memory.shape[1]) if memory else None
            sorter = Sorter(code, longest, key_type(x.dtype), own)
            for at, lanes in code.vectors(size):
                (sorter.items.keys + at).store(ranking.key((source + at).load(lanes)))
            winners = sorter.least(size, k).places

        places = code.pointer(best.places)
        values = code.pointer(as_bits(best.values)) if best.values else None
        if finalists and finalists.values:
            whole = code.integer(count).equals(1)
            places = _either(whole, places, code.pointer(finalists.places))
            values = _either(whole, values, code.pointer(as_bits(finalists.values)))
        for rank in code.range(k):
            index = (winners + rank).load().cast(I64) if sorts else winner
            place = (code.pointer(origins) + offset + index).load() if origins else start + index
            (places + unit * k + rank).store(place)
            if values is not None:
                (values + unit * k + rank).store(
                    (Pointer(source.address, values.dtype) + index).load()
                )


def _either(condition: Value, first: Pointer | None, second: Pointer) -> Pointer:
    if first is None:
        return second
    return Pointer(condition.select(first.address, second.address), first.dtype)


def _best_one(code: Kernel, ranking: _Ranking, source: Pointer, count: Int) -> Value:
    """The index of the best element. Each lane follows its own, and they meet at the end."""
    dtype = key_type(source.dtype)
    width, worst = code.target.lanes * 8 // dtype.itemsize, np.iinfo(dtype).max
    keys, starts = (Variable(code.constant(n, dtype, width)) for n in (worst, 0))
    for at, lanes in code.vectors(count, width=width):
        key = ranking.key((source + at).load(lanes))
        key = key if lanes.full else code.mask(lanes).select(key, worst)
        wins = ranking.beats(key, keys.value)
        wins = wins if lanes.full else wins & code.mask(lanes)
        starts.value = wins.select(code.integer(at).cast(dtype), starts.value)
        keys.value = keys.value.intrinsic("smin", key)
    places = starts.value + code.lane_numbers(width, dtype)
    tied = keys.value.equals(least_lane(keys.value)) & (places < code.integer(count).cast(dtype))
    if ranking.last_wins:
        return greatest_lane(tied.select(places, 0)).cast(I64)
    return least_lane(tied.select(places, worst)).cast(I64)


def _across(code: Kernel, ranking: _Ranking, x: View, best: _Best) -> None:
    """Keep the best so far of a tile of lines in order, and insert each element among them."""
    (outer, length, inner), k, dtype = x.shape, int(ranking.k), key_type(x.dtype)
    width, strides = code.target.lanes * 4 // dtype.itemsize, code.sizes(x.strides)
    tile = 32 if not x.is_contiguous(2) else 256 if hint(outer * inner) >= 4096 else 64
    keys, places = code.scratch(k * tile, dtype), code.scratch(k * tile, dtype)
    tiles = ceil_divide(inner, tile)
    cycles = minimum(inner, tile) * (length * (k + 3) // 4 + 3 * k)
    for unit in code.range(*code.units(outer * tiles, cycles)):
        plane, number = unravel(unit, code.sizes((outer, tiles)))
        first = number * tile
        count = smaller(code.size(inner) - first, tile)
        for index in map(code.integer, code.range(code.size(length))):
            for at, lanes in code.vectors(count, width=width):
                source = code.pointer(x) + dot((plane, index, first + at), strides)
                if x.is_contiguous(2):
                    key = ranking.key(source.load(lanes))
                else:
                    key = ranking.key(source.gather(code.lane_numbers(width) * strides[2], lanes))
                slots = [Items(keys + at + n * tile, places + at + n * tile) for n in range(k)]
                _insert(code, ranking, slots, key, index, seldom=k > 1 and hint(length) > 64 * k)
        for column in code.range(count):
            for rank in range(k):
                place = (places + column + rank * tile).load().cast(I64)
                position = plane, rank, first + column
                offset = dot(position, code.sizes(best.places.strides))
                (code.pointer(best.places) + offset).store(place)
                if best.values is not None:
                    source = code.pointer(as_bits(x)) + dot((plane, place, first + column), strides)
                    (code.pointer(as_bits(best.values)) + offset).store(source.load())


def _insert(
    code: Kernel, ranking: _Ranking, slots: Sequence[Items], key: Value, index: Value, seldom: bool
) -> None:
    """Put each lane's key in its slot, and move the worse ones down. `index` slots are filled."""
    lanes, place = Lanes(key.width, key.width), index.cast(key.dtype).splat(key.width)

    def takes(rank: int) -> Value:
        return ranking.beats(key, slots[rank].keys.load(lanes)) | (index <= rank)

    for _ in code.when(not seldom or takes(len(slots) - 1).any()):
        entering = key, place
        for rank, slot in enumerate(slots):
            taken, held = takes(rank), [pointer.load(lanes) for pointer in slot]
            slot.put(0, *map(taken.select, entering, held))
            entering = taken.select(held[0], key), taken.select(held[1], place)
