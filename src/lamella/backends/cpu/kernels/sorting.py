"""Sorting and selection within a kernel.

Elements of any type are compared as *keys*: signed integers in the wanted order. Each key carries
a *place*, which is usually where its element came from. Equal keys keep their order.
"""

import operator
from typing import NamedTuple

import numpy as np

from lamella.backends.cpu.codegen.bitmasks import bitmask, set_bits, trailing_zeros
from lamella.backends.cpu.codegen.function import Variable
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import I32, I64, U8, Int, Lanes, Value, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.graph import DType
from lamella.sizes import Size, round_up

MOST_ITEMS = 2**31 - 64  # Places are int32.
_PADDING = 32  # Loops take whole vectors, and so touch up to this many items past the last.
_DIGIT_BITS = 8
_BUCKETS = 1 << _DIGIT_BITS


def key_type(dtype: DType) -> DType:
    return I64 if dtype.itemsize == 8 else I32


def key_of(x: Value, *, descending: bool = False, nan_first: bool = False) -> Value:
    """Both zeros have one key, and so have all NaNs."""
    dtype = key_type(x.dtype)
    limits = np.iinfo(dtype)
    if x.dtype.kind != "f":
        fills_key = x.dtype.kind == "u" and x.dtype.itemsize == dtype.itemsize
        key = x.cast(dtype) ^ limits.min if fills_key else x.cast(dtype)
        return ~key if descending else key
    sign = x.bits(dtype) >> limits.bits - 1
    flipped = (x.bits(dtype) & limits.max) ^ sign
    key = sign - flipped if descending else flipped - sign
    return x.differs(x).select(limits.min if nan_first else limits.max, key)


def least_lane(x: Value) -> Value:
    return x.reduce_lanes(lambda a, b: a.intrinsic("smin", b))


def greatest_lane(x: Value) -> Value:
    return x.reduce_lanes(lambda a, b: a.intrinsic("smax", b))


def _room(capacity: Size) -> Size:
    return round_up(capacity + _PADDING, _PADDING)


class Items(NamedTuple):
    keys: Pointer
    places: Pointer

    def put(self, index: Int, key: Value, place: Value) -> None:
        (self.keys + index).store(key)
        (self.places + index).store(place)


class Sorter:
    """Memory for up to `capacity` items. It has room for a last whole vector too.

    Each call emits a few hundred instructions, so call from inside a loop rather than twice.
    """

    def __init__(
        self, code: Kernel, capacity: Size, dtype: DType, memory: Pointer | None = None
    ) -> None:
        """Scratch memory is reserved for every thread, so a step of few tasks gives `memory`."""
        self._code, self._dtype, room = code, dtype, code.size(_room(capacity))
        memory = memory or code.scratch(self.bytes_for(capacity, dtype), U8)
        keys = Pointer(memory.address, dtype)
        places = Pointer((keys + 2 * room).address, I32)
        self.items, self._spare = Items(keys, places), Items(keys + room, places + room)
        self._counts = code.scratch(2 * _BUCKETS, I32)
        width = code.target.lanes * 8 // dtype.itemsize  # Two registers.
        self.lanes = Lanes(width, width)

    @staticmethod
    def bytes_for(capacity: Size, dtype: DType) -> Size:
        return 2 * _room(capacity) * (dtype.itemsize + I32.itemsize)

    def skip(self, count: Int) -> None:
        """Leave the memory of the first `count` items to other tasks."""
        self.items, self._spare = (
            Items(x.keys + count, x.places + count) for x in (self.items, self._spare)
        )

    def least(self, count: Int, k: Int) -> Items:
        """The least `k` of `count` keys, in order. Their places are their indices in `items`.

        It needs `1 <= k <= count`, and takes time in proportion to `count`, whatever their order.
        """
        code, width = self._code, self.lanes.width
        left, rounds = code.variable(count), code.variable(0)
        # One round is enough, unless the least keys recur with the period of `_bound`'s groups.
        for leave in code.forever():
            leave.unless((left.value > k + k // 2 + _PADDING) & (rounds.value < 4))
            self._pad(left.value, code.constant(np.iinfo(self._dtype).max, self._dtype))
            bound = self._bound(left.value, k)
            left.value = self._filter(left.value, k, bound, rounds.value.equals(0))
            rounds.value += 1
        for _ in code.when(rounds.value.equals(0)):
            for at in code.range(0, count, width):
                numbers = code.lane_numbers(width, I32) + code.integer(at).cast(I32)
                (self.items.places + at).store(numbers)
        return self.sort(left.value)

    def sort(self, count: Int) -> Items:
        """The first `count` of `items`, at least one, in order."""
        code, count = self._code, self._code.integer(count)
        moved = code.variable(1)
        for short in code.branches(count <= min(20 * code.target.lanes, _BUCKETS - _PADDING)):
            if short:
                self._rank_sort(count)
            else:
                moved.value = self._radix_sort(count)
        return self._after(moved.value)

    def _after(self, moves: Value) -> Items:
        """Where the items are, once they have moved this often between the two areas."""
        odd, pairs = (moves & 1).differs(0), zip(self._spare, self.items, strict=True)
        return Items(*(Pointer(odd.select(a.address, b.address), a.dtype) for a, b in pairs))

    def _pad(self, count: Value, key: Value) -> None:
        (self.items.keys + count).store(key.splat(_PADDING))

    def _bound(self, count: Value, k: Int) -> Value:
        """A key that at least `k` do not exceed, and usually few more.

        The keys are dealt into 3k groups. The k-th least of the groups' minima is such a bound, and
        a bisection of their range comes near enough to it.
        """
        code, lanes, minima = self._code, self.lanes, self._spare.keys
        groups = (smaller(count, 3 * k) + (lanes.width - 1)) // lanes.width * lanes.width
        limits = np.iinfo(self._dtype)
        lows = Variable(code.constant(limits.max, self._dtype, lanes.width))
        highs = Variable(code.constant(limits.min, self._dtype, lanes.width))
        for first in code.range(0, groups, lanes.width):
            at, least = code.variable(first), Variable((self.items.keys + first).load(lanes))
            for leave in code.forever():
                at.value += groups
                leave.unless(at.value < count)
                keys = (self.items.keys + at.value).load(lanes)
                least.value = least.value.intrinsic("smin", keys)
            (minima + first).store(least.value)
            lows.value = lows.value.intrinsic("smin", least.value)
            highs.value = highs.value.intrinsic("smax", least.value)

        low, high = Variable(least_lane(lows.value)), Variable(greatest_lane(highs.value))
        for leave in code.forever():
            leave.unless(low.value < high.value)
            middle = (low.value & high.value) + ((low.value ^ high.value) >> 1)
            above = Variable(code.constant(0, self._dtype, lanes.width))
            for first in code.range(0, groups, lanes.width):
                above.value += ((minima + first).load(lanes) > middle).cast(self._dtype)
            excess = groups - k - above.value.reduce_lanes(operator.add).cast(I64)
            high.value = (excess < 0).select(high.value, middle)
            low.value = (excess < 0).select(middle + 1, low.value)
            leave.unless((excess < 0) | (excess > k // 8 + 2))
        return high.value

    def _filter(self, count: Value, k: Int, bound: Value, is_first: Value) -> Value:
        """Move the items that may be among the least `k` to the front. Return how many they are."""
        code, (keys, places) = self._code, self.items
        at, kept, limit = code.variable(0), code.variable(0), Variable(bound)
        for leave in code.forever():
            passing = bitmask((keys + at.value).load(Lanes(_PADDING, _PADDING)) <= limit.value)
            for _ in code.when(passing.differs(0)):
                for lane in set_bits(passing):
                    index = at.value + lane
                    place = is_first.select(index.cast(I32), (places + index).load())
                    self.items.put(kept.value, (keys + index).load(), place)
                    kept.value += 1
                # With k in hand, a later key that equals the bound comes too late.
                full = kept.value >= k
                limit.value = full.select(bound - 1, bound)
                at.value = (full & bound.equals(np.iinfo(self._dtype).min)).select(count, at.value)
            at.value += _PADDING
            leave.unless(at.value < count)
        return code.integer(smaller(kept.value, count))  # Any padding that passed is at the end.

    def _rank_sort(self, count: Value) -> None:
        """Count the keys below each. That is quadratic, but has vectors and no branches."""
        code, lanes, (keys, places) = self._code, self.lanes, self.items
        ranks, ties = self._counts, self._counts + _BUCKETS
        for first in code.range(0, count, lanes.width):
            own = (keys + first).load(lanes)
            below = Variable(code.constant(0, self._dtype, lanes.width))
            for other in code.range(count):
                below.value += ((keys + other).load() < own).cast(self._dtype)
            (ranks + first).store(below.value)
            (ties + first).store(code.constant(0, I32, lanes.width))
        for index in code.range(count):
            rank = (ranks + index).load().cast(I64)
            earlier = (ties + rank).load()
            (ties + rank).store(earlier + 1)
            self._spare.put(
                rank + earlier.cast(I64), (keys + index).load(), (places + index).load()
            )

    def _radix_sort(self, count: Value) -> Value:
        """From the least significant digit, over only the bits that vary. Return the passes."""
        code, counts, lanes = self._code, self._counts, self.lanes
        unsigned = np.dtype(f"u{self._dtype.itemsize}")
        last = (self.items.keys + (count - 1)).load()
        self._pad(count, last)
        lows, highs = Variable(last.splat(lanes.width)), Variable(last.splat(lanes.width))
        varying, falls = (Variable(code.constant(0, self._dtype, lanes.width)) for _ in range(2))
        for at in code.range(0, count, lanes.width):
            keys, following = ((self.items.keys + at + n).load(lanes) for n in (0, 1))
            lows.value = lows.value.intrinsic("smin", keys)
            highs.value = highs.value.intrinsic("smax", keys)
            varying.value |= keys ^ last
            falls.value |= (following < keys).cast(self._dtype)
        low = least_lane(lows.value)
        span = (greatest_lane(highs.value) - low).cast(unsigned)
        shift = Variable(trailing_zeros(varying.value.reduce_lanes(operator.or_)).cast(unsigned))
        passes = code.variable(0)

        def bucket(key: Value) -> Pointer:
            return counts + ((key - low).cast(unsigned) >> shift.value & _BUCKETS - 1).cast(I64)

        for _ in code.when(falls.value.differs(0).any()):
            for leave in code.forever():
                source, target = self._after(passes.value), self._after(passes.value + 1)
                for at in code.range(0, _BUCKETS, lanes.width):
                    (counts + at).store(code.constant(0, I32, lanes.width))
                for index in code.range(count):
                    counter = bucket((source.keys + index).load())
                    counter.store(counter.load() + 1)
                start = Variable(code.constant(0, I32))
                for at in code.range(_BUCKETS):
                    size = (counts + at).load()
                    (counts + at).store(start.value)
                    start.value += size
                for index in code.range(count):
                    key = (source.keys + index).load()
                    position = (counter := bucket(key)).load()
                    counter.store(position + 1)
                    target.put(position.cast(I64), key, (source.places + index).load())
                passes.value += 1
                leave.unless(span >> shift.value >= _BUCKETS)
                shift.value += _DIGIT_BITS
        return passes.value
