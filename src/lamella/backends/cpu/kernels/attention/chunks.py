"""Attention for a few queries, which is bound by reading the keys and values once.

The keys are cut into chunks that threads take independently, and a second step merges their partial
results (flash decoding; Dao et al., 2023). A chunk serves every query head that shares its keys.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lamella.backends.cpu.codegen import maths
from lamella.backends.cpu.codegen.function import Variable, unravel
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import F32, I32, Int, Lanes, Value, larger, smaller
from lamella.backends.cpu.kernels.attention.scoring import Operands, Scoring, at, finite, higher
from lamella.backends.cpu.target import CACHE_LINE
from lamella.backends.generating.views import View
from lamella.sizes import (
    Size,
    ceil_divide,
    hint,
    magnitude,
    maximum,
    minimum,
    product,
    round_up,
    same,
)

_LINE = CACHE_LINE // F32.itemsize
_SHORTEST, _LONGEST = 32, 256  # Keys in a chunk. Short ones spread wider, but leave more to merge.
_CHUNKS = 16  # Of one sample, where those lengths allow.
_BYTES_PER_CYCLE = 8  # What a core streams from beyond its own caches.
_AHEAD = 32  # Keys between a prefetch and its load.
_BLOCK = 4  # The most query heads, keys or vectors of values along a side of the accumulators.
_MOST_UNROLLED = 8  # Vectors of a head.


class Chunks(NamedTuple):
    """How the keys are cut. It depends on sizes alone, so no result depends on the threads."""

    length: Size
    together: Size  # Heads of keys in one unit of work.
    # [batch, heads, queries, chunks, ...]: the weighted values, and in the last cache line the
    # largest score and the weights' total.
    partials: View

    @staticmethod
    def of(x: Operands, queries: Size) -> "Chunks":
        _, heads, keys, size = x.values.shape
        # Where heads lie side by side in each token, taking them all reads memory in order.
        is_interleaved = magnitude(x.keys.strides[1]) < magnitude(x.keys.strides[2])
        even = round_up((keys if is_interleaved else keys * heads) // _CHUNKS, _LINE)
        length = minimum(maximum(even, _SHORTEST), _LONGEST)
        shape = (*x.q.shape[:2], queries, ceil_divide(keys, length), round_up(size, _LINE) + _LINE)
        return Chunks(length, maximum(heads, 1) if is_interleaved else 1, View.dense(shape, F32))

    def counts(self, x: Operands) -> list[Size]:
        """Of samples, of sets of heads, and of chunks."""
        batch, _, queries, count, _ = self.partials.shape
        return [batch * minimum(queries, 1), x.keys.shape[1] // self.together, count]

    def cycles(self, x: Operands, lanes: int) -> Size:
        size = x.q.shape[3] + x.values.shape[3]
        arithmetic = x.group * self.partials.shape[2] * (size // lanes + 4)
        reading = size * F32.itemsize // _BYTES_PER_CYCLE
        return minimum(self.length, x.keys.shape[2]) * self.together * maximum(arithmetic, reading)

    def merging_cycles(self) -> Size:
        return 100 + product(self.partials.shape[3:]) // 2


class Chunk:
    """One unit of work."""

    def __init__(self, scoring: Scoring, chunks: Chunks, unit: Int) -> None:
        code, x = scoring.code, scoring.operands
        self.code, self.scoring, self.x, self.chunks = code, scoring, x, chunks
        self.sample, heads, self.number = unravel(unit, code.sizes(chunks.counts(x)))
        self.together, length = code.sizes([chunks.together, chunks.length])
        self.first_head, self.start = heads * self.together, self.number * length
        self.stop = smaller(self.start + length, scoring.key_count)
        if x.bounds:
            first, last = code.variable(self.stop), code.variable(self.start)
            for query in code.range(scoring.queries):
                start, end = scoring.span(self.sample, query)
                first.value = code.integer(smaller(first.value, start))
                last.value = code.integer(larger(last.value, end))
            self.start, self.stop = larger(self.start, first.value), smaller(self.stop, last.value)
        rows = chunks.together * x.group * chunks.partials.shape[2]
        self.scores = code.scratch(rows * _LONGEST)

    def attend(self) -> None:
        code, scoring, x = self.code, self.scoring, self.x
        for key, head, query, heads in self._tiles():
            ahead = self._ahead(
                x.keys, head, key, at(code, x.values, self.sample, head, self.start)
            )
            self._multiply(key, head, query, heads, ahead)
        first = self.first_head * scoring.group
        for head in code.range(first, first + self.together * scoring.group):
            for query in code.range(scoring.queries):
                self._softmax(head, query)
        for key, head, query, heads in self._tiles():
            ahead = self._ahead(x.values, head, key, at(code, x.keys, self.sample, head, self.stop))
            self._add_values(key, head, query, heads, ahead)

    def _tiles(self) -> Iterator[tuple[Int, Int, Int, list[Int]]]:
        """Yield the first of a vector of keys, their head, a query, and some heads of that query.

        Heads past a group's end repeat its last one.
        """
        code, scoring, usual = self.code, self.scoring, max(hint(self.x.group), 1)
        tile = code.target.tiles[0]
        most = min(max(tile.rows * tile.vectors // _BLOCK, 1), _BLOCK)
        step = math.ceil(usual / math.ceil(usual / most))
        for key in code.range(self.start, self.stop, scoring.lanes.width):
            for offset in code.range(self.together):
                head = self.first_head + offset
                for query in code.range(scoring.queries):
                    for first in code.range(0, scoring.group, step):
                        members = (smaller(first + n, scoring.group - 1) for n in range(step))
                        yield key, head, query, [head * scoring.group + n for n in members]

    def _ahead(self, view: View, head: Int, key: Int, following: Pointer) -> Pointer:
        """The row to prefetch. Past the chunk's end it is among those that are read next."""
        beyond = self.code.integer(key + _AHEAD - self.stop)
        near = at(self.code, view, self.sample, head, key + _AHEAD)
        far = following + beyond * self.code.size(view.strides[2])
        return Pointer((beyond < 0).select(near.address, far.address), view.dtype)

    def _multiply(self, key: Int, head: Int, query: Int, heads: list[Int], ahead: Pointer) -> None:
        """Store the products of a vector of keys with each of these heads of a query."""
        code, scoring, width = self.code, self.scoring, self.scoring.lanes.width
        qs = [at(code, self.x.q, self.sample, n, query) for n in heads]
        first = at(code, self.x.keys, self.sample, head, key)
        stride, last = code.size(self.x.keys.strides[2]), self.stop - 1 - key
        sums: list[list[Value]] = [[] for _ in heads]
        for top in range(0, width, _BLOCK):
            numbers = range(top, min(top + _BLOCK, width))
            rows = [first + smaller(n, last) * stride for n in numbers]
            totals = [[Variable(scoring.splat(0)) for _ in rows] for _ in heads]
            for d, lanes in self._vectors(scoring.qk_size):
                factors = [(q + d).load(lanes) for q in qs]
                for n, row, column in zip(numbers, rows, zip(*totals, strict=True), strict=True):
                    if not isinstance(d, int) or d % _LINE == 0:
                        (ahead + (n * stride + d)).prefetch()
                    vector = (row + d).load(lanes).cast(F32)
                    for factor, total in zip(factors, column, strict=True):
                        total.value = factor.fma(vector, total.value)
            for own, line in zip(sums, totals, strict=True):
                own.append(_folded([total.value for total in line], 1))
        for member, own in zip(heads, sums, strict=True):
            (self._scores(member, query) + (key - self.start)).store(_folded(own, _BLOCK))

    def _softmax(self, head: Int, query: Int) -> None:
        """Turn a row of products into weights, and start its partial result."""
        code, scoring, whole = self.code, self.scoring, self.scoring.lanes
        scores, count = self._scores(head, query), self.stop - self.start
        start, end = (
            code.integer(larger(smaller(x, self.stop) - self.start, 0)).cast(I32)
            for x in scoring.span(self.sample, query)
        )
        largest = Variable(scoring.splat(-math.inf))
        for key in code.range(0, count, whole.width):
            lanes = Lanes(whole.width, smaller(count - key, whole.width))
            masks = [self._mask(x, head, query, self.start + key, lanes) for x in self.x.masks]
            places = code.lane_numbers(whole.width, I32) + code.integer(key).cast(I32)
            score = scoring.score((scores + key).load(whole), masks)
            score = ((places >= start) & (places < end)).select(score, -math.inf)
            (scores + key).store(score)
            largest.value = higher(largest.value, score)
        top, total = largest.value.reduce_lanes(higher), Variable(scoring.splat(0))
        for key in code.range(0, count, whole.width):
            weight = maths.exp((scores + key).load(whole) - finite(top)) * scoring.weight_scale
            (scores + key).store(scoring.without_nan(weight))
            total.value += weight
        partial, size = self._partial(head, query), code.size(self.chunks.partials.shape[4] - _LINE)
        for d in code.range(0, size, whole.width):
            (partial + d).store(scoring.splat(0))
        (partial + size).store(top)
        (partial + (size + 1)).store(total.value.reduce_lanes(Value.__add__))

    def _add_values(
        self, key: Int, head: Int, query: Int, heads: list[Int], ahead: Pointer
    ) -> None:
        code, whole = self.code, self.scoring.lanes
        first = at(code, self.x.values, self.sample, head, key)
        stride = code.size(self.x.values.strides[2])
        weights = [self._scores(n, query) + (key - self.start) for n in heads]
        partials = [self._partial(n, query) for n in heads]
        for columns in self._columns():
            totals = [[Variable((x + d).load(whole)) for d, _ in columns] for x in partials]
            for n in code.range(smaller(self.stop - key, whole.width)):
                for d, _ in columns[:: max(_LINE // whole.width, 1)]:
                    (ahead + (n * stride + d)).prefetch()
                vectors = [(first + (n * stride + d)).load(lanes).cast(F32) for d, lanes in columns]
                for row, line in zip(weights, totals, strict=True):
                    weight = (row + n).load().splat(whole.width)
                    for vector, total in zip(vectors, line, strict=True):
                        total.value = vector.fma(weight, total.value)
            for partial, line in zip(partials, totals, strict=True):
                for (d, _), total in zip(columns, line, strict=True):
                    (partial + d).store(total.value)

    def _columns(self) -> Iterator[list[tuple[Int, Lanes]]]:
        """A head of values, in as many vectors at a time as there are accumulators for."""
        size, whole = self.scoring.v_size, self.scoring.lanes
        for start, count in self.code.blocks(size, _BLOCK * whole.width):
            if isinstance(count, int):
                yield [(start + d, lanes) for d, lanes in self._vectors(count)]
            else:
                yield from ([(start + d, lanes)] for d, lanes in self.code.vectors(count))

    def _vectors(self, size: Int) -> Iterator[tuple[Int, Lanes]]:
        width = self.scoring.lanes.width
        if isinstance(size, int) and size <= _MOST_UNROLLED * width:
            return ((d, Lanes(width, min(size - d, width))) for d in range(0, size, width))
        return self.code.vectors(size)

    def _mask(self, mask: View, head: Int, query: Int, key: Int, lanes: Lanes) -> Value:
        code, first = self.code, at(self.code, mask, self.sample, head, query, key)
        if same(mask.strides[3], 0):
            return first.load()
        if same(mask.strides[3], 1):
            return first.load(lanes)
        return first.gather(code.lane_numbers(lanes.width) * code.size(mask.strides[3]), lanes)

    def _scores(self, head: Int, query: Int) -> Pointer:
        own = head - self.first_head * self.scoring.group
        return self.scores + (own * self.scoring.queries + query) * _LONGEST

    def _partial(self, head: Int, query: Int) -> Pointer:
        return at(self.code, self.chunks.partials, self.sample, head, query, self.number)


def merge(scoring: Scoring, chunks: Chunks, unit: Int) -> None:
    """Give one head of one query its output."""
    code, partials = scoring.code, chunks.partials
    place = unravel(unit, code.sizes(partials.shape[:3]))
    first, output = at(code, partials, *place), at(code, scoring.operands.output, *place)
    count, stride, size = code.sizes([*partials.shape[3:], partials.shape[4] - _LINE])
    largest = Variable(scoring.first_score(place[1]))
    for n in code.range(count):
        largest.value = higher(largest.value, (first + (n * stride + size)).load())
    total = Variable(scoring.first_weight(place[1], largest.value))
    rescales = code.scratch(partials.shape[3] * minimum(partials.shape[2], 1))
    for n in code.range(count):
        statistics = first + (n * stride + size)
        rescale = maths.exp(statistics.load() - finite(largest.value))
        total.value = (statistics + 1).load().fma(rescale, total.value)
        (rescales + n).store(scoring.without_nan(rescale))
    factor = scoring.normaliser(total.value)
    for d, lanes in code.vectors(scoring.v_size):
        result = Variable(scoring.splat(0))
        for n in code.range(count):
            partial = (first + (n * stride + d)).load(scoring.lanes)
            result.value = partial.fma((rescales + n).load(), result.value)
        (output + d).store(result.value * factor, lanes)


def _folded(vectors: Sequence[Value], keys: int) -> Value:
    """Sum across lanes, many vectors at a time, by adding the halves of two shuffles of each pair.

    Lane `n` of a vector holds a part of the sum for its key `n % keys`, and likewise the result's.
    """
    while len(vectors) > 1:
        width = vectors[0].width
        low = [n - n % (2 * keys) + n % keys + n // keys % 2 * width for n in range(width)]
        high = [n + keys for n in low]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, keys = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs], 2 * keys
    return vectors[0]
