"""Elementary functions on float32 vectors. NaN and the infinities behave as in NumPy.

Largest errors, in units of the last place: exp 2, expm1 4, log 3, log1p 4, tanh 6, erf 7.
erfc is within 2e-6, and within a thousandth of its value while that is over 1e-5.
exp gives zero below 2^-125, and all count denormal arguments as zero. The polynomials and
ratios are minimax fits of the relative error.
"""

import math
from collections.abc import Sequence

from lamella.backends.cpu.codegen.values import F32, I32, Value

_LN2_HIGH = 0.693359375  # Few enough bits that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding this leaves a float's whole part in its lowest bits.

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2.
_EXP = (0.499999935, 0.166665204, 0.0416683773, 0.00836874153, 0.00138154519)
# f(x) / x as a ratio of polynomials in x^2.
_TANH = (
    (0.999999979, 0.133810257, 0.00349558825, 2.06090844e-05, 1.33546641e-08),
    (1.0, 0.467143413, 0.0258769826, 0.000328563502, 7.77655942e-07),
)
_ERF = (
    (1.12837914, 0.19354651, 0.053101937, 0.00388340529, 0.000284567166, 1.98677037e-06),
    (1.0, 0.504858684, 0.115350598, 0.0152073749, 0.00118558573, 3.74201155e-05),
)
# erfc(x) ^ (-1/16) for x >= 0.
_ERFC = (
    1.0,
    0.0705237512,
    0.0422744179,
    0.00929544596,
    0.000124555219,
    0.000273902697,
    6.71475041e-05,
    -1.48200901e-05,
    2.75504331e-06,
)


def exp(x: Value) -> Value:
    # exp(x) = 2^(n-1) * 2 exp(r). The lower bound makes the power zero, and the upper overflows.
    x = clamp(x, -87.4, 88.9)
    shifted = x.fma(math.log2(math.e), _ROUNDER + 126)
    n = shifted - (_ROUNDER + 126)
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    power = (shifted.bits(I32) << 23).bits(F32)
    return _polynomial(r, [2 * c for c in (1, 1, *_EXP)]) * power


def expm1(x: Value) -> Value:
    near_zero = _polynomial(x, _EXP).fma(x * x, x)
    return (x.intrinsic("fabs") < 0.3466).select(near_zero, exp(x) - 1)


def log(x: Value) -> Value:
    # x = 2^n * m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
    n = (x.bits(I32) - 0x3F3504F3) >> 23  # The constant is the bits of sqrt(1/2).
    m = (x.bits(I32) - (n << 23)).bits(F32)
    s = (m - 1) / (m + 1)
    series = (s * s * s).fma(_polynomial(s * s, [2 / k for k in (3, 5, 7, 9)]), s + s)
    result = n.cast(F32).fma(_LN2_HIGH, n.cast(F32).fma(_LN2_LOW, series))
    result = (x < math.inf).select(result, x)
    return (x < 0).select(math.nan, x.equals(0).select(-math.inf, result))


def log1p(x: Value) -> Value:
    # The ratio makes up for what was lost in rounding 1 + x.
    rounded = x + 1
    return (rounded.equals(1) | x.equals(math.inf)).select(x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Value) -> Value:
    return _saturating_ratio(x, 9.0, *_TANH)


def erf(x: Value) -> Value:
    return _saturating_ratio(x, 4.0, *_ERF)


def erfc(x: Value) -> Value:
    power = _polynomial(x.intrinsic("fabs"), _ERFC)
    for _ in range(4):
        power *= power
    tail = 1 / power
    return (x < 0).select(2 - tail, tail)


def clamp(x: Value, low: float, high: float) -> Value:
    """In this form each bound is one instruction, and NaN passes through."""
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _saturating_ratio(
    x: Value, limit: float, above: Sequence[float], below: Sequence[float]
) -> Value:
    """An odd function that is exactly -1 or 1 beyond `limit`."""
    square = x * x
    ratio = x * _polynomial(square, above) / _polynomial(square, below)
    return clamp((square > limit * limit).select(x, ratio), -1, 1)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients rise from the constant term."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total
