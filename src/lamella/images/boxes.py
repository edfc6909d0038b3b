"""Choosing among overlapping boxes, by OpenCV's conventions.

An upright box is (x, y, width, height), and a rotated one (centre x, centre y, width, height,
degrees). Scores and overlaps are compared in float32.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from lamella.graph import Array

# How much one box overlaps each of some others, all given by their places in the list.
Overlap: TypeAlias = Callable[[int, Array], Array]
_Polygon: TypeAlias = list[complex]


def suppress(
    overlap: Overlap,
    scores: Array,
    least_score: float,
    most_overlap: float,
    *,
    decay: float = 1,
    candidates: int | None = None,
) -> Array:
    """The places of the boxes that overlap no better kept one by more than `most_overlap`.

    Only the best `candidates` of those above `least_score` compete. Each kept box multiplies
    `most_overlap` by `decay`, for as long as it is above a half.
    """
    scores, limit = scores.astype(np.float32), np.float32(most_overlap)
    waiting = np.flatnonzero(scores > np.float32(least_score))
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")][:candidates]
    worst = np.zeros(len(waiting), np.float32)
    kept = []
    while len(waiting):
        kept.append(waiting[0])
        if decay < 1 and limit > 0.5:
            limit *= np.float32(decay)
        worst = np.maximum(worst[1:], overlap(waiting[0], waiting[1:]))
        waiting, worst = waiting[1:][worst <= limit], worst[worst <= limit]
    return np.array(kept, np.int32)


def suppress_softly(
    overlap: Overlap,
    scores: Array,
    least_score: float,
    penalty: Callable[[Array], Array],
    most: int | None = None,
) -> tuple[Array, Array]:
    """Soft-NMS: the new scores and the places of the boxes that stay at `least_score` or above.

    Each chosen box multiplies the others' scores by the `penalty` for their overlap with it.
    """
    scores, waiting = scores.astype(np.float32), np.arange(len(scores))
    kept: list[int] = []
    while len(kept) != most:
        waiting = waiting[scores[waiting] >= np.float32(least_score)]
        if not len(waiting):
            break
        kept.append(waiting[scores[waiting].argmax()])
        waiting = waiting[waiting != kept[-1]]
        scores[waiting] *= penalty(overlap(kept[-1], waiting))
    return scores[kept], np.array(kept, np.int32)


def upright_overlap(boxes: Array, classes: Array | None = None) -> Overlap:
    """Intersection over union. Two empty boxes count as one, and other classes do not overlap."""
    x, y, width, height = boxes.astype(np.float64).T
    right, bottom, area = x + width, y + height, width * height

    def overlap(one: int, others: Array) -> Array:
        across = np.minimum(right[one], right[others]) - np.maximum(x[one], x[others])
        down = np.minimum(bottom[one], bottom[others]) - np.maximum(y[one], y[others])
        shared, both = across.clip(0) * down.clip(0), area[one] + area[others]
        share = np.divide(shared, both - shared, np.ones(len(others)), where=both > shared)
        # By way of the distance, whose rounding decides an overlap that equals the threshold.
        result: Array = 1 - (1 - share).astype(np.float32)
        return result if classes is None else result * (classes[others] == classes[one])

    return overlap


def rotated_overlap(boxes: Array) -> Overlap:
    """Intersection over union, except that a box inside another overlaps it wholly."""
    x, y, width, height, degrees = boxes.astype(np.float64).T
    centre, radius, area = x + 1j * y, np.hypot(width, height) / 2, np.abs(width * height)
    offsets = np.outer(abs(width), [-1, 1, 1, -1]) + 1j * np.outer(abs(height), [-1, -1, 1, 1])
    corners = (centre[:, None] + offsets / 2 * np.exp(1j * np.radians(degrees))[:, None]).tolist()

    def overlap(one: int, others: Array) -> Array:
        result = np.zeros(len(others), np.float32)
        near = abs(centre[others] - centre[one]) < radius[others] + radius[one]
        for place in np.flatnonzero(near & (area[others] * area[one] > 0)):
            shared = _area(_intersection(corners[one], corners[others[place]]))
            smaller, larger = sorted((area[one], area[others[place]]))
            inside = shared >= smaller * (1 - 1e-9)
            result[place] = 1 if inside else shared / (smaller + larger - shared)
        return result

    return overlap


def _intersection(polygon: _Polygon, window: _Polygon) -> _Polygon:
    """Cut a convex polygon along each edge of another (Sutherland and Hodgman)."""
    for start, end in _edges(window):
        remains = []
        for a, b in _edges(polygon):
            depth_a, depth_b = _cross(end - start, a - start), _cross(end - start, b - start)
            if depth_a >= 0:
                remains.append(a)
            if (depth_a >= 0) != (depth_b >= 0):
                remains.append(a + (b - a) * depth_a / (depth_a - depth_b))
        polygon = remains
    return polygon


def _area(polygon: _Polygon) -> float:
    return sum(_cross(a - polygon[0], b - polygon[0]) for a, b in _edges(polygon)) / 2


def _edges(polygon: _Polygon) -> list[tuple[complex, complex]]:
    return list(zip(polygon, polygon[1:] + polygon[:1], strict=True))


def _cross(a: complex, b: complex) -> float:
    return a.real * b.imag - a.imag * b.real
