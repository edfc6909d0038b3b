"""Conversion between element types."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from lamella import formula as f
from lamella.formula import Expression
from lamella.graph import Array, TensorDescription, element_type
from lamella.layers.elementwise import Pointwise


@dataclass(eq=False)
class Cast(Pointwise):
    """Convert to `dtype`. Floats truncate to integers, and integers wrap."""

    dtype: DTypeLike

    def expression(self, *values: Expression) -> Expression:
        return f.cast(values[0], element_type(self.dtype))

    def fold_sizes(self, inputs: Sequence[TensorDescription]) -> list[Array] | None:
        value, dtype = inputs[0].value, element_type(self.dtype)
        if value is None or dtype not in (np.int32, np.int64, np.bool_):
            return None
        if dtype == np.bool_:
            return [np.array([bool(size) for size in value.flat]).reshape(value.shape)]
        limits = np.iinfo(dtype)
        fits = dtype == np.int64 or all(limits.min <= size <= limits.max for size in value.flat)
        return [value] if fits else None
