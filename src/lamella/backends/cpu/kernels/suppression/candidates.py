"""The boxes whose scores pass a threshold, sorted only as far as suppression gets."""

from collections.abc import Callable, Iterator

import numpy as np

from lamella.backends.cpu.codegen.bitmasks import bitmask, set_bits
from lamella.backends.cpu.codegen.function import Exit
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import I32, I64, Int, Lanes, Value, larger, smaller
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.sorting import Items, Sorter, key_of, key_type
from lamella.graph import DType
from lamella.sizes import Size

_SCAN, _MANY = 32, 12  # Scores that share a branch, and how many of them make it a dense group.
_GROWTH = 6  # How many times as many are sorted, whenever those in order have run out.


class Candidates:
    def __init__(self, code: Kernel, most: Size, dtype: DType) -> None:
        self.code, room, self._last_key = code, most + _SCAN, np.iinfo(key_type(dtype)).max
        self._items = Items(code.scratch(room, key_type(dtype)), code.scratch(room, I32))
        self._sorter = Sorter(code, room, key_type(dtype))
        self._stored, self._count = code.variable(0), code.variable(0)

    @property
    def count(self) -> Value:
        return self._count.value

    def collect(
        self,
        scores: Pointer,
        count: Int,
        passes: Callable[[Value], Value],
        competes: Callable[[Value], Value] | None = None,
    ) -> None:
        """Start anew, with those of some consecutive scores that pass, and whose places compete.

        A dense group is stored whole, and its other scores get a key that sorts last, and no place.
        """
        code, self._stored.value, self._count.value = self.code, 0, 0
        for at, lanes in code.vectors(count, width=_SCAN):
            values = (scores + at).load(lanes)
            passed = passes(values) if lanes.full else passes(values) & code.mask(lanes)
            for _ in code.when(bitmask(passed).differs(0)):
                places = code.lane_numbers(lanes.width, I32) + code.integer(at).cast(I32)
                passed = passed & competes(places) if competes else passed
                found = bitmask(passed).intrinsic("ctpop")
                for dense in code.branches(found >= _MANY):
                    if dense:
                        keys = passed.select(key_of(values, descending=True), self._last_key)
                        self._items.put(self._stored.value, keys, passed.select(places, -1))
                        self._stored.value += lanes.width
                        continue
                    for lane in set_bits(bitmask(passed)):
                        place = at + lane
                        key = key_of((scores + place).load(), descending=True)
                        self._items.put(self._stored.value, key, place)
                        self._stored.value += 1
                self._count.value += found

    def place(self, index: Int) -> Value:
        return (self._items.places + index).load().cast(I64)

    def keep(self, stays: Callable[[Value], Value]) -> None:
        """Drop the candidates whose places do not stay. The rest then have indices from zero."""
        self._count.value = 0
        for index in self.code.range(self._stored.value):
            key, place = (self._items.keys + index).load(), self.place(index)
            self._items.put(self.count, key, place)
            self._count.value += (stays(place.intrinsic("smax", 0)) & (place >= 0)).cast(I64)
        self._stored.value = self.count

    def best_first(self, wanted: Int) -> Iterator[tuple[Value, Exit]]:
        """Loop over the candidates' places, until an exit after `wanted` survivors, or the end."""
        code, stored, count = self.code, self._stored.value, self._count.value
        done, lanes = code.variable(0), Lanes(code.target.lanes, code.target.lanes)
        for leave in code.forever():
            leave.unless(done.value < count)
            ranks = smaller(larger(wanted + wanted // 4 + 8, done.value * _GROWTH), count)
            for at in code.range(0, stored, lanes.width):
                (self._sorter.items.keys + at).store((self._items.keys + at).load(lanes))
            order = self._sorter.least(stored, ranks).places
            for rank in code.range(done.value, ranks):
                leave.unless(code.is_running())
                index = (order + rank).load().cast(I64)
                yield self.place(index), leave
            done.value = ranks
