"""The functions that formulas are written with."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from lamella.formula.expression import (
    INDEX,
    Apply,
    Axis,
    Checked,
    ExactCast,
    Expression,
    Reduction,
    Term,
    apply,
    as_expression,
)
from lamella.sizes import Size


def cast(x: Term, dtype: DTypeLike) -> Expression:
    """Convert to another element type. Floats truncate to integers."""
    dtype = np.dtype(dtype)
    x = as_expression(x, dtype)
    if isinstance(x, ExactCast) and x.arguments[0].dtype == dtype:
        return x.arguments[0]
    return x if x.dtype == dtype else Apply(dtype, "cast", (x,))


def where(condition: Expression, if_true: Term, if_false: Term) -> Expression:
    """Choose between two values. Both are computed, so both must load within bounds."""
    return apply("where", condition, if_true, if_false)


def equal(a: Term, b: Term) -> Expression:
    return apply("equal", a, b)


def minimum(a: Term, b: Term) -> Expression:
    """The smaller value, or NaN if either is NaN."""
    return apply("minimum", a, b)


def maximum(a: Term, b: Term) -> Expression:
    """The larger value, or NaN if either is NaN."""
    return apply("maximum", a, b)


def clip(x: Term, low: Term, high: Term) -> Expression:
    return minimum(maximum(x, low), high)


def floor(x: Term) -> Expression:
    return apply("floor", x)


def ceil(x: Term) -> Expression:
    return apply("ceil", x)


def sqrt(x: Term) -> Expression:
    return apply("sqrt", x)


def exp(x: Term) -> Expression:
    return apply("exp", x)


def log(x: Term) -> Expression:
    return apply("log", x)


def tanh(x: Term) -> Expression:
    return apply("tanh", x)


def erf(x: Term) -> Expression:
    return apply("erf", x)


def sigmoid(x: Expression) -> Expression:
    return 1 / (1 + exp(-x))


def softplus(x: Expression) -> Expression:
    """log(1 + exp(x)), in a form that cannot overflow."""
    return maximum(x, 0) + apply("log1p", exp(-abs(x)))


def checked(index: Expression, extent: Size) -> Expression:
    """An index read from data, wrapped if negative. Out of range, the run raises InputError."""
    return Checked(INDEX, cast(index, INDEX), as_expression(extent, INDEX))


def reduce(
    operation: str, extents: Sequence[Size], body: Callable[[tuple[Expression, ...]], Expression]
) -> Expression:
    """Combine `body` over a box of indices, by "add", "multiply", "minimum" or "maximum"."""
    over = tuple(Axis(INDEX, extent) for extent in extents)
    value = body(over)
    return Reduction(value.dtype, operation, over, value) if over else value
