"""Complex tensors as real ones with a last axis of two parts, which is how they lie in memory.

Layers only move, choose, compare and cast complex numbers, so their formulas need no arithmetic.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lamella import formula as f
from lamella.backends.generating.views import View
from lamella.formula.expression import BOOL, INDEX, Apply, Axis, Expression, Literal, Load
from lamella.graph import DType

PARTS: dict[DType, DType] = {
    np.dtype(np.complex64): np.dtype(np.float32),
    np.dtype(np.complex128): np.dtype(np.float64),
}


def as_pairs(x: View) -> View:
    strides = (*(2 * stride for stride in x.strides), 1)
    return View(x.buffer, PARTS[x.dtype], (*x.shape, 2), strides, 2 * x.offset)


def in_reals(
    target: View, axes: Sequence[Axis], value: Expression
) -> tuple[View, Sequence[Axis], Expression]:
    """The same assignment, without any complex number."""
    if target.dtype in PARTS:
        part = Axis(INDEX, 2)
        return as_pairs(target), (*axes, part), part_of(value, part)
    has_complex = any(node.dtype in PARTS for node in value.walk())
    return target, axes, part_of(value, f.cast(0, INDEX)) if has_complex else value


def part_of(value: Expression, part: Expression) -> Expression:
    """A formula's real part if `part` is 0, or else its imaginary one. A real one stays whole."""
    first, second = (f.cast(n, INDEX) for n in range(2))

    @functools.cache
    def split(node: Expression, part: Expression) -> Expression:
        if node.dtype not in PARTS:
            real: Expression = rebuilt(node)
            return real
        dtype = PARTS[node.dtype]
        match node:
            case Load():
                return as_pairs(node.source).tensor[[*map(rebuilt, node.indices), part]]
            case Apply(operation="where", arguments=(condition, a, b)):
                return f.where(rebuilt(condition), split(a, part), split(b, part))
            case Apply(operation="cast", arguments=(x,)):
                own = f.cast(split(x, part), dtype)
                return own if x.dtype in PARTS else f.where(f.equal(part, 0), own, 0)
        assert isinstance(node, Literal)
        number: Any = node.value
        return f.where(f.equal(part, 0), f.cast(number.real, dtype), number.imag)

    @functools.cache
    def rebuilt(node: Any) -> Any:
        match node:
            case Apply(operation="equal", arguments=(a, b)) if a.dtype in PARTS:
                real, imaginary = (f.equal(split(a, n), split(b, n)) for n in (first, second))
                return real & imaginary
            case Apply(operation="cast", arguments=(x,)) if x.dtype in PARTS:
                real, imaginary = (f.cast(split(x, n), node.dtype) for n in (first, second))
                return real | imaginary if node.dtype == BOOL else real
            case Expression() if node.children:
                fields = (getattr(node, name) for name in node.__match_args__)
                return type(node)(
                    *(rebuilt(x) if isinstance(x, Expression | tuple) else x for x in fields)
                )
            case tuple():
                return tuple(map(rebuilt, node))
        return node

    return split(value, part)
