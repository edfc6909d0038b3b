"""Scatter as a copy of the data and a pass over the updates. Each back end writes that pass."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lamella import formula as f
from lamella.backends.generating.accesses import Access, Assign, axes_of
from lamella.backends.generating.views import View
from lamella.formula.expression import INDEX, Axis, Expression, apply, as_expression
from lamella.formula.operations import kind_of
from lamella.graph import DType
from lamella.layers import Scatter


class Updates(NamedTuple):
    """For each position of `axes`, `value` is to be stored at `store`, as if in row-major order."""

    axes: Sequence[Axis]
    colliding: Sequence[Axis]  # Two updates can have one address only if they differ in just these.
    store: Access
    value: Expression
    overwrites: bool  # If not, `value` loads the element that it replaces.

    @property
    def indices(self) -> list[Expression]:
        """The parts of the address that are loaded from the indices."""
        return [index for index, _ in self.store.computed]


def scatter(
    layer: Scatter,
    inputs: Sequence[View],
    assign: Assign,
    apply_updates: Callable[[Updates], None],
    *,
    has_float64: bool,
    into: View | None = None,
) -> View:
    """`into` holds the data already."""
    data, indices, values = inputs
    dtype, axes = layer.outputs[0].described.dtype, axes_of(values.shape)
    place, colliding = layer.destination(data.shape, indices.tensor, axes)
    everywhere = axes_of(data.shape)

    def stored(value: Expression) -> View:
        target = View.dense(data.shape, value.dtype)
        assign("copy", target, everywhere, value)
        return target

    def combined(
        operation: str | None, term: Callable[[Expression, Sequence[Expression]], Expression]
    ) -> View:
        """The scatter of `term(element, its place)`, of both the data and the updates."""
        target = into or stored(term(f.cast(data.tensor[everywhere], dtype), everywhere))
        value = term(f.cast(values.tensor[axes], dtype), place)
        value = apply(operation, target.tensor[place], value) if operation else value
        apply_updates(Updates(axes, colliding, Access.of(target, place), value, not operation))
        return target

    if layer.reduction != "mean":
        operation = None if layer.reduction == "none" else layer.combiner(dtype)
        return combined(operation, lambda x, _: x)
    counts = combined("add", lambda *_: as_expression(1, INDEX)).tensor
    if kind_of(dtype) == "f":
        wide: DType = np.dtype(np.float64 if has_float64 and dtype != np.float16 else np.float32)
        sums = combined("add", lambda x, _: f.cast(x, wide)).tensor[everywhere]
        return stored(f.cast(sums / f.cast(counts[everywhere], wide), dtype))

    # Quotients and remainders are summed apart, so that no sum of integers overflows.
    wide = dtype if dtype.itemsize == 8 else INDEX
    quotients = combined("add", lambda x, at: f.cast(x, wide) // f.cast(counts[at], wide)).tensor
    rests = combined("add", lambda x, at: f.cast(x, wide) % f.cast(counts[at], wide)).tensor
    mean = quotients[everywhere] + rests[everywhere] // f.cast(counts[everywhere], wide)
    return stored(f.cast(mean, dtype))
