"""Conversion between element types."""

import functools
from collections.abc import Sequence
from enum import StrEnum, auto

import numpy as np
from numpy.typing import DTypeLike

from lamella import formula as f
from lamella.errors import InputError
from lamella.formula import Expression
from lamella.formula.expression import Tensor
from lamella.formula.operations import finite_range, kind_of
from lamella.graph import (
    Array,
    BuiltIn,
    Descriptions,
    DType,
    Layer,
    TensorDescription,
    element_type,
)
from lamella.layers.elementwise import Pointwise
from lamella.layers.reshaping import Identity
from lamella.layers.rules import common_type, require, working_type
from lamella.layers.shape_inputs import descriptions

_SATURATING = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
POWER_OF_TWO = "float8_e8m0fnu"  # It has no mantissa. The MX formats use it for scales.


class CastRounding(StrEnum):
    UP = auto()
    DOWN = auto()
    NEAREST = auto()


class Cast(Pointwise):
    """Convert to `dtype`. Floats truncate to integers, and integers wrap.

    With `saturate`, what is too large for an 8-bit float becomes its largest value. `rounding`
    is for float8_e8m0fnu alone: other floats round to the nearest. Without `rounds`, a cast to
    float16 only names the type, and an engine keeps the float32 value.
    """

    dtype: DTypeLike
    saturate: bool = True
    rounding: CastRounding = CastRounding.UP
    rounds: bool = True

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        (x,), (y,) = inputs, super().describe(inputs)
        if y.dtype in (np.float32, np.float64) and x.holds_sizes and len(x.sizes()) == 1:
            return [TensorDescription(y.shape, y.dtype, cast_from=x.sizes()[0])]
        return [y]

    def expression(self, *values: Expression) -> Expression:
        (x,), dtype = values, element_type(self.dtype)
        if x.dtype != dtype:
            x = f.cast(x, _ordinary(x.dtype))
            if self.saturate and dtype.name in _SATURATING:
                x = x if x.dtype == np.float64 else f.cast(x, np.float32)
                x = f.clip(x, *finite_range(dtype))
        return f.cast(x, dtype)

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        (x,), dtype = inputs, element_type(self.dtype)
        if self._is_plain(x.dtype):
            return super().forward(inputs)
        if x.dtype.hasobject:
            return self.forward([_from_strings(x, dtype)])
        if dtype.hasobject:
            return [_to_strings(x)]
        return [self._powers_of_two(x.astype(np.float64)).view(dtype)]

    def formula(self, inputs: Sequence[Tensor], described: Descriptions) -> list[Tensor] | None:
        return super().formula(inputs, described) if self._is_plain(inputs[0].dtype) else None

    def fold_sizes(self, inputs: Descriptions) -> list[Array] | None:
        value, dtype = inputs[0].value, element_type(self.dtype)
        if value is None or dtype not in (np.int32, np.int64, np.bool_):
            return None
        if dtype == np.bool_:
            return [np.array([bool(size) for size in value.flat]).reshape(value.shape)]
        limits = np.iinfo(dtype)
        fits = dtype == np.int64 or all(limits.min <= size <= limits.max for size in value.flat)
        return [value] if fits else None

    def changes_nothing(self, source: DType) -> bool:
        """An engine keeps float16 tensors in float32, so a cast to their own type rounds them."""
        return source == element_type(self.dtype) and not (self.rounds and source == np.float16)

    def _is_plain(self, source: DType) -> bool:
        dtype = element_type(self.dtype)
        special = source.hasobject or dtype.hasobject or dtype.name == POWER_OF_TWO
        return source == dtype or not special

    def _powers_of_two(self, x: Array) -> Array:
        """The biased exponents. 255 stands for NaN."""
        fraction, exponent = np.frexp(np.abs(x))
        carries = {CastRounding.UP: fraction > 0.5, CastRounding.NEAREST: fraction >= 0.75}
        biased = np.where(x == 0, -1, exponent + 126 + carries.get(self.rounding, 0))
        biased = np.where(np.isinf(x), 255, biased)
        clipped = np.clip(biased, 0, 254)
        invalid = np.isnan(x) | ((clipped != biased) & (not self.saturate))
        return np.where(invalid, 255, clipped).astype(np.uint8)


class _OpenCast(BuiltIn):
    """A cast whose type follows from its inputs' types. Planning makes it a Cast or an Identity."""

    def cast(self, types: Sequence[DType]) -> Cast:
        raise NotImplementedError

    def canonicalise(self, inputs: Descriptions) -> Layer:
        cast = self.cast([x.dtype for x in inputs])
        return Identity() if cast.changes_nothing(inputs[0].dtype) else cast

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        return self.cast([common_type([x]) for x in inputs]).describe(inputs[:1])

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        return self.canonicalise(descriptions(inputs)).forward(inputs[:1])

    def formula(self, inputs: Sequence[Tensor], described: Descriptions) -> list[Tensor] | None:
        return self.canonicalise(described).formula(inputs[:1], described[:1])


class CastLike(_OpenCast):
    """Convert the first input to the type of the second, whose elements are never read."""

    saturate: bool = True
    rounding: CastRounding = CastRounding.UP
    rounds: bool = True

    arity = (2, 2)

    def cast(self, types: Sequence[DType]) -> Cast:
        return Cast(types[1], self.saturate, self.rounding, self.rounds)


class Widen(_OpenCast):
    """Convert to a float that holds the values: narrow floats to float32, integers to float64."""

    def cast(self, types: Sequence[DType]) -> Cast:
        return Cast(working_type(types[0]) if kind_of(types[0]) == "f" else np.dtype(np.float64))


class BitCast(BuiltIn):
    """The same bits, as another type of the same width."""

    dtype: DTypeLike

    def describe(self, inputs: Descriptions) -> list[TensorDescription]:
        source, dtype = common_type(inputs, "fibc"), element_type(self.dtype)
        fits = not dtype.hasobject and bits_of(source) == bits_of(dtype)
        require(fits, f"{source} and {dtype} are not of one width")
        return [TensorDescription(inputs[0].shape, dtype)]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        y = inputs[0].view(element_type(self.dtype))
        return [y.view(np.uint8) != 0 if y.dtype == np.bool_ else y]


@functools.cache
def bits_of(dtype: DType) -> int:
    """An element's width. In memory, those narrower than a byte take a whole one."""
    narrow = {"int2": 2, "int4": 4, "float4": 4, "float6": 6}
    return narrow.get(dtype.name.removeprefix("u").partition("_")[0], 8 * dtype.itemsize)


def _ordinary(dtype: DType) -> DType:
    """A type of NumPy's own that holds every value. The others cannot all cast to each other."""
    if issubclass(dtype.type, np.number | np.bool_ | np.object_):
        return dtype
    return np.dtype(np.int8 if kind_of(dtype) == "i" else np.float32)


def _from_strings(texts: Array, dtype: DType) -> Array:
    """Strings as numbers that are wide enough to cast to `dtype`."""

    def number(text: str) -> float:
        try:
            if kind_of(dtype) != "i":
                return float(text)
            whole = int(text) if text.strip().lstrip("+-").isdecimal() else int(float(text))
            return whole % 2**64
        except (ValueError, TypeError, OverflowError, AttributeError):
            raise InputError(f"the string {text!r} is not a number of type {dtype}") from None

    wide = np.uint64 if kind_of(dtype) == "i" else np.float64
    return np.array([number(text) for text in texts.flat], wide).reshape(texts.shape)


def _to_strings(x: Array) -> Array:
    numbers = x.astype(np.uint8 if x.dtype == np.bool_ else _ordinary(x.dtype))
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    texts = [special.get(text, text) for text in map(str, numbers.flat)]
    return np.array(texts, object).reshape(x.shape)
