"""One long sort, shared between threads by ranges of keys (sample sort; Frazer and McKellar, 1970).

Every task draws the same sample, whose quantiles bound its range. It then reads all the keys, to
pick out its own and to count those below them. So tasks exchange nothing, and no merge follows.
The sort is stable, so its result does not depend on how the keys are shared.
"""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lamella.backends.cpu.codegen.bitmasks import bitmask, set_bits
from lamella.backends.cpu.codegen.function import Variable
from lamella.backends.cpu.codegen.pointers import Pointer
from lamella.backends.cpu.codegen.values import I64, U8, Int, Lanes, Range, Value
from lamella.backends.cpu.kernel import Kernel
from lamella.backends.cpu.kernels.sorting import Sorter, greatest_lane, least_lane
from lamella.backends.cpu.partition import ParallelAxis
from lamella.backends.generating.views import View
from lamella.graph import DType
from lamella.sizes import Size, maximum, minimum, same

_SAMPLE = 512
_GOLDEN = 0x9E3779B9  # 2 ** 32 over the golden ratio, whose multiples fall in step with no period.
LEAST_PART, _MOST_PARTS = 2048, 64  # Keys in a unit of work, and such units in a sort.
_GAP = 64  # Items between the memory of two tasks, since a sorter writes past its last item.
_SCAN = 32  # Keys that are tested together.


class KeyRange(NamedTuple):
    """The keys above `low`, or from the least if `is_first`, up to and with `high`."""

    is_first: Value
    low: Value
    high: Value

    def starts_after(self, key: Value) -> Value:
        return (key <= self.low) & ~self.is_first

    def ends_before(self, key: Value) -> Value:
        return key > self.high


def key_range(
    code: Kernel, key_at: Callable[[Value], Value], count: Int, own: Range, parts: Int
) -> KeyRange:
    """The range of a task's `own` parts, if `count` keys are cut into `parts` of like size."""
    for n in map(code.integer, code.range(_SAMPLE)):
        key = key_at((n * _GOLDEN & 0xFFFFFFFF) * count >> 32)
        sample = code.scratch(_SAMPLE, key.dtype)
        (sample + n).store(key)
    (start, stop), ends = map(code.integer, own), code.local(2, key.dtype)
    for n in map(code.integer, code.range(2)):
        (ends + n).store(
            _quantile(code, sample, n.equals(0).select(start, stop) * _SAMPLE // parts)
        )
    high = stop.equals(parts).select(np.iinfo(key.dtype).max, (ends + 1).load())
    return KeyRange(start.equals(0), ends.load(), high)


def _quantile(code: Kernel, sample: Pointer, rank: Value) -> Value:
    """The least key that `rank` of the sample do not exceed, by bisection."""
    lanes = Lanes(code.target.lanes, code.target.lanes)
    lows, highs = Variable(sample.load(lanes)), Variable(sample.load(lanes))
    for at in code.range(0, _SAMPLE, lanes.width):
        lows.value = lows.value.intrinsic("smin", (sample + at).load(lanes))
        highs.value = highs.value.intrinsic("smax", (sample + at).load(lanes))
    low, high = Variable(least_lane(lows.value)), Variable(greatest_lane(highs.value))
    for leave in code.forever():
        leave.unless((low.value < high.value) & (rank > 0) & (rank < _SAMPLE))
        middle = (low.value & high.value) + ((low.value ^ high.value) >> 1)
        below = Variable(code.constant(0, sample.dtype, lanes.width))
        for at in code.range(0, _SAMPLE, lanes.width):
            below.value += ((sample + at).load(lanes) <= middle).cast(sample.dtype)
        enough = below.value.reduce_lanes(operator.add).cast(I64) >= rank
        low.value, high.value = (
            enough.select(low.value, middle + 1),
            enough.select(middle, high.value),
        )
    return high.value


class SampleSort(NamedTuple):
    """The sorts of some lines, each of `length` keys."""

    length: Size
    parts: Size
    dtype: DType
    memory: View  # A row for each line.

    @staticmethod
    def of(lines: Size, count: Size, dtype: DType, *, has_keys: Size = 1) -> "SampleSort":
        parts = maximum(minimum(count // LEAST_PART, _MOST_PARTS) * has_keys, 1)
        memory = View.dense((lines, Sorter.bytes_for(count + parts * _GAP, dtype)), U8)
        return SampleSort(count, parts, dtype, memory)

    def shares(self, code: Kernel, x: View, key: Callable[[Value], Value]) -> Iterator["Share"]:
        """Declare the work, and loop over this task's share of each line of [lines, length]."""
        scan = self.length * (x.dtype.itemsize // 4 if x.is_contiguous(1) else 4) + 4000
        lines, own = code.parallel(
            30 * self.length // self.parts,
            ParallelAxis(x.shape[0], fetch_cycles=scan),
            ParallelAxis(self.parts),
        )
        for line in code.range(*lines):
            yield Share(code, self, x, key, line, own)


class Share:
    """A task's `size` keys of a line, whose ranks start at `first`, and a sorter for so many."""

    def __init__(
        self,
        code: Kernel,
        sort: SampleSort,
        x: View,
        key: Callable[[Value], Value],
        line: Int,
        own: Range,
    ) -> None:
        self._code, self._key, self.line = code, key, line
        self._count, parts = code.sizes((sort.length, sort.parts))
        self._source = code.pointer(x) + line * code.size(x.strides[0])
        self._step = None if x.is_contiguous(1) else code.size(x.strides[1])
        self._is_part = not same(sort.parts, 1) and code.integer(own[1] - own[0]) < parts
        self._ends = [Variable(code.constant(0, sort.dtype)) for _ in range(2)]
        self._is_first = code.integer(own[0]).equals(0)
        first, size = code.variable(0), code.variable(self._count)
        for _ in code.when(self._is_part):
            found = key_range(code, self.key_at, self._count, own, parts)
            self._ends[0].value, self._ends[1].value = found.low, found.high
            for _, keys in self._scan():
                first.value += bitmask(found.starts_after(keys)).intrinsic("ctpop")
                size.value -= bitmask(found.ends_before(keys)).intrinsic("ctpop")
        self.first, self.size = first.value, size.value - first.value
        memory = code.pointer(sort.memory) + line * code.size(sort.memory.strides[0])
        self.sorter = Sorter(code, sort.length + sort.parts * _GAP, sort.dtype, memory)
        self.sorter.skip(self.first + own[0] * _GAP)

    def key_at(self, place: Int) -> Value:
        return self._key(
            (self._source + (place if self._step is None else place * self._step)).load()
        )

    def places(self) -> Iterator[tuple[Int, Value]]:
        """Loop over the share's places, in their order. Yield the number of each, and itself."""
        code = self._code
        for is_part in code.branches(self._is_part):
            if not is_part:
                yield from ((n, code.integer(n)) for n in code.range(self._count))
                continue
            own, number = KeyRange(self._is_first, *(x.value for x in self._ends)), code.variable(0)
            for at, keys in self._scan():
                for lane in set_bits(bitmask(~(own.starts_after(keys) | own.ends_before(keys)))):
                    yield number.value, at + lane
                    number.value += 1

    def _scan(self) -> Iterator[tuple[Int, Value]]:
        code, lanes, whole = self._code, Lanes(_SCAN, _SCAN), self._count - self._count % _SCAN
        for at in code.range(0, whole, _SCAN):
            if self._step is None:
                yield at, self._key((self._source + at).load(lanes))
            else:
                offsets = (code.lane_numbers(_SCAN) + at) * self._step
                yield at, self._key(self._source.gather(offsets, lanes))
        for at in code.range(whole, self._count):
            yield at, self.key_at(at)
