"""The types and primitive operations of formulas, as C. Operands are names, so they may repeat."""

import math

import numpy as np

from lamella.graph import DType

BOOL, I32, I64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
LARGEST_HALF = 65504.0

# A half is computed as a float that is rounded after each operation.
TYPES = {BOOL: "bool", F16: "float", F32: "float", F64: "double"}
TYPES |= {np.dtype(f"{kind}{n}"): f"{kind}{8 * n}" for kind in "iu" for n in (1, 2, 4, 8)}

HELPERS = f"""
// A finite number stays finite as a half, so that a mask of -3e38 does not turn into infinity.
FUNCTION float saturate_half(float x) {{
    return fabs(x) > {LARGEST_HALF}f && fabs(x) < INFINITY ? copysign({LARGEST_HALF}f, x) : x;
}}

// The first thread to find an index out of range leaves its step, the index and the extent.
FUNCTION i64 check_index(i64 index, i64 extent, GLOBAL int* status, int step) {{
    if (index >= -extent && index < extent) return index < 0 ? index + extent : index;
    if (raise_to(status, 1) == 0) {{
        GLOBAL i64* words = (GLOBAL i64*)status;
        words[1] = step, words[2] = index, words[3] = extent;
    }}
    return 0;
}}

FUNCTION u64 whole_power(u64 base, u64 exponent) {{
    u64 result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}}
"""

_ANY = {
    "where": "{0} ? {1} : {2}",
    "equal": "{0} == {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "minimum": "{1} < {0} ? {1} : {0}",
    "maximum": "{1} > {0} ? {1} : {0}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}

_NAMESAKES = "floor ceil sqrt exp expm1 log log1p erf erfc sin cos tan asin acos atan"
_HYPERBOLIC = "sinh cosh tanh asinh acosh atanh"
_FLOAT = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negate": "-{0}",
    "abs": "fabs({0})",
    "round": "rint({0})",
    "power": "pow({0}, {1})",
    "remainder": "fmod({0}, {1})",
    "modulo": "fmod({0}, {1}) + (fmod({0}, {1}) != 0 && ({0} < 0) != ({1} < 0) ? {1} : 0)",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    **{name: name + "({0})" for name in f"{_NAMESAKES} {_HYPERBOLIC}".split()},
}

# Sums go through an unsigned type, since a signed one may not overflow in C.
_UNSIGNED = {
    "add": "({wide}){0} + ({wide}){1}",
    "subtract": "({wide}){0} - ({wide}){1}",
    "multiply": "({wide}){0} * ({wide}){1}",
    "negate": "0 - ({wide}){0}",
    "abs": "{0}",
    "not": "~{0}",
    "power": "whole_power({0}, {1})",
    "shift_left": "(u64){1} < {bits} ? ({wide}){0} << {1} : 0",
    "shift_right": "(u64){1} < {bits} ? {0} >> {1} : {0} >> ({bits} - 1) >> 1",
    **dict.fromkeys(("divide", "floor_divide"), "{1} == 0 ? 0 : {0} / {1}"),
    **dict.fromkeys(("remainder", "modulo"), "{1} == 0 ? 0 : {0} % {1}"),
}

_TRAPS = "{1} == 0 || {1} == -1"
_ROUNDS_DOWN = "({0} % {1} != 0 && ({0} < 0) != ({1} < 0))"
_SIGNED = _UNSIGNED | {
    "abs": "{0} < 0 ? 0 - ({wide}){0} : ({wide}){0}",
    "power": "{1} >= 0 ? whole_power({0}, {1}) : {0} == 1 || {0} == -1 ? ({1} & 1 ? {0} : 1) : 0",
    "divide": _TRAPS + " ? ({wide}){0} * ({wide}){1} : {0} / {1}",
    "floor_divide": _TRAPS + " ? ({wide}){0} * ({wide}){1} : {0} / {1} - " + _ROUNDS_DOWN,
    "remainder": _TRAPS + " ? 0 : {0} % {1}",
    "modulo": _TRAPS + " ? 0 : {0} % {1} + (" + _ROUNDS_DOWN + " ? {1} : 0)",
}

_BY_KIND = {"f": _FLOAT, "i": _SIGNED, "u": _UNSIGNED, "b": {"not": "!{0}"}}

# These give one of their operands, or a number that a half holds just as well.
EXACT = {"where", "minimum", "maximum", "negate", "abs", "sign", "floor", "ceil", "round"}
CHEAP_POWERS = {0.5: "sqrt({0})", 1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", -1: "1 / {0}"}


def stored_name(dtype: DType) -> str:
    """The type of an element in memory."""
    return "half" if dtype == F16 else "u8" if dtype == BOOL else TYPES[dtype]


def operation(name: str, dtype: DType, *operands: str) -> str:
    """An operation on operands of this type. The caller converts it to the result's type."""
    template = _BY_KIND[dtype.kind].get(name) or _ANY[name]
    wide = "u64" if dtype.itemsize == 8 else "u32"
    return template.format(*operands, wide=wide, bits=8 * dtype.itemsize)


def conversion(value: str, old: DType, new: DType) -> str:
    if new == BOOL:
        return f"{value} != 0"
    if old.kind == "f" and new.kind != "f" and new not in (I32, np.uint64):
        # Through a wider signed type, so that values out of range wrap as they do in NumPy.
        return f"({'i32' if new.itemsize < 4 else 'i64'}){value}"
    return f"({TYPES[new]}){value}"


def literal(number: float, dtype: DType) -> str:
    if dtype.kind == "b":
        text = str(int(number))
    elif dtype.kind != "f":
        text = f"{int(number) % 2**64}UL" if abs(number) >= 2**31 else str(int(number))
    elif math.isfinite(number):
        text = repr(float(number)) + ("" if dtype == F64 else "f")
    else:
        text = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    return f"(({TYPES[dtype]}){text})"
