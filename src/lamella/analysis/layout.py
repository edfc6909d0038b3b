"""Placing boxes in rows so that arrows run downwards, in the manner of Sugiyama.

An arrow that skips rows passes through a narrow lane in each, so it never crosses a box. All the
arrows from one box share their lanes, which keeps a mask that every block reads to a single line.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

MARGIN = 16
_ROW_GAP, _COLUMN_GAP = 34, 22

Point = tuple[float, float]


class Layout(NamedTuple):
    """Each box's top left corner, and the points that each stretch of line passes through."""

    corners: list[Point]
    lines: list[list[Point]]  # From a box to the last of its lanes.
    arrows: list[list[Point]]  # From a box or a lane to a reader.
    width: float
    height: float


@dataclass(eq=False)
class _Place:
    """A box or a lane."""

    row: int
    width: float = 0
    centre: float = 0
    above: list["_Place"] = field(default_factory=list)
    below: list["_Place"] = field(default_factory=list)

    @property
    def weight(self) -> float:
        """Lanes give way to boxes. Otherwise each shortcut would push the main line aside."""
        return 1 if self.width else 1e-4


class _Pool(NamedTuple):
    start: float
    weight: float
    members: int


def lay_out(sizes: Sequence[Point], links: Sequence[tuple[int, int]]) -> Layout:
    """Arrange boxes of these widths and heights. Only links to later boxes shape the rows."""
    links = sorted(set(links))
    boxes = [
        _Place(row, size[0]) for row, size in zip(_rows(len(sizes), links), sizes, strict=True)
    ]
    trails = [[box] for box in boxes]  # Each box, and then its lanes.
    feeders = []
    for writer, reader in links:
        trail, target = trails[writer], boxes[reader]
        while trail[-1].row < target.row - 1:
            trail.append(_Place(trail[-1].row + 1))
            _join(trail[-2], trail[-1])
        feeders.append(trail[max(target.row - 1 - trail[0].row, 0)])
        if writer < reader:
            _join(feeders[-1], target)
    rows: list[list[_Place]] = [[] for _ in range(max((x.row for x in boxes), default=0) + 1)]
    places = [*boxes, *(lane for trail in trails for lane in trail[1:])]
    for place in places:
        rows[place.row].append(place)
    for downwards in (True, False, True, False, True):
        for row in rows if downwards else reversed(rows):
            _arrange(row, downwards)
    shift = MARGIN - min((x.centre - x.width / 2 for x in places), default=0)
    for place in places:
        place.centre += shift

    heights = [0.0] * len(rows)
    for box, (_, height) in zip(boxes, sizes, strict=True):
        heights[box.row] = max(heights[box.row], height)
    tops: list[float] = [MARGIN]
    for height in heights:
        tops.append(tops[-1] + height + _ROW_GAP)

    def foot(place: _Place) -> Point:
        return place.centre, tops[place.row] + heights[place.row]

    lines = []
    for trail, (_, height) in zip(trails, sizes, strict=True):
        points = [(trail[0].centre, tops[trail[0].row] + height), foot(trail[0])]
        for lane in trail[1:]:
            points += [(lane.centre, tops[lane.row]), foot(lane)]
        lines.append(points)
    arrows = [
        [foot(feeder), (_entrance(boxes[reader], feeder), tops[boxes[reader].row])]
        for feeder, (_, reader) in zip(feeders, links, strict=True)
    ]
    return Layout(
        [(box.centre - box.width / 2, tops[box.row]) for box in boxes],
        [lines[writer] for writer in dict.fromkeys(writer for writer, _ in links)],
        arrows,
        max((x.centre + x.width / 2 for x in places), default=0) + MARGIN,
        tops[-1] - _ROW_GAP + MARGIN,
    )


def _rows(count: int, links: Sequence[tuple[int, int]]) -> list[int]:
    """Each box goes below what it reads, and then sinks to just above its first reader."""
    rows = [0] * count
    readers = defaultdict(list)
    for writer, reader in links:
        if writer < reader:
            rows[reader] = max(rows[reader], rows[writer] + 1)
            readers[writer].append(reader)
    for writer in sorted(readers, reverse=True):
        rows[writer] = min(rows[reader] for reader in readers[writer]) - 1
    return rows


def _join(upper: _Place, lower: _Place) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _arrange(row: list[_Place], downwards: bool) -> None:
    """Move each place towards its neighbours in the row before, as far as the others leave room."""
    for place in row:
        if neighbours := place.above if downwards else place.below:
            place.centre = fmean([x.centre for x in neighbours], [x.weight for x in neighbours])
    row.sort(key=lambda place: place.centre)
    offsets = [0.0]
    for one, other in pairwise(row):
        offsets.append(offsets[-1] + (one.width + other.width) / 2 + _COLUMN_GAP)
    # Places that would overlap are pooled, and each pool is centred on its members' wishes.
    pools: list[_Pool] = []
    for place, offset in zip(row, offsets, strict=False):
        pool = _Pool(place.centre - offset, place.weight, 1)
        while pools and pools[-1].start > pool.start:
            left = pools.pop()
            start = fmean((left.start, pool.start), (left.weight, pool.weight))
            pool = _Pool(start, left.weight + pool.weight, left.members + pool.members)
        pools.append(pool)
    settled = (pool.start for pool in pools for _ in range(pool.members))
    for place, start, offset in zip(row, settled, offsets, strict=False):
        place.centre = start + offset


def _entrance(box: _Place, feeder: _Place) -> float:
    """Where an arrow meets its box: as straight below its start as the box's width allows."""
    reach = max(box.width / 2 - MARGIN, 0)
    return min(max(feeder.centre, box.centre - reach), box.centre + reach)
