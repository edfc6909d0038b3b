"""Attention for many queries, a block of them at a time.

Both products are computed transposed, with queries along the vector lanes. Keys and values are then
the operands that a tile broadcasts, and can be read where they lie. The softmax needs no sum across
lanes either.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lamella.backends.cpu.codegen import maths
from lamella.backends.cpu.codegen.function import Variable
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.shuffles import concatenated
from lamella.backends.cpu.codegen.values import F32, I32, Int, Lanes, Value, larger, smaller
from lamella.backends.cpu.kernels.attention.packing import as_panel, transposed
from lamella.backends.cpu.kernels.attention.scoring import Scoring, at, finite, higher
from lamella.backends.cpu.kernels.gemm.tiles import row_starts, row_tiles
from lamella.backends.cpu.microkernels.contract import KLoop, Microkernel
from lamella.backends.cpu.target import Tile
from lamella.layers.attention import Causality
from lamella.sizes import Size, round_up, same

_KEY_BLOCK = 192  # Their scores stay in the level-1 cache. Every tile and K step divides it.
_KEY_STEP = 32  # A mask's reach is a multiple of this, which every vector and K step divides.
# A mask of `_HIDDEN` or less leaves a weight of exactly zero beside a score over `-_LARGE ** 2`, if
# the magnitudes of the query and the key sum to less than `_LARGE`, and the scale is less too.
_HIDDEN, _LARGE = -1e30, 1e9


class Rows(NamedTuple):
    """One head of keys or values."""

    start: Pointer
    stride: Int


class _Mask(NamedTuple):
    start: Pointer
    query_stride: Size
    key_stride: Size


class Head:
    """One head of one sample. `packed` has its keys and values if a microkernel needs them so."""

    def __init__(
        self, scoring: Scoring, sample: Int, head: Int, rows: Sequence[Rows], packed: Sequence[Rows]
    ) -> None:
        code, x = scoring.code, scoring.operands
        self.code, self.scoring, self.sample, self.packed = code, scoring, sample, packed
        self.number = head
        (self.keys, self.key_stride), (self.values, self.value_stride) = rows
        self.q, self.output = (at(code, view, sample, head) for view in (x.q, x.output))
        self.q_stride, self.output_stride = (code.size(y.strides[2]) for y in (x.q, x.output))
        self.masks = [_Mask(at(code, mask, sample, head), *mask.strides[2:]) for mask in x.masks]
        self.sizes = (x.keys.shape[2], x.q.shape[3], x.values.shape[3])
        self.queries, self.qk_size, self.v_size = scoring.queries, scoring.qk_size, scoring.v_size
        self.lanes = scoring.lanes

    def attend_block(self, first: Int, microkernel: Microkernel, tile: Tile) -> None:
        code, lanes = self.code, self.lanes
        block, key_block = tile.vectors * lanes.width, _KEY_BLOCK
        columns = range(0, block, lanes.width)
        spare = max(lanes.width, tile.rows, microkernel.k_step)
        q, output = (code.scratch((size + spare) * block) for size in self.sizes[1:])
        scores = code.scratch(key_block * block)

        self._transpose(self.q, self.q_stride, first, self.qk_size, q, block)
        q, depth = as_panel(code, microkernel, q, self.qk_size, self.sizes[1], block)
        keys, key_stride = self.packed[0] if self.packed else (self.keys, self.key_stride)
        lowest, visible, spans = self._spans(first, block)
        skipped = self._skipped_values(first + block)
        reach = self._reach(first, block, lowest, visible)
        for d in code.range(self.v_size):
            for column in columns:
                (output + d * block + column).store((skipped + d).load().splat(lanes.width))

        sink = self.scoring.first_score(self.number)
        weight = self.scoring.first_weight(self.number, sink)
        maxima, totals = ([Variable(x.splat(lanes.width)) for _ in columns] for x in (sink, weight))
        position, stop = code.variable(lowest), code.variable(reach)
        for leave in code.forever():
            start = position.value
            leave.unless(start < stop.value)
            count = smaller(stop.value - start, key_block)
            for key in code.range(0, count, tile.rows):
                numbers: list[Int] = [start + key + row for row in range(tile.rows)]
                if microkernel.row_step == 1:
                    numbers = [smaller(number, visible - 1) for number in numbers]
                accumulators = microkernel.accumulators(code, tile)
                rows = [keys + number * key_stride for number in numbers]
                microkernel.emit(accumulators, KLoop(rows, q, depth))
                accumulators.store(scores + key * block, block)
            masks = [self._packed(x, first, start, count, block, key_block) for x in self.masks]
            rescales = self._online_softmax(
                scores, masks, spans, first, start, count, maxima, totals
            )
            for d in code.range(self.v_size):
                for column, rescale in zip(columns, rescales, strict=True):
                    place = output + d * block + column
                    place.store(place.load(lanes) * rescale)
            weights, iterations = as_panel(code, microkernel, scores, count, key_block, block)
            self._add_values(microkernel, tile, output, start, weights, iterations)
            position.value = start + count
            for _ in code.when(reach is not visible and position.value.equals(reach)):
                is_negligible = self._is_negligible(first, block, reach, visible, maxima)
                stop.value = is_negligible.select(reach, code.integer(visible))

        for column, total in zip(columns, totals, strict=True):
            (scores + column).store(self.scoring.normaliser(total.value))
        for left in code.range(0, smaller(self.queries - first, block), lanes.width):
            factor, queries = (scores + left).load(lanes), self._queries(first + left)
            for d, part in code.vectors(self.v_size):
                rows = [output + (d + row) * block + left for row in range(lanes.width)]
                vectors = transposed([row.load(lanes) * factor for row in rows])
                for query, value in zip(queries, vectors, strict=True):
                    (self.output + query * self.output_stride + d).store(value, part)

    def _spans(self, first: Int, block: int) -> tuple[Int, Int, list[Pointer]]:
        """Where the keys of a block of queries start and end; then each query's end and start."""
        code, scoring = self.code, self.scoring
        count = max(len(scoring.operands.bounds), scoring.layer.causal != Causality.NONE)
        if not count:
            return 0, scoring.key_count, []
        spans = [code.scratch(block, I32) for _ in range(count)]
        lowest, highest = code.variable(scoring.key_count), code.variable(0)
        for lane in code.range(block):
            start, end = scoring.span(self.sample, smaller(first + lane, self.queries - 1))
            lowest.value = code.integer(smaller(lowest.value, start))
            highest.value = code.integer(larger(highest.value, end))
            for span, bound in zip(spans, (end, start), strict=False):
                (span + lane).store(code.integer(bound))
        return lowest.value - lowest.value % _KEY_STEP, highest.value, spans

    def _reach(self, first: Int, block: int, lowest: Int, visible: Int) -> Int:
        """The key from which the last mask hides all from a block of queries, as a causal one does.

        Each row is searched from its end, so a mask that hides nothing costs one load.
        """
        code, scoring, lanes = self.code, self.scoring, self.lanes
        if not self.masks or not same(self.masks[-1].key_stride, 1):
            return visible
        mask, (*earlier, fill) = self.masks[-1], scoring.fills
        is_bounded = all(x is not None and x < _LARGE for x in earlier)
        is_bounded &= abs(scoring.layer.scale or 1) < _LARGE
        if not (is_bounded if fill is None else fill <= _HIDDEN):
            return visible
        reach = code.variable(lowest + _KEY_STEP)
        count = 1 if same(mask.query_stride, 0) else smaller(self.queries - first, block)
        for back in code.range(count):
            row = mask.start + (first + count - 1 - back) * code.size(mask.query_stride)
            end = code.variable(visible)
            for leave in code.forever():
                leave.unless(end.value > reach.value)
                elements = (row + (end.value - lanes.width)).load(lanes)
                leave.unless(~(~(elements <= _HIDDEN) if fill is None else elements).any())
                end.value -= lanes.width
            reach.value = code.integer(larger(reach.value, end.value))
        return smaller((reach.value + (_KEY_STEP - 1)) // _KEY_STEP * _KEY_STEP, visible)

    def _is_negligible(
        self, first: Int, block: int, reach: Int, visible: Int, maxima: Sequence[Variable]
    ) -> Value:
        """Whether the keys past a mask's reach would change nothing, not even by making a NaN."""
        code, total = self.code, Variable(self.scoring.splat(0))
        last = code.integer(reach < visible).select(smaller(first + block, self.queries), 0)
        for rows, stride, size, span in (
            (self.q, self.q_stride, self.qk_size, (first, last)),
            (self.keys, self.key_stride, self.qk_size, (reach, visible)),
            (self.values, self.value_stride, self.v_size, (reach, visible)),
        ):
            for n in code.range(*span):
                for d, lanes in code.vectors(size):
                    total.value += abs((rows + (n * stride + d)).load(lanes).cast(F32))
        is_blind = concatenated([largest.value <= -(_LARGE**2) for largest in maxima])
        is_tame = total.value.reduce_lanes(Value.__add__) < _LARGE
        return is_tame & ~is_blind.any()

    def _add_values(
        self,
        microkernel: Microkernel,
        tile: Tile,
        output: Pointer,
        start: Int,
        weights: Pointer,
        iterations: Int,
    ) -> None:
        """Add the weighted values of the block of keys at `start` to the transposed output."""
        values, row_stride = self.packed[1] if self.packed else (self.values, 1)
        key_stride = 1 if self.packed else self.value_stride
        for top, shape, real in row_tiles(self.code, self.v_size, self.v_size % tile.rows, tile):
            c = microkernel.accumulators(self.code, shape)
            c.load(output + top * c.nr, c.nr)
            first = values + start * key_stride + top * row_stride
            rows = row_starts(first, row_stride, shape, real)
            microkernel.emit(c, KLoop(rows, weights, iterations, a_stride=key_stride))
            c.store(output + top * c.nr, c.nr)

    def _queries(self, first: Int) -> list[Int]:
        """One for each lane. Lanes past the last query repeat it, and its result."""
        return [smaller(first + lane, self.queries - 1) for lane in range(self.lanes.width)]

    def _transpose(
        self, rows: Pointer, stride: Int, first: Int, length: Int, into: Pointer, block: int
    ) -> None:
        """Copy the rows of a block of queries, so that each query has a lane."""
        for column in self.code.range(0, block, self.lanes.width):
            starts = [rows + query * stride for query in self._queries(first + column)]
            for d, part in self.code.vectors(length):
                square = [(x + d).load(part).cast(F32) for x in starts]
                for row, value in enumerate(transposed(square)):
                    (into + (d + row) * block + column).store(value)

    def _packed(
        self, mask: _Mask, first: Int, start: Int, count: Int, block: int, most: int
    ) -> Pointer | None:
        """The mask of a block of scores, laid out like them, if each query has a row of its own."""
        if same(mask.query_stride, 0) or not same(mask.key_stride, 1):
            return None
        packed = self.code.scratch((most + self.lanes.width) * block)
        stride = self.code.size(mask.query_stride)
        self._transpose(mask.start + start, stride, first, count, packed, block)
        return packed

    def _skipped_values(self, next_query: Int) -> Pointer:
        """The sum of `0 * value` over the keys that causality skips: NaN if one is not finite."""
        code, scoring = self.code, self.scoring
        sums = code.scratch(round_up(self.sizes[2], self.lanes.width))
        for d, lanes in code.vectors(self.v_size):
            total = Variable(self.scoring.splat(0))
            if scoring.layer.causal != Causality.NONE:
                visible = scoring.causal_end(smaller(next_query, self.queries) - 1)
                for key in code.range(visible, scoring.key_count):
                    value = (self.values + key * self.value_stride + d).load(lanes).cast(F32)
                    total.value = value.fma(0, total.value)
            (sums + d).store(total.value)
        return sums

    def _online_softmax(
        self,
        scores: Pointer,
        packed_masks: Sequence[Pointer | None],
        spans: Sequence[Pointer],
        first: Int,
        start: Int,
        count: Int,
        maxima: Sequence[Variable],
        totals: Sequence[Variable],
    ) -> list[Value]:
        """Turn a block of scores into weights that are not yet normalised.

        Return exp(old maximum - new maximum), which rescales the earlier blocks' sums.
        """
        code, lanes = self.code, self.lanes
        block, before = len(maxima) * lanes.width, [largest.value for largest in maxima]
        columns = range(0, block, lanes.width)
        queries = [
            smaller(code.lane_numbers(lanes.width) + (first + c), self.queries - 1) for c in columns
        ]
        for key in code.range(count):
            for column, largest, query in zip(columns, maxima, queries, strict=True):
                place = scores + key * block + column
                masks = [
                    (packed + key * block + column).load(lanes)
                    if packed
                    else self._element(mask, query, start + key, lanes)
                    for mask, packed in zip(self.masks, packed_masks, strict=True)
                ]
                score = self.scoring.score(place.load(lanes), masks)
                for span, outside in zip(spans, ("ge", "lt"), strict=False):
                    number, bound = code.integer(start + key).cast(I32), (span + column).load(lanes)
                    score = number.compare(outside, bound).select(-math.inf, score)
                place.store(score)
                largest.value = higher(largest.value, score)
        shifts = [finite(largest.value) for largest in maxima]
        rescales = [maths.exp(old - shift) for old, shift in zip(before, shifts, strict=True)]
        for total, rescale in zip(totals, rescales, strict=True):
            total.value *= rescale
        for key in code.range(count):
            for column, total, shift in zip(columns, totals, shifts, strict=True):
                place = scores + key * block + column
                weight = maths.exp(place.load(lanes) - shift) * self.scoring.weight_scale
                place.store(self.scoring.without_nan(weight))
                total.value += weight
        return [self.scoring.without_nan(rescale) for rescale in rescales]

    def _element(self, mask: _Mask, query: Int, key: Int, lanes: Lanes) -> Value:
        code = self.code
        column = mask.start + key * code.size(mask.key_stride)
        if same(mask.query_stride, 0):
            return column.load()
        return column.gather(code.integer(query * code.size(mask.query_stride)), lanes)
