"""The weights with which resizing and sampling blend neighbouring elements."""

import functools
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from lamella import formula as f
from lamella.formula import Expression


class Interpolation(StrEnum):
    NEAREST = auto()
    LINEAR = auto()
    CUBIC = auto()

    @property
    def radius(self) -> int:
        """How many elements on either side of a position have a weight."""
        return 2 if self == Interpolation.CUBIC else 1

    def weight(self, distance: Expression, cubic_coefficient: float = -0.75) -> Expression:
        """The weight of an element at this distance: a triangle, or Keys's cubic."""
        d, a = abs(distance), cubic_coefficient
        if self != Interpolation.CUBIC:
            return f.maximum(1 - d, 0)
        near = ((a + 2) * d - (a + 3)) * d * d + 1
        return f.where(d >= 2, 0, f.where(d <= 1, near, (((d - 5) * d + 8) * d - 4) * a))


class Tap(NamedTuple):
    """An element along one axis, and its weight. A lone tap needs none."""

    place: Expression
    weight: Expression | None = None


def blend(
    taps: Sequence[Sequence[Tap]], read: Callable[[tuple[Expression, ...]], Expression]
) -> Expression:
    """The weighted sum over every choice of one tap an axis, taken one axis at a time."""

    def over(chosen: tuple[Expression, ...]) -> Expression:
        if len(chosen) == len(taps):
            return read(chosen)
        parts = ((over((*chosen, tap.place)), tap.weight) for tap in taps[len(chosen)])
        return total(value if weight is None else value * weight for value, weight in parts)

    return over(())


def total(terms: Iterable[Expression]) -> Expression:
    return functools.reduce(Expression.__add__, terms)
