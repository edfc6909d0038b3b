"""Attention with a running softmax, so that the full matrix of scores never exists.

Both products are computed transposed, with queries along the vector lanes. Keys and values are then
the operands that a tile broadcasts, and are read where they lie, with no packing. The softmax needs
no sum across lanes either. A lone query, as in decoding, would waste those lanes and has a path of
its own.
"""

import math
from collections.abc import Sequence

from lamella.backends.cpu.codegen import maths
from lamella.backends.cpu.codegen.function import Variable, dot, unravel
from lamella.backends.cpu.codegen.values import (
    F32,
    SCALAR,
    Int,
    Lanes,
    Pointer,
    Value,
    larger,
    smaller,
)
from lamella.backends.cpu.kernels.arithmetic import FLOATS
from lamella.backends.cpu.kernels.formula import arranged, contiguous
from lamella.backends.cpu.kernels.tile import Sums, choose_tile, row_starts, row_tiles
from lamella.backends.cpu.schedule import Kernel, Schedule
from lamella.backends.cpu.target import Tile
from lamella.backends.strided.views import View
from lamella.graph import DType
from lamella.layers.attention import Attention, Causality
from lamella.sizes import ceil_divide, hint, maximum, product, round_up, same

_KEY_TILES = 32  # Tiles of keys in one block, whose scores stay in the level-1 cache.
_FEW_QUERIES = 3
_MANY_QUERIES = 512  # These read a head's keys so often that gathering them in one stream pays.


def attend(schedule: Schedule, layer: Attention, inputs: Sequence[View], dtype: DType) -> View:
    q, keys, values = (contiguous(schedule, view) for view in inputs[:3])
    if hint(q.shape[2]) >= _MANY_QUERIES:
        keys, values = (
            x if x.is_dense((2, 3)) else arranged(schedule, x, range(4)) for x in (keys, values)
        )
    mask = inputs[3].broadcast((*q.shape[:3], keys.shape[2])) if len(inputs) > 3 else None
    # Heads lie side by side in each token, as the product that follows wants them.
    output = View.dense((*q.shape[:3], values.shape[3]), dtype, (0, 2, 1, 3))
    with schedule.kernel("attention") as k:
        tile = choose_tile(k.target, keys.shape[2], q.shape[2], FLOATS)
        block = tile.vectors * k.target.lanes
        counts = [*q.shape[:2], ceil_divide(q.shape[2], block)]
        cycles = keys.shape[2] * (q.shape[3] + values.shape[3])
        for unit in k.range(*k.share(product(counts), cycles)):
            sample, head, number = unravel(unit, k.sizes(counts))
            kernel = _Head(k, layer, (q, keys, values, output), mask, sample, head)
            for few in k.branches(kernel.queries <= _FEW_QUERIES):
                if few:
                    for query in k.range(kernel.queries):
                        kernel.attend_one(query)
                else:
                    kernel.attend_block(number * block, tile)
    return output


class _Head:
    """One head of one sample."""

    def __init__(
        self,
        k: Kernel,
        layer: Attention,
        views: Sequence[View],
        mask: View | None,
        sample: Int,
        head: Int,
    ) -> None:
        self.k, self.layer, self.mask_view = k, layer, mask
        q, keys, values, _ = views
        shared = head // k.size(q.shape[1] // maximum(keys.shape[1], 1))

        def start(view: View, head: Int) -> Pointer:
            return k.pointer(view) + dot([sample, head], k.sizes(view.strides[:2]))

        self.q, self.keys, self.values, self.output = map(
            start, views, (head, shared, shared, head)
        )
        self.q_step, self.key_step, self.value_step, self.output_step = (
            k.size(view.strides[2]) for view in views
        )
        self.mask = None if mask is None else start(mask, head)
        self.sizes = (keys.shape[2], q.shape[3], values.shape[3])
        self.queries, self.count, self.depth, self.width = k.sizes((q.shape[2], *self.sizes))
        self.lanes = Lanes(k.target.lanes, k.target.lanes)
        if layer.scale is None:
            self.scale = 1 / k.integer(larger(self.depth, 1)).cast(F32).intrinsic("sqrt")
        else:
            self.scale = k.constant(layer.scale, F32)

    def attend_block(self, first: Int, tile: Tile) -> None:
        k, lanes = self.k, self.lanes
        block, key_block = tile.vectors * lanes.width, _KEY_TILES * tile.rows
        columns = range(0, block, lanes.width)
        spare = max(lanes.width, tile.rows)
        q, output = (k.scratch((size + spare) * block) for size in self.sizes[1:])
        scores = k.scratch(key_block * block)

        self._transpose(self.q, self.q_step, first, self.depth, q, block)
        for start in k.range(0, self.width * block, lanes.width):
            (output + start).store(self._splat(0))

        tops = [Variable(self._splat(-math.inf)) for _ in columns]
        totals = [Variable(self._splat(0)) for _ in columns]
        visible = self._visible_keys(smaller(first + block, self.queries) - 1)
        for start in k.range(0, visible, key_block):
            count = smaller(visible - start, key_block)
            for key in k.range(0, count, tile.rows):
                numbers = [smaller(start + key + row, visible - 1) for row in range(tile.rows)]
                sums = Sums(k, *tile)
                sums.multiply([self.keys + n * self.key_step for n in numbers], q, self.depth)
                sums.store(scores + key * block, block)
            masks = self._masks(first, start, count, block, key_block)
            fades = self._soften(scores, masks, first, start, count, tops, totals)
            for top, height, real in row_tiles(k, self.width, self.width % tile.rows, tile):
                sums = Sums(k, height, tile.vectors)
                for row, column, cell in sums:
                    old = (output + (top + row) * block + column).load(lanes)
                    cell.value = old * fades[column // lanes.width]
                rows = row_starts(self.values + start * self.value_step + top, 1, height, real)
                sums.multiply(rows, scores, count, step=self.value_step)
                sums.store(output + top * block, block)

        for column, total in zip(columns, totals, strict=True):
            (scores + column).store(self._normaliser(total.value))
        for left in k.range(0, smaller(self.queries - first, block), lanes.width):
            factor, queries = (scores + left).load(lanes), self._queries(first + left)
            for d, part in k.vectors(self.width):
                rows = [output + (d + row) * block + left for row in range(lanes.width)]
                vectors = _transposed([row.load(lanes) * factor for row in rows])
                for query, value in zip(queries, vectors, strict=True):
                    (self.output + query * self.output_step + d).store(value, part)

    def _queries(self, first: Int) -> list[Int]:
        """One for each lane. Lanes past the last query repeat it, and its result."""
        return [smaller(first + lane, self.queries - 1) for lane in range(self.lanes.width)]

    def _transpose(
        self, rows: Pointer, step: Int, first: Int, length: Int, into: Pointer, block: int
    ) -> None:
        """Copy the rows of a block of queries, so that each query has a lane."""
        for column in self.k.range(0, block, self.lanes.width):
            starts = [rows + query * step for query in self._queries(first + column)]
            for d, part in self.k.vectors(length):
                for row, value in enumerate(_transposed([(x + d).load(part) for x in starts])):
                    (into + (d + row) * block + column).store(value)

    def _masks(self, first: Int, start: Int, count: Int, block: int, most: int) -> Pointer | None:
        """The mask of a block of scores, laid out like them, if each query has a row of its own."""
        if self.mask is None or self.mask_view is None:
            return None
        down, across = self.mask_view.strides[2:]
        if same(down, 0) or not same(across, 1):
            return None
        masks = self.k.scratch((most + self.lanes.width) * block)
        self._transpose(self.mask + start, self.k.size(down), first, count, masks, block)
        return masks

    def _soften(
        self,
        scores: Pointer,
        masks: Pointer | None,
        first: Int,
        start: Int,
        count: Int,
        tops: Sequence[Variable],
        totals: Sequence[Variable],
    ) -> list[Value]:
        """Turn a block of scores into weights. Return by how much the earlier weights fade."""
        k, lanes = self.k, self.lanes
        block, before = len(tops) * lanes.width, [top.value for top in tops]
        columns = range(0, block, lanes.width)
        queries = [
            smaller(k.lane_numbers(lanes.width) + (first + c), self.queries - 1) for c in columns
        ]
        for key in k.range(count):
            for column, top, query in zip(columns, tops, queries, strict=True):
                place = scores + key * block + column
                mask = (
                    (masks + key * block + column).load(lanes)
                    if masks
                    else self._mask(query, start + key, lanes)
                )
                score = self._score(place.load(lanes), mask, query, start + key)
                place.store(score)
                top.value = (score > top.value).select(score, top.value)
        shifts = [_finite(top.value) for top in tops]
        fades = [maths.exp(old - shift) for old, shift in zip(before, shifts, strict=True)]
        for total, fade in zip(totals, fades, strict=True):
            total.value *= fade
        for key in k.range(count):
            for column, total, shift in zip(columns, totals, shifts, strict=True):
                place = scores + key * block + column
                weight = maths.exp(place.load(lanes) - shift)
                place.store(weight)
                total.value += weight
        return fades

    def attend_one(self, query: Int) -> None:
        k, whole = self.k, self.lanes
        scores, q = k.scratch(self.sizes[0]), self.q + query * self.q_step
        visible = self._visible_keys(query)
        top = Variable(k.constant(-math.inf, F32))
        for key in k.range(visible):
            total = Variable(self._splat(0))
            for d, lanes in k.vectors(self.depth):
                row = self.keys + key * self.key_step
                total.value = (q + d).load(lanes).fma((row + d).load(lanes), total.value)
            score = self._score(
                total.value.fold(Value.__add__), self._mask(query, key, SCALAR), query, key
            )
            (scores + key).store(score)
            top.value = (score > top.value).select(score, top.value)
        total = Variable(self._splat(0))
        for key, lanes in k.vectors(visible):
            weight = maths.exp((scores + key).load(lanes) - _finite(top.value))
            (scores + key).store(weight, lanes)
            total.value += weight if lanes.full else k.mask(lanes).select(weight, 0)
        factor = self._normaliser(total.value.fold(Value.__add__))

        output = k.scratch(round_up(self.sizes[2], whole.width))
        for d, _ in k.vectors(self.width):
            (output + d).store(self._splat(0))
        for key in k.range(visible):
            weight, row = (scores + key).load(), self.values + key * self.value_step
            for d, lanes in k.vectors(self.width):
                (output + d).store((row + d).load(lanes).fma(weight, (output + d).load(whole)))
        for d, lanes in k.vectors(self.width):
            result = (output + d).load(whole) * factor
            (self.output + query * self.output_step + d).store(result, lanes)

    def _mask(self, query: Int, key: Int, lanes: Lanes) -> Value | None:
        if self.mask is None or self.mask_view is None:
            return None
        k, (down, across) = self.k, self.mask_view.strides[2:]
        column = self.mask + key * k.size(across)
        return (
            column.load()
            if same(down, 0)
            else column.gather(k.integer(query * k.size(down)), lanes)
        )

    def _score(self, product: Value, mask: Value | None, query: Int, key: Int) -> Value:
        k, layer = self.k, self.layer
        score = product * self.scale
        if layer.softcap:
            score = maths.tanh(score / layer.softcap) * layer.softcap
        if mask is not None:
            score += mask
        if layer.causal != Causality.NONE:
            score = (k.integer(key) > query + self._ahead).select(-math.inf, score)
        return score

    @property
    def _ahead(self) -> Int:
        return self.count - self.queries if self.layer.causal == Causality.LOWER_RIGHT else 0

    def _visible_keys(self, query: Int) -> Int:
        if self.layer.causal == Causality.NONE:
            return self.count
        return larger(smaller(query + self._ahead + 1, self.count), 0)

    def _normaliser(self, total: Value) -> Value:
        """One over the weights' sum. With no weight at all, the result is NaN or zero."""
        excused = self.k.integer(self.count).equals(0) | self.layer.zero_masked_rows
        return (total.equals(0) & excused).select(0, 1 / total)

    def _splat(self, number: float) -> Value:
        return self.k.constant(number, F32, self.lanes.width)


def _finite(top: Value) -> Value:
    """What to subtract from scores. While all are -inf, subtracting that would give NaN."""
    return top.equals(-math.inf).select(0, top)


def _transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors transposed, by interleaving its halves once for each halving."""
    size, half = len(rows), len(rows) // 2
    zips = [[start + n // 2 + n % 2 * size for n in range(size)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [rows[n].shuffle(order, rows[n + half]) for n in range(half) for order in zips]
    return rows
