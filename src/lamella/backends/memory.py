"""Laying tensors out in one arena from their lifetimes, and allocating large blocks."""

import contextlib
import functools
import heapq
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lamella.errors import InputError
from lamella.sizes import Size, magnitude, maximum, round_up

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
_MOST_RIVALS = 32  # Stacking takes time by the square of the buffers that are alive together.


class Lifetime(NamedTuple):
    """A buffer's bytes, and the first and last step that use it."""

    size: Size
    first: int
    last: int


def plan_arena(buffers: Sequence[Lifetime]) -> tuple[list[Size], Size]:
    """An offset for each buffer, and the arena's size.

    Buffers are stacked closely, but those that start in a crowd take turns in slots above them.
    """
    stacked, slots = _divide(buffers)
    stacked_offsets, total = _stack([buffers[index] for index in stacked])
    offsets = dict(zip(stacked, stacked_offsets, strict=True))
    for tenants in slots:
        offsets |= dict.fromkeys(tenants, total)
        total += round_up(_largest([buffers[index].size for index in tenants]), ALIGNMENT)
    return [offsets[index] for index in range(len(buffers))], total


def _divide(buffers: Sequence[Lifetime]) -> tuple[list[int], list[list[int]]]:
    """The buffers to stack, and for each slot the buffers that follow one another in it."""
    stacked: list[int] = []
    slots: list[list[int]] = []
    live: list[int] = []  # Heaps of the last step of each stacked buffer, and of each slot.
    leases: list[tuple[int, int]] = []
    for index in sorted(range(len(buffers)), key=lambda index: buffers[index].first):
        _, first, last = buffers[index]
        while live and live[0] < first:
            heapq.heappop(live)
        if len(live) < _MOST_RIVALS:
            heapq.heappush(live, last)
            stacked.append(index)
            continue
        slot = heapq.heappop(leases)[1] if leases and leases[0][0] < first else len(slots)
        slots += [[]] if slot == len(slots) else []
        slots[slot].append(index)
        heapq.heappush(leases, (last, slot))
    return sorted(stacked), slots


def _stack(buffers: Sequence[Lifetime]) -> tuple[list[Size], Size]:
    """Stack the buffers on today's sizes, largest first into the lowest gap.

    Each offset is then restated as the largest end of the live buffers below it, which is valid at
    every size.
    """
    sizes = [round_up(buffer.size, ALIGNMENT) for buffer in buffers]
    typical = [max(magnitude(size), ALIGNMENT) for size in sizes]
    rivals = _overlapping(buffers)
    trial: dict[int, int] = {}
    for index in sorted(range(len(buffers)), key=lambda index: -typical[index]):
        offset = 0
        taken = ((trial[r], trial[r] + typical[r]) for r in rivals[index] if r in trial)
        for start, end in sorted(taken):
            if offset + typical[index] <= start:
                break
            offset = max(offset, end)
        trial[index] = offset

    offsets: dict[int, Size] = {}
    ends: dict[int, Size] = {}
    for index in sorted(trial, key=trial.__getitem__):
        offsets[index] = _largest([ends[rival] for rival in rivals[index] if rival in ends])
        ends[index] = offsets[index] + sizes[index]
    return [offsets[index] for index in range(len(buffers))], _largest(list(ends.values()))


def _overlapping(buffers: Sequence[Lifetime]) -> list[list[int]]:
    rivals: list[list[int]] = [[] for _ in buffers]
    live: list[int] = []
    for index in sorted(range(len(buffers)), key=lambda index: buffers[index].first):
        live = [other for other in live if buffers[other].last >= buffers[index].first]
        for other in live:
            rivals[index].append(other)
            rivals[other].append(index)
        live.append(index)
    return rivals


def _largest(sizes: list[Size]) -> Size:
    distinct = {id(size): size for size in sizes}
    # The largest go first, so that most of the others are seen to be smaller at every size.
    ordered: list[Size] = [*sorted(distinct.values(), key=magnitude, reverse=True), 0]
    return functools.reduce(maximum, ordered)


def allocate(size: int) -> NDArray[np.uint8]:
    """Uninitialised bytes on a cache line. Large blocks lie on huge pages where those exist."""
    try:
        if size < HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
            return _aligned(np.empty(size + ALIGNMENT, np.uint8), size, ALIGNMENT)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        block = mmap.mmap(-1, int(round_up(size, HUGE_PAGE)) + HUGE_PAGE, flags)
    except (MemoryError, OSError, OverflowError, ValueError):
        raise InputError(f"cannot allocate {size:,} bytes; use smaller inputs") from None
    with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(block, np.uint8), size, HUGE_PAGE)


def _aligned(block: NDArray[np.uint8], size: int, alignment: int) -> NDArray[np.uint8]:
    start = -block.ctypes.data % alignment
    return block[start : start + size]
